"""The measuring core behind ``qwen-vl-safe bench`` and the project's own benchmark suite."""
