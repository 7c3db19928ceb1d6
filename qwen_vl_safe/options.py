"""The options of a call, and how the environment fills those left unset."""

import math
import os
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, fields
from numbers import Integral, Real
from typing import Any, Literal

from qwen_vl_safe._pickling import public
from qwen_vl_safe.errors import RequestError

BACKEND_NAMES = ("pyav", "torchcodec", "decord", "torchvision")
DEFAULT_MAX_PIXELS = 178_956_970  # where Pillow, too, refuses an image
_CHOICES = {
    "on_unreadable": ("raise", "placeholder", "drop"),
    "resize": ("exact", "fast"),
    "dtype": ("float32", "uint8"),
    "appearance": (None, "stored", "displayed"),
    "sample_by": (None, "index", "time"),
    "frame_list_sizes": ("pypi", "github"),
}
_LIMITS = (
    "max_download_bytes",
    "max_source_pixels",
    "max_list_frames",
    "max_output_bytes",
    "cache_max_bytes",
)
_FLAG_WORDS = {
    **dict.fromkeys(("1", "true", "yes", "on"), True),
    **dict.fromkeys(("0", "false", "no", "off"), False),
}


class DefaultBackends(tuple[str, ...]):
    """The unset ``backends`` of an older release. It is kept so that stored pickles open."""

    __slots__ = ()


_PICKLE_VERSION = 2


def _flag(text: str) -> bool:
    return _FLAG_WORDS[text.lower()]


def _whole(text: str) -> int:
    return int(float(text))


def _names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def _folders(text: str) -> tuple[str, ...]:
    return _names(text.replace(os.pathsep, ","))


def _from_env(name: str, default: Any, parse: Callable[[str], Any]) -> Callable[[], Any]:
    variable = f"QWEN_VL_SAFE_{name.upper()}"

    def read() -> Any:
        text = os.environ.get(variable, "").strip()
        if not text and name.startswith("allowed_") and variable in os.environ:
            return ()  # as from a script's "$FOLDERS" that was never set: it must not allow all
        try:
            return parse(text) if text else default
        except (ValueError, KeyError, OverflowError) as error:
            expected = "true or false" if parse is _flag else "a number"
            raise RequestError(f"{variable} must be {expected}, not {text!r}") from error

    return read


