import re

import numpy as np
import transformers

from tests.frameworks import media
from tests.frameworks.real.recipes import compare_runs, tagged_record, write_records

# max_pixels makes ms-swift decode the larger images before it hands them over.
FLAGS = (
    "--model_type qwen3_vl --template qwen3_vl --check_model false --use_hf true --use_cpu true "
    "--torch_dtype float32 --tuner_type full --max_pixels 30000 --max_length 4096 --strict true "
    "--num_train_epochs 1 --per_device_train_batch_size 1 --gradient_accumulation_steps 1 "
    "--dataloader_num_workers 1 --save_strategy no --report_to none --gradient_checkpointing false "
    "--external_plugins plugin.py"
)
PLUGIN = """
# Its template has the released vocabulary's ids built in.
from swift.template.templates.qwen import Qwen2VLTemplate
Qwen2VLTemplate.image_token_id, Qwen2VLTemplate.video_token_id = {}

# Its wrapper of our reader must not make us hold frames at source size.
from qwen_vl_safe._video import files
del files.load_at_source_size
"""


def test_sft(tmp_path, files, model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    token_ids = tokenizer.convert_tokens_to_ids(["<|image_pad|>", "<|video_pad|>"])

    def write_dataset(folder, names):
        records = [tagged_record(files / name) for name in names]
        grounded = records[names.index("turned.jpg")]
        grounded["messages"][1]["content"] = "<ref-object><bbox>"
        grounded["objects"] = {"ref": ["red"], "bbox": [media.BOX]}
        write_records(folder / "train.jsonl", records)
        (folder / "plugin.py").write_text(PLUGIN.format(token_ids))

    inputs = compare_runs("ms-swift", FLAGS, write_dataset, tmp_path, model)

    texts = [tokenizer.decode(each["input_ids"][0]) for each in inputs]
    (number,) = [number for number, text in enumerate(texts) if "turned.jpg" in text]
    label = [int(n) for n in re.findall(r"\d+", texts[number].rpartition("assistant")[2])]
    assert np.allclose(red_box(inputs[number]), label[-4:], atol=20)


def red_box(inputs):
    """Where the model sees red, in thousandths of the image's sides."""
    _, rows, columns = inputs["grid_thw"][0].tolist()
    patches = inputs["pixel_values"].reshape(rows // 2, columns // 2, 2, 2, 3, 2, 16, 16)
    red = patches[:, :, :, :, 0, 0].permute(0, 2, 4, 1, 3, 5).reshape(rows * 16, columns * 16)
    y, x = np.nonzero(red.float().numpy() > 0)
    height, width = red.shape
    return np.array([x.min() / width, y.min() / height, x.max() / width, y.max() / height]) * 1000
