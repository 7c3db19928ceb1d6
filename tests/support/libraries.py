"""Which optional libraries really work here."""

import functools
import importlib.util


@functools.cache
def torchcodec_works():
    try:
        from torchcodec import _core

        _core.get_ffmpeg_library_versions()
    except (ImportError, RuntimeError, OSError, AttributeError):
        return False
    return True


def backend_works(name):
    if name == "torchcodec":
        return torchcodec_works()
    if name == "torchvision" and importlib.util.find_spec(name):
        return hasattr(importlib.import_module("torchvision.io"), "read_video")
    return importlib.util.find_spec({"pyav": "av"}.get(name, name)) is not None