@public
@dataclass(frozen=True, kw_only=True)
class Options:
    """How media is loaded. A field left unset comes from ``QWEN_VL_SAFE_<FIELD>``.

    Attributes:
        max_damage: The share of an item that may be lost and still be repaired.
        on_unreadable: Raise, put a grey placeholder in the item's place, or drop its part.
        backends: The video decoders to try, in order. None tries all, with
            FORCE_QWENVL_VIDEO_READER first.
        isolate: Decode video in a killable child process.
        threads: How many to use. None picks a number that suits the process.
        timeout_s: Seconds for one item, its download included.
        resize: "fast" trades upstream's exact bits for speed.
        kernels: False turns the C extension off. The output is the same.
        dtype: The type of a video's tensor. Either type holds the same values.
        frame_tolerance_s: How far a sampled frame may move to one that is cheaper to decode.
        exif_orientation: Turn images upright. False suits boxes drawn on the stored pixels.
            None turns all but those that a framework has opened itself.
        frame_list_sizes: Whose sizes a frame list gets: upstream's on PyPI, or on GitHub.
        appearance: "displayed" gives colours and shape as a player or browser shows them, and
            "stored" the samples in the file. None displays HDR and alpha in video, and no more.
        sample_by: "time" samples a variable-rate video evenly in time, and counts a time range
            as a player does; "index" does neither. None does so where "index" is over 0.5 s out.
        reuse_bytes: The most that a process holds of recent results, to give them again. 0 keeps
            none.
        cache_dir: A folder in which loaded videos and frame lists are kept. None keeps nothing.
        cache_max_bytes: The most that the cache may take.
        max_download_bytes: Limit on a download, or on what is read from a file object.
        max_source_pixels: Limit on an image or frame.
        max_list_frames: Limit on a frame list.
        max_output_bytes: Limit on one item's result.
        allowed_hosts: The hosts or buckets that may be reached. None allows all.
        allowed_folders: The folders that may be read. None allows all.

    Raises:
        RequestError: A value, or its environment variable, is wrong.
    """

    max_damage: float = field(default_factory=_from_env("max_damage", 0.75, float))
    on_unreadable: Literal["raise", "placeholder", "drop"] = field(
        default_factory=_from_env("on_unreadable", "raise", str)
    )
    backends: tuple[str, ...] | None = field(default_factory=_from_env("backends", None, _names))
    isolate: bool = field(default_factory=_from_env("isolate", False, _flag))
    threads: int | None = field(default_factory=_from_env("threads", None, _whole))
    timeout_s: float = field(default_factory=_from_env("timeout_s", 300.0, float))
    resize: Literal["exact", "fast"] = field(default_factory=_from_env("resize", "exact", str))
    kernels: bool = field(default_factory=_from_env("kernels", True, _flag))
    dtype: Literal["float32", "uint8"] = field(default_factory=_from_env("dtype", "float32", str))
    frame_tolerance_s: float = field(default_factory=_from_env("frame_tolerance_s", 0.0, float))
    exif_orientation: bool | None = field(
        default_factory=_from_env("exif_orientation", None, _flag)
    )
    frame_list_sizes: Literal["pypi", "github"] = field(
        default_factory=_from_env("frame_list_sizes", "pypi", str)
    )
    appearance: Literal["stored", "displayed"] | None = field(
        default_factory=_from_env("appearance", None, str)
    )
    sample_by: Literal["index", "time"] | None = field(
        default_factory=_from_env("sample_by", None, str)
    )
    reuse_bytes: int = field(default_factory=_from_env("reuse_bytes", 256 << 20, _whole))
    cache_dir: str | os.PathLike[str] | None = field(
        default_factory=_from_env("cache_dir", None, str)
    )
    cache_max_bytes: int = field(default_factory=_from_env("cache_max_bytes", 50 * 10**9, _whole))
    max_download_bytes: int = field(
        default_factory=_from_env("max_download_bytes", 4 << 30, _whole)
    )
    max_source_pixels: int = field(
        default_factory=_from_env("max_source_pixels", DEFAULT_MAX_PIXELS, _whole)
    )
    max_list_frames: int = field(default_factory=_from_env("max_list_frames", 10_000, _whole))
    max_output_bytes: int = field(default_factory=_from_env("max_output_bytes", 8 << 30, _whole))
    allowed_hosts: tuple[str, ...] | None = field(
        default_factory=_from_env("allowed_hosts", None, _names)
    )
    allowed_folders: tuple[str, ...] | None = field(
        default_factory=_from_env("allowed_folders", None, _folders)
    )

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            self._require(name, getattr(self, name) in choices, f"one of {choices}")
        for name in ("isolate", "kernels"):
            self._require(name, isinstance(getattr(self, name), bool), "True or False")
        is_flag = isinstance(self.exif_orientation, bool | None)
        self._require("exif_orientation", is_flag, "True, False or None")
        for name in _LIMITS:
            self._require(name, _number(getattr(self, name)) >= 1, "a number, at least 1")
        self._require("reuse_bytes", _number(self.reuse_bytes) >= 0, "a number, at least 0")
        self._require("max_damage", 0 <= _number(self.max_damage) <= 1, "a number from 0 to 1")
        self._require("timeout_s", _number(self.timeout_s) > 0, "a number above 0")
        self._require(
            "frame_tolerance_s", _number(self.frame_tolerance_s) >= 0, "a number, at least 0"
        )
        self._require(
            "threads",
            self.threads is None or isinstance(self.threads, Integral),
            "a whole number or None",
        )
        if self.cache_dir is not None:
            is_path = isinstance(self.cache_dir, (str, os.PathLike)) and self.cache_dir != ""
            self._require("cache_dir", is_path, "a folder's path or None")
            object.__setattr__(self, "cache_dir", os.fspath(self.cache_dir))
        for name in ("backends", "allowed_hosts", "allowed_folders"):
            self._freeze(name)
        if self.backends is not None:
            are_known = bool(self.backends) and set(self.backends) <= set(BACKEND_NAMES)
            self._require("backends", are_known, f"one or more of {BACKEND_NAMES}")

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_version": _PICKLE_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A field that is newer than the pickle counts as left unset."""
        if "_version" not in state:
            state = state | dict.fromkeys(_left_unset_in_version_1(state))
        for each in fields(self):
            if each.name in state:
                vars(self)[each.name] = state[each.name]
            elif callable(each.default_factory):
                vars(self)[each.name] = each.default_factory()

    def _require(self, name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise RequestError(
                f"option {name} (QWEN_VL_SAFE_{name.upper()}) must be {expected}, "
                f"not {getattr(self, name)!r}"
            )

    def _freeze(self, name: str) -> None:
        """Store one name, or any collection of them, as a tuple of strings."""
        value = getattr(self, name)
        if value is None:
            return
        one_name = isinstance(value, (str, os.PathLike)) or not isinstance(value, Iterable)
        items = [value] if one_name else list(value)
        self._require(name, all(isinstance(i, (str, os.PathLike)) for i in items), "strings")
        object.__setattr__(self, name, tuple(dict.fromkeys(map(os.fspath, items))))


_last_default: tuple[dict[Any, Any], Options] | None = None  # after the environment that gave it


def default_options() -> Options:
    """What ``Options()`` gives. It is made again only when the environment has changed."""
    global _last_default
    # The dict behind ``os.environ`` is compared in the time that it takes to look up one variable.
    environment = getattr(os.environ, "_data", os.environ)
    last = _last_default
    if last is None or last[0] != environment:
        last = _last_default = (dict(environment), Options())
    return last[1]


def _left_unset_in_version_1(state: dict[str, Any]) -> list[str]:
    """The fields of an older pickle that hold their default of the time.

    Nothing there tells a chosen "index" or "stored" from the default, which is far likelier.
    """
    was_default = {
        "backends": isinstance(state["backends"], DefaultBackends),
        "exif_orientation": state.get("_exif_by_default", state["exif_orientation"]),
    }
    if "_unset" in state:
        was_default = dict.fromkeys(state["_unset"], True)
    was_default["appearance"] = state.get("appearance") == "stored"
    was_default["sample_by"] = state.get("sample_by") == "index"
    return [name for name in was_default if was_default[name]]


def _number(value: object) -> float:
    """NaN, which fails every comparison, for anything that is not a number."""
    return float(value) if isinstance(value, Real) and not isinstance(value, bool) else math.nan
