"""What a record says is what the model gets, or the record is refused with the cause."""

import functools
import io
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from PIL import Image

import qwen_vl_safe as safe
from qwen_vl_safe._cli.main import main
from tests.inputs.real_templates import learned, make_processor, shared_processor, transformers

omni = pytest.importorskip("tests.support.omni")

CALL = {"name": "zoom", "arguments": {"level": 2}}
CALLS = [{"type": "function", "function": CALL}]
ZOOM = {"name": "zoom", "parameters": {"properties": {"level": {"type": "integer"}}}}


@functools.cache
def processor_for(model):
    return omni.make_processor(model) if "Omni" in model else shared_processor(model)


@pytest.fixture
def root(tmp_path, jpeg, short_clips, sounds):
    (tmp_path / "a.jpg").write_bytes(jpeg(1, (400, 200)))
    (tmp_path / "b.jpg").write_bytes(jpeg(2, (90, 200)))
    shutil.copy(short_clips[2], tmp_path / "c.mp4")
    shutil.copy(sounds("mono.wav"), tmp_path / "d.wav")
    shutil.copy(sounds("aac.mp4"), tmp_path / "talk.mp4")
    return tmp_path


def user(content, **keys):
    return {"role": "user", "content": content, **keys}


def answer(content, **keys):
    return {"role": "assistant", "content": content, **keys}


def chat(question="<image>What?", reply="Red.", **columns):
    media = {"images": ["a.jpg"]} if question.count("<image>") == 1 and not columns else {}
    return {"messages": [user(question), answer(reply)], **media, **columns}


def sample(records, root, model="3", number=0, **keywords):
    records = [records] if isinstance(records, dict) else records
    processor = processor_for(model)
    return safe.ChatDataset(records, processor, root=root, max_failure_rate=0, **keywords)[number]


def lesson(record, root, model="3", **keywords):
    return learned(processor_for(model), sample(record, root, model, **keywords))


def assert_same(ours, right):
    assert ours.keys() == right.keys()
    unequal = [k for k in right if not torch.equal(*map(torch.as_tensor, (ours[k], right[k])))]
    assert unequal == []


def refusal(record, root, model="3", **keywords):
    """The cause, from ``prepare_inputs``."""
    with pytest.raises(safe.MediaError) as raised:
        safe.prepare_inputs(processor_for(model), record, root=root, **keywords)
    return str(raised.value)


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


IMAGE, VIDEO = {"images": ["a.jpg"]}, {"videos": ["c.mp4"]}
TWO_ROUNDS = [user("<image>What?"), answer("A card."), user("Colour?"), answer("Red.")]
FIRST_UNLEARNED = [TWO_ROUNDS[0], answer("A card.", loss=False), *TWO_ROUNDS[2:]]
CALLED = [user("Go."), answer("", tool_calls=CALLS), {"role": "tool", "content": "done"}]
TWO_CALLS = [user("Go."), answer("", tool_calls=[{"id": n, **CALLS[0]} for n in "12"])]
RESULTS = [{"role": "tool", "content": n, "tool_call_id": n} for n in "12"]


def clip(**keys):
    return {"messages": [user([{"video": "c.mp4", **keys}, "What?"]), answer("Red.")]}


def marked(**mark):
    return {"messages": [TWO_ROUNDS[0], answer("A card.", **mark), *TWO_ROUNDS[2:]], **IMAGE}


