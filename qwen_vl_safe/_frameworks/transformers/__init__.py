"""transformers, and the trainers that load through it: TRL, axolotl and qwen-vl-finetune."""
