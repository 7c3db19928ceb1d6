import dataclasses
import pickle

import pytest

import qwen_vl_safe as safe
from qwen_vl_safe._runtime import threads
from qwen_vl_safe.options import BACKEND_NAMES, default_options


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("max_damage", "0.1", 0.1),
        ("on_unreadable", "placeholder", "placeholder"),
        ("backends", "decord, pyav", ("decord", "pyav")),
        ("isolate", "TRUE", True),
        ("exif_orientation", "0", False),
        ("threads", "3", 3),
        ("max_download_bytes", "1e6", 1_000_000),
        ("allowed_folders", "/a:/b", ("/a", "/b")),
        ("allowed_hosts", "a.test,b.test:80", ("a.test", "b.test:80")),
    ],
)
def test_environment_fills_only_unset_fields(monkeypatch, name, text, value):
    default = getattr(safe.Options(), name)
    monkeypatch.setenv(f"QWEN_VL_SAFE_{name.upper()}", text)
    assert getattr(safe.Options(), name) == value
    assert getattr(safe.Options(**{name: default}), name) == default


@pytest.mark.parametrize(
    "wrong",
    [
        {"max_damage": 1.5}, {"max_damage": float("nan")}, {"resize": "quick"}, {"backends": ()},
        {"backends": ("vlc",)}, {"exif_orientation": 1}, {"timeout_s": 0}, {"threads": 1.5},
        {"isolate": "no"},
        {"frame_tolerance_s": -1}, {"max_list_frames": 0}, {"allowed_hosts": [1]},
    ],
)  # fmt: skip
def test_wrong_values_are_refused_by_name(wrong):
    with pytest.raises(safe.RequestError, match=next(iter(wrong))):
        safe.Options(**wrong)


def test_wrong_variable_is_named(monkeypatch):
    monkeypatch.setenv("QWEN_VL_SAFE_TIMEOUT_S", "soon")
    with pytest.raises(safe.RequestError, match="QWEN_VL_SAFE_TIMEOUT_S"):
        safe.Options()


def test_frozen_keyword_only_and_picklable():
    options = safe.Options(allowed_hosts=["a.test"])
    copy = pickle.loads(pickle.dumps(options))
    assert (
        copy == options
        and hash(copy) == hash(options)
        and type(copy.backends) is type(options.backends)
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        options.threads = 2
    with pytest.raises(TypeError):
        safe.Options(0.5)


@pytest.mark.parametrize(("ranks", "expected"), [("", 8), ("4", 3), ("64", 1), ("0", 8), ("x", 8)])
def test_automatic_threads_are_shared_among_ranks(monkeypatch, ranks, expected):
    monkeypatch.setattr(threads, "usable_cores", lambda: 12)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert threads.thread_budget(None) == expected


@pytest.mark.parametrize(("text", "cores"), [("250000 100000", 3), ("max 100000", None)])
def test_cgroup_quota(tmp_path, text, cores):
    (tmp_path / "cpu.max").write_text(text)
    assert threads._cgroup_quota(tmp_path) == cores


@pytest.mark.parametrize(
    "chosen",
    [
        {"backends": BACKEND_NAMES},
        {"exif_orientation": True},
        {"sample_by": "index"},
        {"appearance": "stored"},
    ],
)
def test_a_choice_is_kept_apart_from_the_default(chosen):
    default, options = safe.Options(), safe.Options(**chosen)
    assert getattr(default, *chosen) is None and options != default
    assert pickle.loads(pickle.dumps(options)) == options == dataclasses.replace(default, **chosen)
    assert eval(repr(options), {"Options": safe.Options}) == options


def test_a_call_without_options_follows_the_environment(monkeypatch, jpeg):
    cut = {"image": jpeg()[:-900]}
    safe.fetch_image(cut)
    monkeypatch.setenv("QWEN_VL_SAFE_MAX_DAMAGE", "0")
    with pytest.raises(safe.DecodeError):
        safe.fetch_image(cut)


@pytest.mark.parametrize("text", ["", " ", ","])
def test_an_empty_allow_list_variable_allows_nothing(monkeypatch, tmp_path, jpeg, text):
    (path := tmp_path / "a.jpg").write_bytes(jpeg())
    monkeypatch.setenv("QWEN_VL_SAFE_ALLOWED_FOLDERS", text)
    monkeypatch.setenv("QWEN_VL_SAFE_ALLOWED_HOSTS", text)
    assert safe.Options().allowed_hosts == ()
    with pytest.raises(safe.MediaError, match="allowed_folders"):
        safe.fetch_image({"image": path})


def test_the_default_options_are_kept_until_the_environment_changes(monkeypatch):
    first = default_options()
    assert first == safe.Options() and default_options() is first
    monkeypatch.setenv("QWEN_VL_SAFE_MAX_DAMAGE", "0.125")
    assert default_options().max_damage == 0.125
    monkeypatch.setenv("QWEN_VL_SAFE_MAX_DAMAGE", "much")
    for _ in range(2):
        with pytest.raises(safe.RequestError, match="QWEN_VL_SAFE_MAX_DAMAGE"):
            default_options()
    monkeypatch.delenv("QWEN_VL_SAFE_MAX_DAMAGE")
    assert default_options() == first
