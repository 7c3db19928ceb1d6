"""LLaMA-Factory's example datasets, through its loaders and templates and ``ChatDataset``."""

import functools
import json
import shutil

import pytest
import torch
import torchaudio
from llamafactory.data import get_dataset, get_template_and_fix_tokenizer
from llamafactory.hparams import DataArguments, ModelArguments
from llamafactory.model import load_tokenizer
from llamafactory.v1.core.data_engine import DataEngine
from llamafactory.v1.core.utils.rendering import Renderer
from scipy.io import wavfile
from transformers import Seq2SeqTrainingArguments

import qwen_vl_safe as safe
from tests.frameworks.real import meaning
from tests.frameworks.real.meaning import (
    BLANK_LINE,
    LINE_BREAK,
    UNDESIRABLE,
    Comparison,
    Difference,
    Refusal,
    replacing,
)

DATA = meaning.checkout("LLAMAFACTORY_CHECKOUT") / "data"
INFO = json.loads((DATA / "dataset_info.json").read_text("utf-8"))
NAMES = {entry["file_name"]: name for name, entry in INFO.items() if "file_name" in entry}
FILES = sorted(path for path in DATA.glob("*.json*") if path.name != "dataset_info.json")
RECORDS = 30  # of each file

REFUSALS = [
    Refusal("text for pretraining", "found the keys ['text']", lambda record: "text" in record),
    Refusal("preference data", "among preference data", lambda record: "chosen" in record),
    UNDESIRABLE,
]
DIFFERENCES = [
    LINE_BREAK,
    BLANK_LINE,
    Difference(
        "it writes an empty system turn for an empty list of tools",
        replacing(r"^<\|im_start\|>system\n<\|im_end\|>\n", ""),
        lambda record: record.get("tools") == "[]",
    ),
]
V1_DIFFERENCES = [
    LINE_BREAK,
    # The prompt for generation ends with the header, and its older pipeline does not learn it.
    Difference("it learns an answer's header", replacing(r"⟦(<\|im_start\|>assistant\n)", r"\1⟦")),
    # That template avoids Qwen's own tokens on purpose, and its qwen3 template writes them.
    Difference(
        "its qwen3_nothink template writes <thinking> for <think>",
        replacing(r"⟦<thinking>(.*?)</thinking>", r"⟦<think>\1</think>"),
        lambda record: "'type': 'reasoning'" in str(record),
    ),
]
V1_REFUSALS = [
    Refusal("preference data", "among preference data", lambda record: "chosen_messages" in record)
]
CASES = {"Qwen3VL": (DIFFERENCES, REFUSALS), "Qwen2_5Omni": ([LINE_BREAK], [])}


def copy_start(source, folder):
    """The copy's path and records."""
    text, path = source.read_text("utf-8"), folder / source.name
    if source.suffix == ".json":
        text = json.dumps(json.loads(text)[:RECORDS], ensure_ascii=False)
    else:
        text = "\n".join(text.strip().split("\n")[:RECORDS])
    path.write_text(text := meaning.with_local_media(text, folder), "utf-8")
    if source.suffix == ".json":
        return path, json.loads(text)
    return path, [json.loads(line) for line in text.split("\n")]


def has_sound(path):
    return "audios" in INFO[NAMES[path.name]].get("columns", {})


def read_wav(path):
    rate, samples = wavfile.read(path)
    return torch.from_numpy(samples / 2**15).float()[None], rate


class Factory:
    def __init__(self, folder, template):
        self.folder, self.template_name = folder, template
        shutil.copy(DATA / "dataset_info.json", folder)
        self.model = ModelArguments(model_name_or_path=str(folder / "model"))
        self.modules, self.loaded = load_tokenizer(self.model), {}

    def load(self, name):
        data = DataArguments(
            dataset=name,
            dataset_dir=str(self.folder),
            template=self.template_name,
            cutoff_len=10**6,
        )
        template = get_template_and_fix_tokenizer(self.modules["tokenizer"], data)
        training = Seq2SeqTrainingArguments(self.folder / "out", use_cpu=True, report_to="none")
        stage = "kto" if "kto_tag" in INFO[name].get("columns", {}) else "sft"
        loaded = get_dataset(template, self.model, data, training, stage, **self.modules)
        return template, loaded["train_dataset"]

    def transcript(self, name, number):
        """Loads the record's media as the collator does."""
        if name not in self.loaded:
            self.loaded[name] = self.load(name)
        (template, rows), processor = self.loaded[name], self.modules["processor"]
        row = rows[number]
        media = [row[key] or [] for key in ("images", "videos", "audios")]
        counts = [[len(each)] for each in media]
        inputs = template.mm_plugin.get_mm_inputs(*media, *counts, [row["input_ids"]], processor)
        return meaning.transcript({**row, **inputs}, processor)


@pytest.mark.parametrize(
    ("family", "template"), [("Qwen3VL", "qwen3_vl_nothink"), ("Qwen2_5Omni", "qwen2_omni")]
)
def test_registered_datasets_mean_what_they_do_there(family, template, tmp_path, monkeypatch):
    """Omni gets the datasets with sound, and Qwen3-VL the rest."""
    if family == "Qwen2_5Omni":
        pytest.importorskip("soxr")
    # torchaudio reads files through TorchCodec, which LLaMA-Factory does not install.
    monkeypatch.setattr(torchaudio, "load", read_wav)
    processor = meaning.save_processor(family, tmp_path / "model")
    factory, comparison = Factory(tmp_path, template), Comparison(*CASES[family])
    for source in FILES:
        if source.name in NAMES and has_sound(source) == (family == "Qwen2_5Omni"):
            by_factory = functools.partial(factory.transcript, NAMES[source.name])
            comparison.add_file(*copy_start(source, tmp_path), processor, by_factory)
    comparison.assert_all_explained()


def with_images_named(sample):
    """The v1 renderer takes only text, so it is told which image the loader has put where."""
    for message in sample["messages"]:
        for part in message["content"]:
            if part["type"] == "image_url":
                part.update(type="text", value=meaning.name_of_image(part["value"]))
    return sample


def test_v1_datasets_mean_what_they_do_there(tmp_path):
    processor = meaning.save_processor("Qwen3VL", tmp_path / "model")
    renderer, comparison = (
        Renderer("qwen3_nothink", processor),
        Comparison(V1_DIFFERENCES, V1_REFUSALS),
    )
    for source in FILES:
        if source.name in NAMES:
            continue
        path, records = copy_start(source, tmp_path)
        engine = DataEngine(str(path))

        def by_v1(number, engine=engine):
            (inputs,) = renderer.process_samples([with_images_named(engine[number])])
            return meaning.transcript(inputs, processor)

        comparison.add_file(path, records, processor, by_v1)
    comparison.assert_all_explained()


def test_plain_text_for_pretraining_is_refused(tmp_path):
    processor = meaning.save_processor("Qwen3VL", tmp_path / "model")
    (path,) = DATA.glob("*.txt")
    with pytest.raises(safe.VisionError, match="not valid JSON"):
        safe.ChatDataset(path, processor)[0]
