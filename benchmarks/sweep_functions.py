"""The sweep's rows for the public functions and classes."""

from __future__ import annotations

import json
from collections import UserList
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import qwen_vl_utils as upstream
import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence
from torchcodec.decoders import AudioDecoder, VideoDecoder

import qwen_vl_safe as safe
from benchmarks.model_inputs import recipe_of_upstream
from benchmarks.sweep_cases import Case, assert_equal, row
from benchmarks.sweep_inputs import conversation
from qwen_vl_safe._cli.bench import contenders
from qwen_vl_safe._request.geometry import Size
from qwen_vl_safe._runtime import process_cache

ICON, THUMBNAIL, PHOTO = Size(32, 32), Size(128, 128), Size(480, 640)
SCREEN, LARGE_PHOTO = Size(1080, 1920), Size(3000, 4000)
SHORT_CLIP, LONG_CLIP = (Size(240, 320), 60), (Size(720, 1280), 130)
PATCH, RATE = 16, 16000


def image_part(inputs, size):
    return {"type": "image", "image": inputs.image(size)}


def chat(inputs, clip):
    """One thumbnail, or a photo and that clip."""
    if clip is None:
        return conversation(image_part(inputs, THUMBNAIL))
    video = {"type": "video", "video": inputs.video(*clip)}
    return conversation(image_part(inputs, SCREEN), video)


def on_each_reader(call, clip):
    def on(reader):
        with contenders.upstream_on(reader, 1) as module:
            return call(module)

    if clip is None:
        return {"qwen_vl_utils": partial(call, upstream)}
    return {f"qwen_vl_utils, {each}": partial(on, each) for each in ("torchcodec", "decord")}


def open_decoder(path, seek_mode="exact"):
    return VideoDecoder(path, num_ffmpeg_threads=1, seek_mode=seek_mode)


def on_each_seek_mode(call, path):
    def on(mode):
        return call(open_decoder(path, mode))

    return {f"torchcodec, {mode}": partial(on, mode) for mode in ("exact", "approximate")}


def anew(call):
    """The call, without the index or the open decoder that the last one left of its video."""

    def after_clearing():
        process_cache.clear()
        return call()

    return after_clearing


def beside_upstream(name, *arguments):
    theirs = partial(getattr(upstream, name), *arguments)
    return Case(partial(getattr(safe, name), *arguments), {"qwen_vl_utils": theirs})


@row("smart_resize: an icon; 12 MP", ICON, LARGE_PHOTO)
def smart_resize(inputs, size):
    return beside_upstream("smart_resize", *size, 32)


@row("extract_vision_info: 1 chat; 1,000", 1, 1000)
def extract_vision_info(inputs, chats):
    return beside_upstream("extract_vision_info", [chat(inputs, None)] * chats)


@row("fetch_image, WebP: 128 px; 2 MP", (THUMBNAIL, ".webp"), (SCREEN, ".webp"))
@row("fetch_image, PNG: 32 px; 2 MP", (ICON, ".png"), (SCREEN, ".png"))
@row("fetch_image, grey: 128 px; 12 MP", (THUMBNAIL, ".jpg", "L"), (LARGE_PHOTO, ".jpg", "L"))
@row("fetch_image, JPEG: 32 px; 12 MP", (ICON,), (LARGE_PHOTO,))
def fetch_image(inputs, kind):
    return beside_upstream("fetch_image", {"image": inputs.image(*kind)}, PATCH)


@row("fetch_image, PIL image: 128 px; 2 MP", THUMBNAIL, SCREEN)
def fetch_open_image(inputs, size):
    with Image.open(inputs.image(size)) as image:
        return beside_upstream("fetch_image", {"image": image.copy()}, PATCH)


@row("fetch_video: 240p; 720p", SHORT_CLIP, LONG_CLIP)
def fetch_video(inputs, clip):
    part = {"video": inputs.video(*clip)}
    peers = on_each_reader(lambda module: module.fetch_video(part, PATCH), clip)
    return Case(anew(partial(safe.fetch_video, part, PATCH)), peers)