SAME = {
    "a spreadsheet's headers": (
        chat("<video>What?", **VIDEO, **{"Video Start": 0.5, "max_pixels ": 9000}),
        clip(video_start=0.5, max_pixels=9000),
    ),
    "a number": (chat(reply=42), chat(reply="42")),
    "a list": (chat(reply=["猫", 1]), chat(reply='["猫", 1]')),
    "an object": (chat(reply={"sum": None}), chat(reply='{"sum": null}')),
    "objects with a text": (
        chat(reply=[{"text": "STOP", "box": [1]}]),
        chat(reply='[{"text": "STOP", "box": [1]}]'),
    ),
    "history": (
        {"history": [["<image>What?", "A card."]], "query": "Colour?", "response": "Red.", **IMAGE},
        {"messages": TWO_ROUNDS, **IMAGE},
    ),
    "system_prompt": (
        {"system_prompt": "Be brief.", "Question": "Why?", "Answer": "So."},
        {"messages": [{"role": "system", "content": "Be brief."}, user("Why?"), answer("So.")]},
    ),
    "Alpaca": ({"instruction": "Add.", "input": "1, 2", "output": 3}, chat("Add.\n1, 2", "3")),
    "FineVision": ({"texts": [{"user": "What?", "assistant": "Red."}], **IMAGE}, chat()),
    "pairs": ({"conversation": [{"human": "<image>What?", "assistant": "Red."}], **IMAGE}, chat()),
    "lists by key": (
        {"conversations": {"from": ["human", "gpt"], "value": ["What?", "Red."]}, **IMAGE},
        chat(),
    ),
    "ERNIE": (
        {
            "image_info": [{"matched_text_index": 0, "image_url": "a.jpg"}],
            "text_info": [{"text": "What?", "tag": "mask"}, {"text": "Red.", "tag": "no_mask"}],
        },
        chat(),
    ),
    "<img>": (chat("<img>a.jpg</img>What?"), chat()),
    "a path in Qwen's markers": (chat("<|vision_start|>a.jpg<|vision_end|>What?"), chat()),
    "another model's tag": (chat("<ImageHere>What?", image="a.jpg"), chat()),
    "numbered tags": (
        chat("<image_00> or <image_01>", image={"<image_01>": "b.jpg", "<image_00>": "a.jpg"}),
        chat("<image> or <image>", images=["a.jpg", "b.jpg"]),
    ),
    "XTuner's tags": (
        {"messages": [user([{"image": "a.jpg"}, "Is <IMG_CONTEXT> red?"]), answer("Red.")]},
        chat("Is <image> red?"),
    ),
    "a message's images": ({"messages": [user("What?", **IMAGE), answer("Red.")]}, chat()),
    "image_path": (chat("What?", image_path="a.jpg"), chat()),
    "where the image came from": (chat(image_path="coco/7.jpg", **IMAGE), chat()),
    "<image> for a video": (chat(video="c.mp4"), clip()),
    "frames under video": (
        chat("<video>What?", video=["a.jpg"] * 2),
        chat("<video>What?", videos=[["a.jpg"] * 2]),
    ),
    "a range": (chat(video="c.mp4", video_start=1, video_end=2), clip(video_start=1, video_end=2)),
    "start and end": (chat(video="c.mp4", start=1, end="0:02"), clip(video_start=1, video_end=2)),
    "fps": (chat(video="c.mp4", fps=4), clip(fps=4)),
    "a part's own key first": (clip(nframes=2) | {"fps": 4}, clip(nframes=2)),
    "ms-swift's budgets": (
        chat(**VIDEO, chat_template_kwargs={"max_pixels": 4096}),
        clip(max_pixels=4096),
    ),
    **{
        f"the mark {key}": (marked(**{key: value}), {"messages": FIRST_UNLEARNED, **IMAGE})
        for key, value in [("loss_scale", 0), ("loss_weight", 0.0), ("masked", True), ("train", 0)]
    },
    "answers in a prompt": (
        {"prompt": TWO_ROUNDS[:3], "completion": TWO_ROUNDS[3:], **IMAGE},
        {"messages": FIRST_UNLEARNED, **IMAGE},
    ),
    "a call as a turn": (
        {"messages": [CALLED[0], {"role": "tool_call", "content": json.dumps(CALL)}, CALLED[2]]},
        {"messages": CALLED},
    ),
    "Anthropic's tools": (
        {
            "messages": [
                CALLED[0],
                answer([{"type": "tool_use", "id": "1", "name": "zoom", "input": {"level": 2}}]),
                user([{"type": "tool_result", "tool_use_id": "1", "content": "done"}]),
            ]
        },
        {"messages": CALLED},
    ),
    "a bare schema as text": (
        {"messages": CALLED, "tools": json.dumps([ZOOM])},
        {"messages": CALLED, "tools": [{"type": "function", "function": ZOOM}]},
    ),
    "objects in a column": (
        {"question": "Read.", "answer": [{"text": "A"}, {"text": "B"}]},
        chat("Read.", '[{"text": "A"}, {"text": "B"}]'),
    ),
    "nothing found": ({"question": "Find.", "answer": []}, chat("Find.", "[]")),
    "answers in a row": (
        {"messages": [user("<image>What?"), answer("Re"), answer("d.")], **IMAGE},
        chat(),
    ),
    "KTO's verdict": (
        {"messages": TWO_ROUNDS, "label": True, **IMAGE},
        {"messages": FIRST_UNLEARNED, **IMAGE},
    ),
    "a row's mask": (
        {"messages": TWO_ROUNDS, "loss_mask": [0, 0, 0, 1], **IMAGE},
        {"messages": FIRST_UNLEARNED, **IMAGE},
    ),
    "history that is there already": (
        {"messages": TWO_ROUNDS, "history": [["<image>What?", "A card."]], **IMAGE},
        {"messages": TWO_ROUNDS, **IMAGE},
    ),
    "a message's range": (
        {"messages": [user("What?", video="c.mp4", video_end=1), answer("Red.")]},
        clip(video_end=1),
    ),
    "an offset": (chat(video="c.mp4", offset=0, duration=1), clip(video_end=1)),
    "a date": (chat(video="c.mp4", timestamp=1700000000), clip()),
    "results out of order": (
        {"messages": [*TWO_CALLS, RESULTS[1], RESULTS[0]]},
        {"messages": [*TWO_CALLS, *RESULTS]},
    ),
    "reasoning": (
        chat(reply=[{"type": "reasoning", "value": "Hm."}, {"type": "text", "value": "Red."}]),
        chat(reply="<think>\nHm.\n</think>\n\nRed."),
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_it_is_read_as_its_plain_form(root, case):
    record, plain = SAME[case]
    assert_same(sample(record, root), sample(plain, root))


REFUSED = {
    "not valid JSON": {"prompt": "Go.", "completion": '[{"role": "assistant", "content": "Re'},
    "null": chat(reply=None),
    "'narrator'": {"messages": [{"role": "narrator", "content": "Once"}, answer("Red.")]},
    "'pdf'": {"messages": [user([{"type": "pdf", "pdf": "a.pdf"}]), answer("Red.")]},
    "'no_loss'": marked(no_loss=True),
    "'snapshot'": {"messages": [user("What?", snapshot="a.jpg"), answer("Red.")]},
    "'picture'": chat("What?", picture="a.jpg"),
    "'video_id'": chat("What?", video_id="x7Kd"),
    "'image_2'": chat(image="a.jpg", image_2="b.jpg"),
    "'image'": chat(image="b.jpg", **IMAGE),
    "'choices'": {"question": "Which?", "choices": ["red", "blue"], "answer": "B"},
    "'answers'": {"question": "Which?", "answers": ["red", "pink"]},
    "1 <image> tags for 0": chat(images=[]),
    "1 <image> tags for 2": chat(images=["a.jpg", "b.jpg"]),
    "'objects'": chat(reply="<bbox>"),
    "2 <bbox> tags for 1": chat(reply="<bbox><bbox>", objects={"bbox": [[1, 2]]}, **IMAGE),
    "'start' may": chat(reply="From 1.0 s to 2.0 s.", start=1, end=2, **VIDEO),
    "'start_frame'": chat(start_frame=10, **VIDEO),
    "span 50 s": chat(start=1, end=51, **VIDEO),
    "cannot cut a list": chat(videos=[["a.jpg"] * 2], video_end=1),
    "use_audio_in_video": chat(use_audio=True, **VIDEO),
    "'a0'": {"question": "What is 12 - 10?", "a0": "1", "a1": "2", "answer": 1},
    "'system'": {"messages": [*TWO_ROUNDS, {"role": "system", "content": "Stop."}], **IMAGE},
    "'history'": {"history": ["click", "scroll"], "query": "Next?", "response": "Stop."},
    "'bbox_type'": chat(reply="<bbox>", objects={"bbox": [[0, 1]]}, bbox_type="norm1", **IMAGE),
    "in reasoning": {"messages": [user("Go."), answer("So.", reasoning_content="<bbox>")]},
    "'end' may": chat(reply="From 17% to 33%.", end=2, start=1, **VIDEO),
    "'clip' may": chat(clip={"start": 1, "end": 2}, **VIDEO),
    "must be JSON": {"messages": [user("Go."), {"role": "tool_call", "content": "zoom(2)"}]},
}


@pytest.mark.parametrize("word", REFUSED)
def test_a_refusal_names_what_was_not_understood(root, word):
    assert word in refusal(REFUSED[word], root)


def test_check_refuses_the_same_records(root):
    path = write(root / "data.jsonl", REFUSED.values())
    processor_for("3").save_pretrained(root / "model")
    findings = list(safe.check_dataset(path, processor=root / "model", workers=1))
    assert [each.record for each in findings] == list(range(len(REFUSED)))
    assert all(word in each.detail for word, each in zip(REFUSED, findings, strict=True))


def test_a_quoted_tag_is_text(root):
    assert lesson(chat(reply="Use <video> or <image>."), root).startswith("Use <video> or <image>.")
    assert "<audio>" in lesson(chat("What is `<audio>`?", "The <audio> tag."), root)


UNLEARNABLE = {
    "preference data": {"prompt": "Which?", "chosen": "Red.", "rejected": "Blue."},
    "as for RL": {"problem": "<image>How many?", "solution": "3", **IMAGE},
    "not to be learned": chat(label=False, **IMAGE),
}


def test_a_record_with_nothing_to_learn_is_bad_only_for_training(root, capsys):
    for kind, record in UNLEARNABLE.items():
        with pytest.raises((safe.InvalidElementError, safe.TooManyFailuresError), match=kind):
            sample(record, root)
        assert "labels" not in sample(record, root, add_generation_prompt=True)
    path = write(root / "data.jsonl", [*UNLEARNABLE.values(), chat(source="web", **IMAGE)] * 2)
    assert main(["check", str(path), "--workers", "1"]) == 0
    shown = capsys.readouterr().out
    assert all(kind in shown.lower() or kind in shown for kind in UNLEARNABLE)
    assert "source" in shown


def test_a_prompt_for_generation_lacks_the_last_answer(root):
    whole, prompt = ({"messages": each, **IMAGE} for each in (TWO_ROUNDS, TWO_ROUNDS[:3]))
    assert_same(*(sample(each, root, add_generation_prompt=True) for each in (whole, prompt)))


def test_tools_that_the_template_would_not_show(root):
    assert "tool_calls" in refusal({"messages": CALLED}, root, "2.5")
    assert "tools" in refusal(chat(tools=[ZOOM], **IMAGE), root, "2.5")
    with pytest.raises(safe.RequestError, match="ignores tools"):
        sample(chat(), root, "2.5", tools=[ZOOM])
    as_turn = SAME["a call as a turn"][0]
    assert lesson(as_turn, root, "2.5") == lesson(as_turn, root, "3")


def grounded(image="a.jpg", box=(40, 50, 300, 160), reply="<bbox>", **objects):
    objects = {"ref": ["kite"], "bbox": [list(box)], **objects}
    return chat("<image>Find the <ref-object>.", reply, images=[image], objects=objects)


def test_objects_are_written_in_the_familys_units(root):
    thousandths = "<|box_start|>(100,250),(750,800)<|box_end|><|im_end|>"
    assert lesson(grounded(), root) == thousandths
    assert lesson(grounded(box=(0.1, 0.25, 0.75, 0.8), bbox_type="norm1"), root) == thousandths
    assert "(39,49),(294,157)" in lesson(grounded(), root, "2.5")  # of 392 x 196
    assert "(20,21),(147,67)" in lesson(grounded(), root, "2.5", max_pixels=196 * 104)
    in_json = grounded(reply='{"bbox_2d": <bbox>}')
    assert lesson(in_json, root).startswith('{"bbox_2d": [100, 250, 750, 800]}')


@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_box_follows_the_turn_of_its_image(root, orientation):
    stored, exif = Image.new("L", (400, 200)), Image.Exif()
    stored.paste(255, (40, 50, 300, 160))
    exif[0x0112] = orientation
    stored.save(root / "turned.png", exif=exif)
    size = {"resized_height": 992, "resized_width": 992}
    seen = safe.fetch_image({"image": root / "turned.png", **size}, 16)
    white = seen.convert("L").point(lambda value: value > 127).getbbox()
    text = lesson(grounded("turned.png"), root).translate(str.maketrans("()<>", "    "))
    numbers = [int(word) for word in text.replace(",", " ").split() if word.isdigit()]
    assert numbers == pytest.approx([each * 1000 / 992 for each in white], abs=2)


def test_max_tokens_keeps_the_size_that_a_box_in_pixels_is_for(root):
    boxed = [user("<image>Where?"), answer('{"bbox_2d": [40, 50, 300, 160]}')]
    record = {"messages": [*boxed, user("<image>And?"), answer("No.")], "images": ["a.jpg"] * 2}
    for model, keeps in (("2.5", True), ("3", False)):
        whole = sample(record, root, model)
        grids = sample(record, root, model, max_tokens=whole["input_ids"].numel() - 40)
        same = (grids["image_grid_thw"] == whole["image_grid_thw"]).all(1)
        assert same.tolist() == [keeps, False]
    assert "larger image" in refusal(record | {"max_pixels": 4096}, root, "2.5")
    shrunk = lesson(grounded(), root, "2.5", max_tokens=200)
    assert "(39,49)" not in shrunk and "<|box_start|>" in shrunk


def test_a_box_in_the_rows_that_a_cut_file_has_lost(root):
    Image.effect_noise((400, 200), 80).convert("RGB").save(file := io.BytesIO(), "JPEG")
    (root / "cut.jpg").write_bytes(file.getvalue()[: file.tell() * 6 // 10])
    low = chat(reply='{"bbox_2d": [0, 800, 100, 900]}', images=["cut.jpg"])
    records = [grounded("cut.jpg"), low, grounded("cut.jpg", (40, 10, 300, 60))]
    assert all("a box reaches into" in refusal(each, root) for each in records[:2])
    assert "(100,50)" in lesson(records[2], root)
    findings = safe.check_dataset(write(root / "d.jsonl", records), image_patch_size=16, workers=1)
    assert [each.severity for each in findings] == ["error", "error", "repaired"]


def test_other_rows_of_a_table_lend_a_record_no_keys(root):
    datasets = pytest.importorskip("datasets")

    def called(name, **arguments):
        calls = [{"type": "function", "function": {"name": name, "arguments": arguments}}]
        properties = {key: {"type": "integer"} for key in arguments}
        tool = {"name": name, "parameters": {"properties": properties}}
        return {"messages": [user("Go."), answer("", tool_calls=calls)], "tools": [tool]}

    import pyarrow.parquet

    records = [called("zoom", level=2), called("pan", x=1)]
    table = pyarrow.Table.from_pylist(records)
    pyarrow.parquet.write_table(table, root / "data.parquet")
    for rows in (root / "data.parquet", datasets.Dataset(table), table.to_pylist()):
        for model in ("3", "3.5"):
            assert_same(sample(rows, root, model), sample(records, root, model))
    assert '"level": null' in lesson(called("zoom", level=None), root)


def test_a_tables_images_are_loaded_by_us(root):
    datasets = pytest.importorskip("datasets")
    (root / "cut.jpg").write_bytes((root / "a.jpg").read_bytes()[:-900])
    records = [chat(image=str(root / name)) for name in ("a.jpg", "cut.jpg")]
    processor_for("3").save_pretrained(root / "model")
    keywords = {"processor": root / "model", "lengths": root / "lengths.jsonl", "workers": 1}
    list(safe.check_dataset(write(root / "data.jsonl", records), **keywords))
    table = datasets.Dataset.from_list(records).cast_column("image", datasets.Image())
    ours = sample(table, root, number=1, lengths=root / "lengths.jsonl")
    assert_same(ours, sample(records, root, number=1))


@pytest.mark.parametrize("form", ["file:{}", "file://{}", "file://localhost{}"])
def test_a_file_url_is_absolute(root, form):
    record = chat(images=[form.format(root / "a.jpg")])
    assert_same(sample(record, root / ".."), sample(chat(), root))
    assert not list(safe.check_dataset(write(root / "data.jsonl", [record]), workers=1))


def test_one_root_serves_a_whole_dataset(root, monkeypatch):
    (own := root / "set").mkdir()
    monkeypatch.chdir(root)
    path = write(own / "data.jsonl", [chat(images=[name]) for name in ("b.jpg", "a.jpg")])

    def missing():
        return [each.source for each in safe.check_dataset(path, workers=1)]

    assert missing() == [] and sample(path, None)  # all of them are in the current folder
    shutil.copy("a.jpg", own)
    assert missing() == [str(own / "b.jpg")]
    with pytest.raises(safe.MediaNotFoundError):
        sample(path, None)


@pytest.mark.parametrize("family", omni.FAMILIES)
def test_sound_is_heard_once_and_counted_alike(root, family):
    heard = {"use_audio_in_video": True, "video_end": 2, "max_pixels": 4096}
    records = [
        chat("<video><audio>What?", videos=["c.mp4"], audios=["d.wav"]),
        chat("<video>Listen: <audio>", videos=["talk.mp4"], audios=["d.wav"]),
        chat("What?", audio="d.wav"),
        chat("<audio><audio>", audio="d.wav"),
        chat("<audio>", audios=["data:audio/wav;base64,AAAA"]),
    ]
    samples = [sample(each, root, family, **heard) for each in records[:3]]
    assert [each["feature_attention_mask"].sum(1).tolist() for each in samples] == [
        [200], [200, 800], [800],
    ]  # fmt: skip
    assert [each.get("use_audio_in_video") for each in samples] == [True, True, None]
    if transformers.__version__.startswith("4."):
        pytest.skip("this release cannot load an Omni processor that it has saved")
    processor_for(family).save_pretrained(root / "model")
    path, lengths = write(root / "data.jsonl", records), root / "lengths.jsonl"
    findings = safe.check_dataset(path, processor=root / "model", lengths=lengths, **heard)
    assert [each.record for each in findings] == [3, 4]
    counted = [json.loads(line)["tokens"] for line in lengths.read_text().splitlines()]
    planned = safe.ChatDataset(path, processor_for(family), **heard).lengths
    assert counted[:3] == planned[:3] == [each["input_ids"].numel() for each in samples]


@pytest.mark.parametrize("family", omni.FAMILIES)
def test_sounds_of_any_length_are_counted_to_the_token(family):
    lengths = [1600 + 1237 * n**2 for n in range(12)]
    parts = [[{"audio": torch.ones(n).numpy() / 9}] for n in lengths]
    records = [{"messages": [user(each), answer("Hum.")]} for each in [*parts, parts[5] + parts[9]]]
    dataset = safe.ChatDataset(records, processor_for(family))
    assert dataset.lengths == [each["input_ids"].numel() for each in dataset]


def test_sound_that_is_longer_than_the_processor_keeps():
    def prepare(family, seconds, **keywords):
        messages = [user([{"audio": torch.zeros(16000 * seconds).numpy()}])]
        inputs = safe.prepare_inputs(processor_for(family), messages, **keywords)
        return int(inputs["feature_attention_mask"].sum()) / 100

    repairs = []
    assert prepare("Qwen2_5Omni", 40, on_repair=repairs.append) == 30
    assert [(each.kind, each.lost) for each in repairs] == [("truncated", 0.25)]
    with pytest.raises(safe.DecodeError, match="max_damage"):
        prepare("Qwen2_5Omni", 40, options=safe.Options(max_damage=0.2))
    assert prepare("Qwen3OmniMoe", 40, truncation=True, max_length=2000) == 40


def test_a_processor_of_another_family_is_refused_by_name():
    theirs = make_processor("2.5")
    theirs.__class__ = type("Glm4vProcessor", (transformers.ProcessorMixin,), {})
    for call in (safe.prepare_inputs, lambda processor, _: safe.ChatDataset([chat()], processor)):
        with pytest.raises(safe.RequestError, match="not Glm4vProcessor"):
            call(theirs, [user("Hi")])


def test_lengths_run_no_processor(root, monkeypatch):
    dataset = safe.ChatDataset([chat(), clip()], processor_for("3"), root=root)
    right = [each["input_ids"].numel() for each in dataset]
    monkeypatch.setattr(type(processor_for("3")), "__call__", None)
    assert dataset.lengths == right


def test_threads_do_not_change_each_others_truncation():
    processor, messages = make_processor("3"), [user("Long. " * 40), answer("Yes.")]

    def length(number):
        keywords = {"truncation": True, "max_length": 20} if number % 2 else {}
        inputs = safe.prepare_inputs(processor, messages, labels="assistant", **keywords)
        return inputs["input_ids"].numel()

    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(length, range(600))) == [length(0), 20] * 300


SAMPLES = sorted(
    Path(os.environ.get("QWEN_VL_TEST_MEDIA", "/absent")).glob("records/*/expect.json")
)


@pytest.mark.parametrize("expectation", SAMPLES, ids=lambda path: path.parent.name)
def test_records_that_were_misread(expectation):
    folder, expected = expectation.parent, json.loads(expectation.read_text())
    model = expected.get("family") or expected.get("model", "3").replace("omni", "Qwen2_5Omni")
    path, keywords = folder / expected["file"], expected.get("keywords", {})
    if "bad_record" in expected:
        findings = safe.check_dataset(path, workers=1)
        assert [each.record for each in findings] == [expected["bad_record"]]
        return
    ours = sample(path, None, model, **keywords)
    if "same_as" in expected:
        assert_same(ours, sample(expected["same_as"], folder, model, **keywords))
    text = learned(processor_for(model), ours)
    assert text and all(str(w) in text for k in ("learns", "numbers") for w in expected.get(k, []))
    assert len(ours.get("image_grid_thw", ())) >= expected.get("images", 0)
    assert len(ours.get("input_features", ())) <= 1
