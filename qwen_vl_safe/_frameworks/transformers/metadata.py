"""Gives a Qwen processor the metadata of frames that we returned, where its caller has not.

Without it, Qwen3-VL takes the frames for a video of 24 fps and samples that again, and Qwen2.5-VL
takes them for 24 or 2 fps, depending on the release. A processor and its video processor are both
hooked, since some trainers call the latter themselves.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from qwen_vl_safe._frameworks.hooks import Call, Hook

if TYPE_CHECKING:
    from qwen_vl_safe._loader.returned import Times

_KEYWORDS = ("video_metadata", "do_sample_frames", "fps", "num_frames")
_ASSUMED_FPS, _ASSUMED_FPS_IN_4 = 24, 2
_video_processors = weakref.WeakKeyDictionary[Any, Any]()  # of Qwen3-VL, by their image processors


def _with_metadata(call: Call) -> Any:
    keywords = dict(call["kwargs"] or {})
    nested = dict(keywords.get("videos_kwargs") or {})
    given = {name: nested.get(name, keywords.get(name)) for name in _KEYWORDS}
    if call["videos"] is None and given["fps"] is None:
        return call()
    changes = _changes(call["self"], list(_each_in(call["videos"])), given)
    if not changes:
        return call()
    for name, value in changes.items():
        keywords.pop(name, None)
        nested.pop(name, None)
        if value is not None:
            # transformers 4 overlooks a flat keyword of a group that is also given as a dict.
            (nested if "videos_kwargs" in keywords else keywords)[name] = value
    if "videos_kwargs" in keywords:
        keywords["videos_kwargs"] = nested
    return call(kwargs=keywords)


def _each_in(videos: object) -> Iterator[object]:
    if isinstance(videos, (list, tuple)) and videos:
        for each in videos:
            yield from _each_in(each)
    elif videos is not None:
        yield videos


def _changes(processor: Any, videos: list[object], given: dict[str, Any]) -> dict[str, Any]:
    """New values for the keywords, with None for one that is to go."""
    from qwen_vl_safe._frameworks.media import release_of
    from qwen_vl_safe._loader.returned import times_of

    is_release_4 = release_of("transformers") < (5,)
    # Upstream's ``video_kwargs`` list each video's rate, and transformers 5 refuses any list.
    lists_rates = isinstance(given["fps"], (list, tuple))
    if not videos:
        return {"fps": None} if lists_rates and not is_release_4 else {}
    samples = _samples(processor, given)
    asks_for_a_sample = given["do_sample_frames"] or (samples and _names_a_sample(given))
    if given["video_metadata"] is not None or asks_for_a_sample:
        return {}
    known = [times for times in map(times_of, videos) if times is not None]
    if len(known) < len(videos):
        return {}

    changes = {"video_metadata": [times.metadata() for times in known], "do_sample_frames": False}
    assumed_fps = _ASSUMED_FPS
    if not is_release_4:
        changes["fps"] = None
    elif _is_named(processor, "Qwen2_5_VLProcessor"):  # it reads the rate from this keyword alone
        if given["fps"] is not None and not samples:
            return {}
        changes["fps"], assumed_fps = [times.sample_fps for times in known], _ASSUMED_FPS_IN_4
    if samples or _is_named(processor, "Qwen2_5_VLProcessor", "Qwen3VLProcessor"):
        _tell(processor, known[0], samples, assumed_fps)
    return changes


def _video_part(processor: Any) -> Any:
    return getattr(processor, "video_processor", processor)


def _samples(processor: Any, given: dict[str, Any]) -> bool:
    if given["do_sample_frames"] is None:
        return bool(getattr(_video_part(processor), "do_sample_frames", False))
    return bool(given["do_sample_frames"])


def _names_a_sample(given: dict[str, Any]) -> bool:
    return given["num_frames"] is not None or isinstance(given["fps"], (int, float))


def _is_named(processor: object, *names: str) -> bool:
    return any(each.__name__ in names for each in type(processor).__mro__)


def _tell(processor: Any, times: Times, samples: bool, assumed_fps: float) -> None:
    from transformers.video_utils import VideoMetadata

    from qwen_vl_safe._ledger import run_ledger
    from qwen_vl_safe._ledger.ledger import Fault
    from qwen_vl_safe._runtime.logs import is_news, warn_once

    if not is_news("metadata was added"):
        return
    loaded = kept = len(times.indices)
    if samples:
        part = _video_part(processor)
        assumed = VideoMetadata(total_num_frames=loaded, fps=assumed_fps)
        kept = len(part.sample_frames(metadata=assumed, temporal_patch_size=2))
    detail = (
        f"{type(processor).__name__} was given {loaded} frames without their metadata, which was "
        f"added, as it will be for other videos. So the model gets all {loaded}, the last at "
        f"{times.indices[-1] / times.fps:.1f} s, and not {kept}, the last at "
        f"{(loaded - 1) / assumed_fps:.1f} s."
    )
    warn_once(f"{times.source}: {detail}")
    run_ledger.note_faults("repair", [Fault.cleaned("metadata_added", times.source, detail, 0.0)])


def _note_the_pair(call: Call) -> None:
    call()
    processor = call["self"]
    if _is_named(processor, "Qwen3VLProcessor"):
        _video_processors[processor.image_processor] = processor.video_processor


def _to_the_video_processor(call: Call) -> Any:
    """EasyR1 counts a video's tokens by the processor, and has the image processor make its pixels.

    For Qwen3-VL the two have different limits, so the count would not fit.
    """
    keywords = call["kwargs"]
    if call["images"] is not None or call["self"] not in _video_processors:
        return call()
    from qwen_vl_safe._loader.returned import times_of

    videos = list(_each_in(keywords.get("videos")))
    if not (
        videos and all(map(times_of, videos)) and keywords.keys() <= {"videos", "return_tensors"}
    ):
        return call()
    return _video_processors[call["self"]](**keywords)


def _hook(module: str, method: str, needs: tuple[str, ...], adapter: Callable[[Call], Any]) -> Hook:
    """It never steps aside, since the framework's own function would give the wrong frames."""
    module = f"transformers.models.{module}"
    return Hook(module, method, ("self", *needs), adapter, optional=True, steps_aside=False)


_METHODS = {
    "qwen2_vl.processing_qwen2_vl": "Qwen2VLProcessor.__call__",
    "qwen2_5_vl.processing_qwen2_5_vl": "Qwen2_5_VLProcessor.__call__",
    "qwen3_vl.processing_qwen3_vl": "Qwen3VLProcessor.__call__",
    "qwen2_vl.video_processing_qwen2_vl": "Qwen2VLVideoProcessor.preprocess",
    "qwen3_vl.video_processing_qwen3_vl": "Qwen3VLVideoProcessor.preprocess",
}
_IMAGE_METHODS = {
    "qwen2_vl.image_processing_qwen2_vl": "Qwen2VLImageProcessor.__call__",
    "qwen2_vl.image_processing_qwen2_vl_fast": "Qwen2VLImageProcessorFast.__call__",
}
HOOKS = (
    *(
        _hook(module, method, ("videos", "kwargs"), _with_metadata)
        for module, method in _METHODS.items()
    ),
    *(
        _hook(module, method, ("images", "kwargs"), _to_the_video_processor)
        for module, method in _IMAGE_METHODS.items()
    ),
    # The base class, since transformers 4 reads the parameters of a processor's own from its code.
    Hook(
        "transformers.processing_utils",
        "ProcessorMixin.__init__",
        ("self",),
        _note_the_pair,
        steps_aside=False,
    ),
)
