"""Applies hooks inside a test, and holds a framework's loader to the allow-lists."""

import importlib
import os
import shutil
from contextlib import contextmanager
from unittest import mock

import pytest

from qwen_vl_safe import DecodeError, LimitError
from qwen_vl_safe._frameworks import hooks
from tests.support.server import Server, reply


@contextmanager
def applied(table):
    originals = []
    # After a misfit the framework's own code runs, and would pass any comparison with itself.
    with mock.patch.object(hooks, "warn_once", lambda message, **_: pytest.fail(message)):
        for hook in table:
            if hooks.locate(hook.module):
                module = importlib.import_module(hook.module)
                class_name, _, name = hook.function.rpartition(".")
                owner = getattr(module, class_name) if class_name else module
                originals.append((owner, name, getattr(owner, name, None)))
                hook._apply(module)
        try:
            yield
        finally:
            for owner, name, original in reversed(originals):
                if original is not None:
                    hooks._rebind_everywhere(name, getattr(owner, name), original)
                    setattr(owner, name, original)


def assert_held_to_the_lists(load, file, folder):
    """``load`` gives an array or tensor. Both servers are ours, and only one is on the list."""
    (inside := folder / "inside").mkdir()
    shutil.copy(file, kept := inside / file.name)
    (link := inside / f"link{file.suffix}").symlink_to(file)
    expected, body = load(str(kept)), file.read_bytes()
    with Server() as listed, Server() as other:
        forbidden = other.url(f"/{file.name}", reply(body=body))
        allowed = listed.url(f"/{file.name}", reply(body=body))
        moved_within = listed.url(f"/within/{file.name}", reply(302, Location=allowed))
        moved_away = listed.url(f"/away/{file.name}", reply(302, Location=forbidden))
        playlist = inside / "list.m3u8"
        playlist.write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{forbidden}\n")
        lists = {
            "QWEN_VL_SAFE_ALLOWED_HOSTS": f"127.0.0.1:{listed.server_port}",
            "QWEN_VL_SAFE_ALLOWED_FOLDERS": str(inside),
            "no_proxy": "*",
        }
        with mock.patch.dict(os.environ, lists):
            for source in (forbidden, moved_away, file, link):
                with pytest.raises(LimitError, match="allowed_"):
                    load(str(source))
            with pytest.raises(DecodeError, match="playlist"):
                load(str(playlist))
            for source in (kept, allowed, moved_within):
                assert (load(str(source)) == expected).all(), source
        assert not other.requests
