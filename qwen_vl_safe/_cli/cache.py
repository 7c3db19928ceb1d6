"""Show the clip cache's size and hit rate, or clear it."""

from __future__ import annotations

import argparse

from qwen_vl_safe._cli.terminal import counted
from qwen_vl_safe.errors import RequestError, safe_line
from qwen_vl_safe.options import Options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        nargs="?",
        metavar="DIR",
        help="the cache's folder (default: $QWEN_VL_SAFE_CACHE_DIR)",
    )
    add("--clear", action="store_true", help="empty the cache; other files in the folder stay")


def execute(arguments: argparse.Namespace) -> int:
    from qwen_vl_safe._loader.cache.folder import Folder

    options = Options()
    if (cache_dir := arguments.folder or options.cache_dir) is None:
        raise RequestError("name the cache's folder, or set QWEN_VL_SAFE_CACHE_DIR")
    folder = Folder(cache_dir)
    try:
        if arguments.clear:
            folder.clear()
        contents, usage = folder.contents(), folder.usage()
    except OSError as error:
        raise RequestError(f"cannot use {folder.path}: {error.strerror or error}") from error
    clips = sum(entry.name.endswith(".clip") for entry in contents)
    megabytes, loads = sum(entry.size for entry in contents) / 1e6, usage.hits + usage.misses
    print(safe_line(str(folder.path)))
    limit = options.cache_max_bytes / 1e6
    print(f"Size: {megabytes:,.1f} MB of {limit:,.0f} MB, in {counted(clips, 'clip')}")
    rate = f"{usage.hits / loads:.0%}" if loads else "none yet"
    hits, misses = counted(usage.hits, "hit"), counted(usage.misses, "miss", "misses")
    print(f"Hit rate: {rate} ({hits}, {misses})")
    return 0
