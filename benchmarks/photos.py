"""Picks real pictures from the folders that ``--photos`` and ``--pngs`` name."""

from __future__ import annotations

import sys
from collections.abc import Collection
from functools import cache
from pathlib import Path

from PIL import ExifTags, Image

from qwen_vl_safe._request.geometry import Size

FURTHEST_AREA = 2  # a photo may be this many times larger or smaller than the one asked for


@cache
def _upright_jpegs(folder: Path) -> dict[str, tuple[int, str, bool]]:
    """Each file's area, its mode, and whether it is progressive."""
    found = {}
    for path in folder.rglob("*"):
        if path.suffix.lower() in (".jpg", ".jpeg"):
            try:
                photo = Image.open(path)
            except OSError as error:
                print(f"Passing over {path}: {error}", file=sys.stderr)
                continue
            with photo:
                # Upstream does not turn a photo, so the two outputs could not be compared.
                is_upright = photo.getexif().get(ExifTags.Base.Orientation, 1) == 1
                if photo.format == "JPEG" and is_upright:
                    facts = photo.width * photo.height, photo.mode, "progressive" in photo.info
                    found[str(path.absolute())] = facts
    return found


def nearest_photo(
    folder: Path, size: Size, mode: str, is_progressive: bool, taken: Collection[str] = ()
) -> str:
    """The folder's JPEG of that kind whose area is nearest, as it is."""
    wanted = size.width * size.height
    found = [
        (max(area / wanted, wanted / area), path)
        for path, (area, *kind) in _upright_jpegs(folder).items()
        if kind == [mode, is_progressive] and path not in taken
    ]
    if not found or min(found)[0] > FURTHEST_AREA:
        kind = f"{'progressive' if is_progressive else 'baseline'} {mode}"
        sys.exit(f"{folder} needs one more upright {kind} JPEG of about {size.width}x{size.height}")
    return min(found)[1]


def pngs_in(folder: Path) -> list[str]:
    """Every PNG in the folder that upstream reads rightly. Some files by that name are JPEGs."""
    found = []
    for path in sorted(folder.rglob("*.png")):
        with Image.open(path) as image:
            if image.mode != "RGBA" and (image.has_transparency_data or image.mode.startswith("I")):
                print(f"Passing over {path}: upstream gives other pixels", file=sys.stderr)
            elif image.format == "PNG":
                found.append(str(path.absolute()))
    if not found:
        sys.exit(f"{folder} holds no PNG")
    return found
