"""The kinds of media, and all that generic code needs to know about each."""

from __future__ import annotations

from typing import Literal, NamedTuple

Kind = Literal["image", "video", "audio"]


class KindFacts(NamedTuple):
    part_keys: tuple[str, ...]  # under which a content part holds its source
    columns: tuple[str, ...]  # in which a dataset's record lists its sources
    suffixes: str  # of the files that a folder is searched for
    budget_keys: tuple[str, ...]  # a part's bounds on the size of its result
    processor_keywords: str  # transformers' name for the group of keywords for this kind
    is_seekable: bool  # one item can be read in pieces: by ranges, and on several threads


# In the order in which a call loads them.
KINDS: dict[Kind, KindFacts] = {
    "image": KindFacts(
        part_keys=("image", "image_url", "image_pil"),
        columns=("images", "image"),
        suffixes=".jpg .jpeg .jfif .png .webp .gif .bmp .tif .tiff .avif .heic .heif .mpo "
        ".ppm .pgm",
        budget_keys=("min_pixels", "max_pixels"),
        processor_keywords="images_kwargs",
        is_seekable=False,
    ),
    "video": KindFacts(
        part_keys=("video", "video_url"),
        columns=("videos", "video"),
        suffixes=".mp4 .m4v .mov .mkv .webm .avi .flv .ts .m2ts .mts .mpg .mpeg .wmv .3gp .ogv "
        ".h264",
        budget_keys=("min_pixels", "max_pixels", "total_pixels"),
        processor_keywords="videos_kwargs",
        is_seekable=True,
    ),
    "audio": KindFacts(
        part_keys=("audio", "audio_url", "input_audio"),
        columns=("audios",),
        suffixes="",
        budget_keys=(),
        processor_keywords="audio_kwargs",
        is_seekable=False,
    ),
}
# Those that have pixels. ``qwen_vl_utils`` and the processors without sound know only these.
VISION_KINDS = {kind: facts for kind, facts in KINDS.items() if facts.budget_keys}
