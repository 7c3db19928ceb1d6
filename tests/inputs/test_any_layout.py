"""Generated conversations give one sample in every layout and file format, and hide no change."""

import copy
import csv
import functools
import json
import random
import shutil

import pytest
import torch

import qwen_vl_safe as safe
from tests.inputs.real_templates import shared_processor, transformers

pyarrow = pytest.importorskip("pyarrow")
parquet = pytest.importorskip("pyarrow.parquet")
datasets = pytest.importorskip("datasets")

SEED, CONVERSATIONS = 7, 14
WORDS = ["Red", "猫", "a, b", 'say "hi"', "x\ny", "{", "3 < 4", "é", "$5"]
FILES = {"image": ["a.jpg", "b.jpg"], "video": ["c.mp4"]}
SMALL = {"max_pixels": 64 * 64}


def generate(chance):
    """A system's text, and rounds. Each has a question of parts, perhaps a call, and an answer."""

    def words():
        return "T" + " ".join(chance.sample(WORDS, 2))

    def part():
        kind = chance.choice(["text", "image", "video"])
        return (kind, words() if kind == "text" else chance.choice(FILES[kind]))

    rounds = [
        {
            "question": [part() for _ in range(chance.randint(0, 2))] + [("text", words())],
            "call": None if chance.random() < 0.8 else {chance.choice("xy"): chance.randint(1, 9)},
            "answer": words(),
            "is_learned": chance.random() < 0.8,
        }
        for _ in range(chance.randint(1, 3))
    ]
    rounds[-1]["is_learned"] = True
    return {"system": chance.choice([None, words()]), "rounds": rounds, "video_end": None}


def tagged(parts):
    return "".join(value if kind == "text" else f"<{kind}>" for kind, value in parts)


def columns(talk, plural=True):
    parts = [part for each in talk["rounds"] for part in each["question"]]
    found = {kind + "s" * plural: [v for k, v in parts if k == kind] for kind in FILES}
    return {**found, "video_end": talk["video_end"]}


def is_plain(talk):
    return all(each["is_learned"] and not each["call"] for each in talk["rounds"])


def turns(talk, question, call, mark):
    result = [{"role": "system", "content": talk["system"]}] if talk["system"] else []
    for each in talk["rounds"]:
        marks = {} if each["is_learned"] else mark
        result.append({"role": "user", "content": question(each["question"])})
        if each["call"]:
            result.append(call({"name": "zoom", "arguments": each["call"]}) | marks)
            result.append({"role": "tool", "content": "done"})
        result.append({"role": "assistant", "content": each["answer"], **marks})
    return result


def openais_call(call):
    return {"role": "assistant", "content": "", "tool_calls": [{"function": call}]}


def call_as_turn(call):
    return {"role": "tool_call", "content": json.dumps(call)}


def as_messages(talk):
    return {"messages": turns(talk, tagged, openais_call, {"weight": 0}), **columns(talk)}


def as_parts(talk):
    def question(parts):
        ends = {"video": {"video_end": talk["video_end"]}}
        return [{"type": kind, kind: value, **ends.get(kind, {})} for kind, value in parts]

    def call(given):
        return openais_call({**given, "arguments": json.dumps(given["arguments"])})

    listed = turns(talk, question, call, {"loss": False})
    for turn in listed:
        if isinstance(turn["content"], str):
            turn["content"] = question([("text", turn["content"])])
    return {"messages": listed}


def as_llamafactorys_parts(talk):
    def question(parts):
        return [{"type": k if k == "text" else f"{k}_url", "value": v} for k, v in parts]

    def call(given):
        return {"role": "assistant", "content": [{"type": "tool_call", "value": json.dumps(given)}]}

    listed = turns(talk, question, call, {"loss_weight": 0.0})
    for turn in listed:
        if isinstance(turn["content"], str):
            turn["content"] = question([("text", turn["content"])])
    return {"messages": listed, "video_end": talk["video_end"]}


def as_sharegpt(talk):
    names = {"user": "human", "assistant": "gpt", "tool_call": "function_call"}
    listed = turns({**talk, "system": None}, tagged, call_as_turn, {"loss_scale": 0})
    for turn in listed:
        role = turn.pop("role")
        turn.update({"from": names.get(role, "observation"), "value": turn.pop("content")})
    return {"conversations": listed, "system": talk["system"], **columns(talk, plural=False)}


def as_pairs(talk):
    pairs = [{"user": tagged(r["question"]), "assistant": r["answer"]} for r in talk["rounds"]]
    return is_plain(talk) and {"texts": pairs, "system_prompt": talk["system"], **columns(talk)}


def as_history(talk):
    *history, (query, response) = [[tagged(r["question"]), r["answer"]] for r in talk["rounds"]]
    row = {"history": history, "query": query, "response": response, "system": talk["system"]}
    return is_plain(talk) and row | columns(talk)


def as_completion(talk):
    *earlier, last = talk["rounds"]
    *prompt, completion = turns(talk, tagged, openais_call, {})
    fits = last["is_learned"] and not (last["call"] or any(r["is_learned"] for r in earlier))
    return fits and {"prompt": prompt, "completion": [completion], **columns(talk)}


LAYOUTS = [
    *(as_messages, as_parts, as_llamafactorys_parts, as_sharegpt),
    *(as_pairs, as_history, as_completion),
]


