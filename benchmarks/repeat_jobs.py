"""The work of ``benchmarks.repeats``.

Each function runs in its framework's environment. It takes the files, and returns a function that
yields what the model would get for each of them.
"""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

from benchmarks.host_jobs import ANSWER, MODEL, QUESTION, batches

GENERATIONS = 8
PHOTO_TOKENS = 256  # rollouts are short of memory, so RL gives an image few tokens
PATCH_SIZE = 16
RELEASED_VIDEO_PIXELS = 25_165_824  # Qwen3-VL's limit for a clip; the class has a far lower one


def load_processor():
    import transformers

    processor = transformers.AutoProcessor.from_pretrained(MODEL)
    processor.video_processor.size["longest_edge"] = RELEASED_VIDEO_PIXELS
    return processor


def asking(kind, path, question=QUESTION):
    content = [{"type": kind, kind: path}, {"type": "text", "text": question}]
    return [{"role": "user", "content": content}]


class _GenerationReachedError(Exception):
    pass


def trl_grpo(paths, as_column=False):
    """The trainer's own loader and its own step, up to the first call of the model."""
    import datasets
    import trl

    prompt = [{"role": "user", "content": QUESTION}]
    table = datasets.Dataset.from_list([{"prompt": prompt, "image": path} for path in paths])
    if as_column:
        table = table.cast_column("image", datasets.Image())
    processor = load_processor()
    processor.image_processor.size["longest_edge"] = PHOTO_TOKENS * (2 * PATCH_SIZE) ** 2
    settings = trl.GRPOConfig(
        "output",
        per_device_train_batch_size=GENERATIONS,
        num_generations=GENERATIONS,
        beta=0.1,  # so that the step goes on to score its completions
        shuffle_dataset=False,
        use_cpu=True,
        bf16=False,
        report_to="none",
    )
    trainer = trl.GRPOTrainer(MODEL, lambda **_: 0, settings, table, processing_class=processor)
    seen = []

    def generate(prompt_ids, images, fields, *_, **__):
        seen.append({"pixel_values": fields["pixel_values"]})
        return [[processor.tokenizer.eos_token_id]] * len(prompt_ids), None, None

    def score(model, input_ids, *_, **fields):
        seen.append({"input_ids": input_ids, "pixel_values": fields["pixel_values"]})
        raise _GenerationReachedError

    trainer._generate_single_turn, trainer._get_per_token_logps_and_entropies = generate, score
    trainer.model.train()
    loader = trainer.get_train_dataloader()

    def epoch():
        for rows in loader:
            with contextlib.suppress(_GenerationReachedError):
                trainer._generate_and_score_completions(rows)
            while seen:
                yield seen.pop()

    return epoch


def swift_grpo(paths):
    """Each copy of a prompt is encoded to generate from, and again with its completion."""
    import swift

    model, processor = swift.get_model_processor(MODEL, model_type="qwen3_vl", use_hf=True)
    template = swift.get_template(processor, template_type="qwen3_vl", max_length=10**6)
    template.model = model
    question = {"role": "user", "content": f"<video>{QUESTION}"}
    turns = {
        "transformers": [question],
        "train": [question, {"role": "assistant", "content": ANSWER}],
    }

    def epoch():
        for path in paths:
            for mode, messages in turns.items():
                template.set_mode(mode)
                rows = [
                    template.encode({"messages": list(map(dict, messages)), "videos": [path]})
                    for _ in range(GENERATIONS)
                ]
                yield template.data_collator(rows)

    return epoch


def _video_inputs(processor, messages, calls=1, **keywords):
    from qwen_vl_utils import process_vision_info

    text = processor.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    _, videos = process_vision_info(
        messages, image_patch_size=PATCH_SIZE, return_video_metadata=True
    )
    frames, metadata = map(list, zip(*videos, strict=True))
    keywords |= {"video_metadata": metadata, "do_sample_frames": False, "return_tensors": "pt"}
    for _ in range(calls):
        inputs = processor(text=[text], videos=frames, **keywords)
    return inputs


def verl_rollouts(paths):
    """For each rollout, its agent loop loads the clip on a thread and runs the processor twice."""
    processor = load_processor()

    def roll_out(path):
        return _video_inputs(processor, asking("video", path), calls=2)

    def epoch():
        with ThreadPoolExecutor(GENERATIONS) as pool:
            for path in paths:
                yield from pool.map(roll_out, [path] * GENERATIONS)

    return epoch


def three_questions(paths):
    """As the wrappers of Qwen3-VL in the evaluation suites load a video."""
    from qwen_vl_utils import process_vision_info

    def epoch():
        for path in paths:
            for question in ("What?", "Where?", "When?"):
                messages = asking("video", path, question)
                _, videos = process_vision_info(messages, image_patch_size=PATCH_SIZE)
                yield {"frames": videos[0]}

    return epoch


def fine_tuning(paths):
    """What a worker does. Each epoch has other names for the files, so nothing repeats."""
    import qwen_vl_safe

    processor, epochs = load_processor(), iter(range(10**6))
    collator = qwen_vl_safe.Collator(processor)

    def record(path):
        kind = "video" if path.endswith(".mp4") else "image"
        messages = asking(kind, path)
        messages[0]["content"][0]["max_pixels"] = 1024 * (2 * PATCH_SIZE) ** 2
        return {"messages": [*messages, {"role": "assistant", "content": ANSWER}]}

    def epoch():
        os.mkdir(folder := f"epoch{os.getpid()}-{next(epochs)}")
        names = [os.path.abspath(f"{folder}/{os.path.basename(path)}") for path in paths]
        for path, name in zip(paths, names, strict=True):
            os.symlink(path, name)
        return batches(qwen_vl_safe.ChatDataset(list(map(record, names)), processor), collator)

    return epoch