@row("fetch_video, a list: 2 JPEGs; 32", (THUMBNAIL, 2), (PHOTO, 32))
def fetch_frame_list(inputs, frames):
    records = records_in(inputs.dataset(frames[1], inputs.image(frames[0])))
    return beside_upstream("fetch_video", {"video": [image_of(each) for each in records]}, PATCH)


@row("process_vision_info: 128 px; photo and clip", None, SHORT_CLIP)
def process_vision_info(inputs, clip):
    messages = chat(inputs, clip)
    peers = on_each_reader(lambda module: module.process_vision_info(messages), clip)
    return Case(anew(partial(safe.process_vision_info, messages)), peers)


@row("load_vision: the same", None, SHORT_CLIP)
def load_vision(inputs, clip):
    def compare(ours, theirs):
        assert_equal((ours.images, ours.videos or None), theirs)

    messages = chat(inputs, clip)
    ours = partial(safe.load_vision, messages, image_patch_size=14)
    return Case(anew(ours), process_vision_info(inputs, clip).peers, compare)


@row("open_video, to count frames: 240p; 720p", SHORT_CLIP, LONG_CLIP)
def open_video(inputs, clip):
    def ours():
        with safe.open_video(path) as video:
            return video.num_frames

    path = inputs.video(*clip)
    return Case(anew(ours), on_each_seek_mode(len, path))


@row("Video.read, 8 spread frames: the same", SHORT_CLIP, LONG_CLIP)
def read_video(inputs, clip):
    def ours():
        with safe.open_video(path) as video:
            return video.read(indices).data

    path = inputs.video(*clip)
    indices = np.linspace(0, len(open_decoder(path)) - 1, 8).astype(int).tolist()
    peers = on_each_seek_mode(lambda decoder: decoder.get_frames_at(indices).data, path)
    return Case(anew(ours), peers)


@row("fetch_frames, the first and tenth: the same", SHORT_CLIP, LONG_CLIP)
def fetch_frames(inputs, clip):
    path, indices = inputs.video(*clip), [0, 9]
    seconds = [index / open_decoder(path).metadata.average_fps for index in indices]
    peers = on_each_seek_mode(lambda decoder: decoder.get_frames_at(indices).data, path)
    return Case(anew(lambda: safe.fetch_frames(path, seconds).data), peers)


def assert_same_sound(ours, theirs):
    """Decoders round apart, upstream's passes through 16 bits, and some lengths round down."""
    assert abs(len(ours) - len(theirs)) <= 1
    length = min(len(ours), len(theirs))
    np.testing.assert_allclose(ours[:length], theirs[:length], atol=2 / 32768, rtol=0)


def at_model_rate(channels, rate):
    import soxr

    mono = channels[0] if len(channels) == 1 else sum(channels) / len(channels)
    return mono if rate == RATE else soxr.resample(mono, rate, RATE)


def by_soundfile(path, start_s=0, end_s=None):
    import soundfile

    with soundfile.SoundFile(path) as file:
        file.seek(start_s * file.samplerate)
        length = -1 if end_s is None else (end_s - start_s) * file.samplerate
        return at_model_rate(file.read(length, "float32", always_2d=True).T, file.samplerate)


def by_torchcodec(path, start_s=0, end_s=None):
    samples = AudioDecoder(path).get_samples_played_in_range(start_s, end_s)
    return at_model_rate(samples.data.numpy(), samples.sample_rate)


@row("fetch_audio, MP3: 1 s; 2 min", ("stereo.mp3", 1), ("stereo.mp3", 120))
@row("fetch_audio, FLAC: 1 s; 2 min", ("stereo.flac", 1), ("stereo.flac", 120))
@row("fetch_audio, 44 kHz WAV: 1 s; 2 min", ("stereo.wav", 1), ("stereo.wav", 120))
@row("fetch_audio, 16 kHz WAV: 1 s; 10 min", ("mono.wav", 1), ("mono.wav", 600))
def fetch_audio(inputs, file):
    path = inputs.sound(*file)
    peers = {"soundfile": partial(by_soundfile, path), "torchcodec": partial(by_torchcodec, path)}
    return Case(partial(safe.fetch_audio, {"audio": path}), peers, assert_same_sound)