def to_json_lines(rows, folder):
    (path := folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def to_json(rows, folder):
    (path := folder / "rows.json").write_text(json.dumps(rows, ensure_ascii=False), "utf-16")
    return path


def to_csv(rows, folder):
    with (path := folder / "rows.csv").open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)  # with lists in Python's notation, as pandas writes them
    return path


def to_parquet(rows, folder):
    parquet.write_table(pyarrow.Table.from_pylist(rows), path := folder / "rows.parquet")
    return path


def to_parquet_of_json(rows, folder):
    if not hasattr(datasets, "Json"):
        return to_parquet(rows, folder)
    table = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    table.to_parquet(path := folder / "json.parquet")
    return path


FORMATS = [to_json_lines, to_json, to_csv, to_parquet, to_parquet_of_json]


@pytest.fixture
def root(tmp_path, jpeg, short_clips):
    (tmp_path / "a.jpg").write_bytes(jpeg(1))
    (tmp_path / "b.jpg").write_bytes(jpeg(2, (90, 200)))
    shutil.copy(short_clips[2], tmp_path / "c.mp4")
    shared_processor("3").save_pretrained(tmp_path / "model")
    return tmp_path


@functools.cache
def saved_processor(folder):
    """The one that ``check`` gets. Saving changes how this tiny tokenizer splits line breaks."""
    return transformers.AutoProcessor.from_pretrained(folder)


def dataset_of(rows, root):
    return safe.ChatDataset(
        rows, saved_processor(root / "model"), root=root, max_failure_rate=0, **SMALL
    )


def is_same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


def counted_by_check(paths, root):
    keywords = {"processor": root / "model", "lengths": root / "lengths.jsonl", "root": root}
    list(safe.check_dataset(paths, workers=1, **keywords, **SMALL))
    lines = map(json.loads, (root / "lengths.jsonl").read_text().splitlines())
    return [line["tokens"] if line["usable"] else None for line in lines]


@pytest.mark.slow
def test_every_layout_and_format_gives_the_same_sample(root):
    chance = random.Random(SEED)
    talks = [generate(chance) for _ in range(CONVERSATIONS)]
    for talk in talks[::3]:
        talk["video_end"] = 1.5
    right = list(dataset_of([as_parts(talk) for talk in talks], root))
    paths, expected = [], []
    for layout in LAYOUTS:
        held = [
            (row, each) for talk, each in zip(talks, right, strict=True) if (row := layout(talk))
        ]
        rows, lengths = [row for row, _ in held], [each["input_ids"].numel() for _, each in held]
        assert len(rows) >= 3, layout
        (folder := root / layout.__name__).mkdir()
        for path in [save(rows, folder) for save in FORMATS]:
            dataset = dataset_of(path, root)
            assert all(map(is_same, dataset, [each for _, each in held])), path
            assert dataset.lengths == lengths, path
            paths.append(path)
            expected += lengths
    assert counted_by_check(paths, root) == expected


def changes_of_meaning(talk):
    def changed(**keys):
        other = copy.deepcopy(talk)
        other["rounds"][-1].update(keys)
        return other

    last = talk["rounds"][-1]
    yield talk | {"system": "Be brief."}
    yield talk | {"rounds": [last, *talk["rounds"]]}
    yield changed(answer=last["answer"] + "!")
    yield changed(is_learned=False)
    yield changed(call={"z": 1})
    yield changed(question=[("image", "b.jpg"), *last["question"]])
    if columns(talk)["videos"]:
        yield talk | {"video_end": 1}


def additions(row):
    """Keys and turns that mean something, whether or not we know them."""
    yield row | {"tools": [{"name": "pan"}]}
    yield row | {"label": False}
    yield row | {"history": [["Hi", "Hello"], *row.get("history", [])]}
    yield row | {"audio": "d.wav"}
    yield row | {"image_2": "b.jpg"}
    if "c.mp4" in str(row):
        yield row | {"start": 0.5, "end": 1.5}
        yield row | {"frame_indices": [3, 9]}
    key = next((key for key in ("messages", "conversations", "completion") if key in row), None)
    if key is not None:
        *before, last = row[key]
        for more in ({"mask": 1}, {"train": False}, {"thinking": "Hm"}, {"images": ["a.jpg"]}):
            yield row | {key: [*before, last | more]}
        yield row | {key: [*before, {"role": "critic", "content": "No"}, last]}
        yield row | {key: [*before, {"role": "user", "content": [{"type": "map"}]}, last]}


@pytest.mark.slow
def test_a_change_of_meaning_changes_the_sample_or_is_refused(root):
    chance = random.Random(SEED + 1)
    rows, originals = [], []
    for talk in [generate(chance) for _ in range(CONVERSATIONS)]:
        layout = chance.choice([each for each in LAYOUTS if each(talk)])
        changed = [*filter(None, map(layout, changes_of_meaning(talk))), *additions(layout(talk))]
        rows += changed
        originals += [dataset_of([layout(talk)], root)[0]] * len(changed)
    dataset = dataset_of(path := to_json_lines(rows, root), root)
    counted, refused = counted_by_check(path, root), 0
    for number, original in enumerate(originals):
        try:
            sample = dataset[number]
        except safe.InvalidElementError as error:
            refused += 1
            assert counted[number] is None or "nothing to learn" in str(error), rows[number]
        else:
            assert not is_same(sample, original), rows[number]
            length = sample["input_ids"].numel()
            assert counted[number] == dataset.lengths[number] == length, rows[number]
    assert 0.2 < refused / len(rows) < 0.6
