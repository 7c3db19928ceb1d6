"""What a file really is, judged by its bytes and never by its name."""

from __future__ import annotations

import re

from qwen_vl_safe._formats import Readable
from qwen_vl_safe._formats.mp4 import mp4_boxes
from qwen_vl_safe.errors import DecodeError

_HEAD_BYTES = 2048
_IMAGE = re.compile(
    rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM.{4}\0\0\0\0|II\*\0|MM\0\*"
    rb"|....ftyp(avi[fs]|hei[cxms]|mif1)",
    re.DOTALL,
)
_HEIF = re.compile(rb"....ftyp(hei[cxms]|hev[cx]|mif1|msf1)", re.DOTALL)
_MP4 = re.compile(rb"....(ftyp|moov|mdat|wide|free|skip|styp|moof)", re.DOTALL)
_OTHER_INDEXED = re.compile(rb"\x1a\x45\xdf\xa3|RIFF....AVI ", re.DOTALL)
_OTHER_VIDEO = re.compile(
    rb"FLV\x01|OggS|GIF8[79]a|DKIF|YUV4MPEG2|\x30\x26\xb2\x75"
    rb"|\x06\x0e\x2b\x34|\0\0\0?\x01|(....)?G.{187}(....)?G",
    re.DOTALL,
)
_PLAYLIST = re.compile(
    rb"#EXTM3U|ffconcat|<MPD|<CompositionPlaylist|^v=0\s|# VobSub", re.IGNORECASE
)
_HTML = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)", re.IGNORECASE)
_SVG = re.compile(
    rb"(\xef\xbb\xbf)?\s*(<\?xml[^>]*>\s*)?(<!--[^>]*>\s*)*<(!doctype\s+)?svg", re.IGNORECASE
)
_ANIMATED_WEBP = re.compile(rb"RIFF....WEBPVP8X....(.)", re.DOTALL)
_WEBP_ANIMATION_FLAG = 0x02


def is_image(head: bytes) -> bool:
    return bool(_IMAGE.match(head))


def is_heif(head: bytes) -> bool:
    return bool(_HEIF.match(head)) and b"avif" not in head[:64]


def is_jpeg_xl(head: bytes) -> bool:
    return head.startswith((b"\xff\x0a", b"\0\0\0\x0cJXL "))


def is_animated_webp(head: bytes) -> bool:
    found = _ANIMATED_WEBP.match(head)
    return found is not None and bool(found[1][0] & _WEBP_ANIMATION_FLAG)


def is_indexed_container(head: bytes) -> bool:
    return bool(_MP4.match(head) or _OTHER_INDEXED.match(head))


def is_mp4(head: bytes) -> bool:
    return bool(_MP4.match(head))


def is_plain_mp4(head: bytes) -> bool:
    """Whether it is an MP4 that is not fragmented. A fragmented one says so at its start."""
    return bool(_MP4.match(head)) and b"mvex" not in head


def is_video_container(head: bytes) -> bool:
    return is_indexed_container(head) or bool(_OTHER_VIDEO.match(head))


def refuse_non_media(blob: Readable) -> None:
    if (reason := why_not_media(blob)) is not None:
        raise DecodeError(reason)


def why_not_media(blob: Readable) -> str | None:
    """Name the things that are often found where an image or video should be."""
    head = blob.read(0, _HEAD_BYTES)
    text = head.partition(b"\0")[0]
    if not head:
        return "the file is empty (0 bytes)"
    if is_image(head):
        return None
    if head.startswith(b"version https://git-lfs"):
        return "the file is a Git LFS pointer, not the media; run `git lfs pull`"
    if _PLAYLIST.search(text):
        return "the file is a playlist, and other files that it names are not opened"
    if head.startswith(b"%PDF"):
        return "the file is a PDF; render its pages to images first"
    if _SVG.match(text):
        return "the file is an SVG drawing; render it to an image first"
    if _HTML.match(text):
        return "the file is an HTML or XML page, probably a server's error message"
    if not head.strip(b"\0") and not blob.read(max(0, blob.size - _HEAD_BYTES)).strip(b"\0"):
        return "the file starts and ends with zeros, as an unstarted download does"
    return None


def refuse_unindexed_mp4(blob: Readable) -> None:
    """Explains why an MP4 did not open, if it has no index. No decoder can read such a file."""
    if _MP4.match(blob.read(0, 8)) and not any(
        box.kind == b"moov" and box.end <= blob.size for box in mp4_boxes(blob, 0, blob.size)
    ):
        raise DecodeError(
            "the file is an MP4 without its index (moov box): its recording or copy was cut short"
        )