@row("the last 5 s, ADPCM: of 10 s; of 10 min", ("ms.wav", 10), ("ms.wav", 600))
@row("the last 5 s, speech Opus: the same", ("voice.opus", 10), ("voice.opus", 600))
@row("the last 5 s, Opus in WebM: the same", ("opus.webm", 10), ("opus.webm", 600))
@row("the last 5 s, AAC in MP4: the same", ("aac.mp4", 10), ("aac.mp4", 600))
def fetch_audio_range(inputs, file):
    """Nothing is compared: a peer that seeks may be off by a few samples, or in their last bit."""
    path, span = inputs.sound(*file), (file[1] - 6, file[1] - 1)
    peers = {"torchcodec": partial(by_torchcodec, path, *span)}
    if path.endswith((".wav", ".opus")):
        peers["soundfile"] = partial(by_soundfile, path, *span)
    part = {"audio": path, "audio_start": span[0], "audio_end": span[1]}
    return Case(partial(safe.fetch_audio, part), peers, None)


def omni_chat(inputs, has_video):
    if has_video:
        return conversation({"type": "video", "video": inputs.sound("aac.mp4", 30)})
    return conversation({"type": "audio", "audio": inputs.sound("mono.wav", 1)})


@row("process_audio_info: 1 s of WAV; 30 s of video", False, True)
def process_audio_info(inputs, has_video, name="process_audio_info"):
    import qwen_omni_utils

    def compare(ours, theirs):
        assert_same_sound(np.ravel(ours[0]), np.ravel(theirs[0]))
        assert_equal(ours[1:], theirs[1:])

    arguments = omni_chat(inputs, has_video), True
    peers = {"qwen_omni_utils": partial(getattr(qwen_omni_utils, name), *arguments)}
    return Case(anew(partial(getattr(safe, name), *arguments)), peers, compare)


row("process_mm_info: the same", False, True)(partial(process_audio_info, name="process_mm_info"))


def tokens_by_header(path):
    with Image.open(path) as image:
        height, width = upstream.smart_resize(image.height, image.width, 2 * PATCH)
    return height * width // (2 * PATCH) ** 2


@row("count_vision_tokens: 128 px; 12 MP", THUMBNAIL, LARGE_PHOTO)
def count_vision_tokens(inputs, size):
    part = image_part(inputs, size)
    ours = partial(safe.count_vision_tokens, conversation(part), image_patch_size=PATCH)
    return Case(ours, {"Pillow's header": lambda: [tokens_by_header(part["image"])]})


@row("prepare_inputs: 128 px; photo and clip", None, SHORT_CLIP)
def prepare_inputs(inputs, clip):
    processor, messages = inputs.processor, chat(inputs, clip)
    peers = on_each_reader(partial(recipe_of_upstream, processor, messages, PATCH), clip)
    return Case(anew(partial(safe.prepare_inputs, processor, messages)), peers)


def records_in(path):
    with open(path) as lines:
        return [json.loads(line) for line in lines]


def image_of(record):
    return record["messages"][0]["content"][0]["image"]


@row("ChatDataset, to open: 10 records; 5,000", 10, 5000)
def open_dataset(inputs, records):
    path = inputs.dataset(records, inputs.image(THUMBNAIL))
    peers = {"json, into a list": lambda: len(records_in(path))}
    return Case(lambda: len(safe.ChatDataset(path, inputs.processor)), peers)


@row("ChatDataset, a sample: 128 px; 2 MP", THUMBNAIL, SCREEN)
def load_sample(inputs, size):
    path = inputs.dataset(1, inputs.image(size))
    messages = records_in(path)[0]["messages"]
    theirs = partial(recipe_of_upstream, inputs.processor, messages, PATCH, upstream)
    ours = partial(safe.ChatDataset(path, inputs.processor).__getitem__, 0)
    return Case(ours, {"qwen_vl_utils, no labels": theirs})


@row("ChatDataset.lengths: 10 records; 500", 10, 500)
def count_lengths(inputs, records):
    def length(record):
        text = processor.apply_chat_template(record["messages"], tokenize=False)
        return len(processor.tokenizer.encode(text)) - 1 + tokens_by_header(image_of(record))

    path, processor = inputs.dataset(records, inputs.image(THUMBNAIL)), inputs.processor
    peers = {"a loop over headers": lambda: [length(each) for each in records_in(path)]}
    # The lengths of a file or a plain list would be kept on disk from the first round on.
    return Case(lambda: safe.ChatDataset(UserList(records_in(path)), processor).lengths, peers)


@row("Collator: 2 of 128 px; 16 of 0.3 MP", (THUMBNAIL, 2), (PHOTO, 16))
def collate(inputs, batch):
    def by_hand():
        joined = {key: torch.cat([each[key] for each in samples]) for key in media_keys}
        for key in samples[0].keys() - media_keys:
            rows = [each[key][0] for each in samples]
            joined[key] = pad_sequence(rows, batch_first=True, padding_value=padding.get(key, 0))
        return joined

    media_keys = {"pixel_values", "image_grid_thw"}
    padding = {"input_ids": inputs.processor.tokenizer.pad_token_id, "labels": -100}
    dataset = safe.ChatDataset(inputs.dataset(batch[1], inputs.image(batch[0])), inputs.processor)
    samples = [dataset[index] for index in range(len(dataset))]
    return Case(partial(safe.Collator(inputs.processor), samples), {"pad_sequence, cat": by_hand})


@row("accept_compact, to a tiny tower: 128 px; 0.3 MP", THUMBNAIL, PHOTO)
def accept_compact(inputs, size):
    from examples import tiny_qwen

    @torch.no_grad()
    def through_tower(compact):
        sample = safe.prepare_inputs(processor, messages, compact=compact)
        return model.model.visual(sample["pixel_values"].float(), sample["image_grid_thw"])[0]

    processor, messages = inputs.processor, conversation(image_part(inputs, size))
    model = safe.accept_compact(tiny_qwen.make_model(processor), processor).eval()
    return Case(partial(through_tower, True), {"our floats": partial(through_tower, False)})


def load_by_pillow(path):
    with Image.open(path) as image:
        return image.convert("RGB").size


def loop_with_try(paths):
    loaded = []
    for path in paths:
        with suppress(OSError):
            loaded.append(load_by_pillow(path))
    return loaded


class Pictures(list):
    def __getitem__(self, index):
        return load_by_pillow(super().__getitem__(index))


@row("SafeDataset, 20 records: 32 px; 0.3 MP", ICON, PHOTO)
def safe_dataset(inputs, size):
    paths = [inputs.image(size)] * 20
    dataset = safe.SafeDataset(Pictures(paths))
    peers = {"try and except": partial(loop_with_try, paths)}
    return Case(lambda: [dataset[index] for index in range(len(paths))], peers)


@row("safe_map: the same", ICON, PHOTO)
def safe_map(inputs, size):
    paths = [inputs.image(size)] * 20
    peers = {"try and except": partial(loop_with_try, paths)}
    return Case(lambda: list(safe.safe_map(load_by_pillow, paths)), peers)


@row("check_dataset: 10 photos; 500", 10, 500)
def check_dataset(inputs, records):
    def loop():
        for record in records_in(path):
            upstream.process_vision_info(record["messages"])
        return []

    path = Path(inputs.dataset(records, inputs.image(PHOTO)))
    return Case(lambda: list(safe.check_dataset(path, workers=1)), {"a loop, qwen_vl_utils": loop})
