"""Gets the demuxer to a given packet. Seeks often land late, so each is checked.

    keyframes   K0 . . . K1 . . . K2 . . . K3 . . .      wanted: K2
    seek to K2                             ^ landed here, past it
    seek to K1           ^ then read on until the packet with K2's pts and size comes

The last resort is to reopen the file and count packets from its start.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, groupby, islice
from typing import Any

import av

from qwen_vl_safe._video.backends.pyav.layout import Layout
from qwen_vl_safe._video.backends.pyav.stream import OpenStream
from qwen_vl_safe._video.backends.pyav.table import MAX_REORDER, UNKNOWN, PacketTable

Packets = Iterator["av.Packet[Any]"]

_KEYFRAMES_BACK = (0, 1, 4)
_SEEKS_BY_DTS = ("mpegts", "mpeg")


def packets_from(stream: OpenStream, layout: Layout, start: int) -> Packets:
    if layout.table.parameters_change:
        stream.rewind()
    else:  # nothing asks a packet whether it is a keyframe
        stream.stop_parsing()
    if not (start == 0 and stream.at_start):
        gop = int(layout.keyframes.searchsorted(start))
        targets = (int(layout.keyframes[max(0, gop - back)]) for back in _KEYFRAMES_BACK)
        for keyframe, _ in groupby(targets):
            if (found := _seek(stream, layout.table, keyframe, start)) is not None:
                return found
    stream.rewind()
    packets = _until_error(stream.packets())
    for packet in islice(packets, start):
        _pass_over(stream, layout.table, packet)
    return packets


def _seek(stream: OpenStream, table: PacketTable, keyframe: int, start: int) -> Packets | None:
    by_dts = stream.format in _SEEKS_BY_DTS and table.dts[keyframe] != UNKNOWN
    try:
        stream.seek(int(table.dts[keyframe] if by_dts else table.pts[keyframe]))
    except av.FFmpegError:
        return None
    packets = _until_error(stream.packets())
    too_late = max(table.pts[start : start + MAX_REORDER].tolist())
    for packet in packets:
        if packet.pts == table.pts[start] and packet.size == table.size[start]:
            return chain([packet], packets)
        _pass_over(stream, table, packet)
        if packet.pts is not None and packet.pts >= too_late:
            break
    return None


def _pass_over(stream: OpenStream, table: PacketTable, packet: av.Packet[Any]) -> None:
    """The demuxer hands new codec parameters over once, with the first packet read that needs them.

        sample entry   A A A A B B B B B B B B
        keyframes      K . . . K . . . K . . .
                               ^ landed ^ wanted      B's parameters come with the one passed over

    So the decoder must see that packet, and a demuxer that has read without it starts afresh.
    """
    if table.parameters_change and packet.is_keyframe:
        with suppress(av.FFmpegError):  # if this packet is damaged, no wanted frame depends on it
            stream.decoder.decode(packet)
        stream.decoder.flush_buffers()


def _until_error(packets: Packets) -> Packets:
    """The caller sees the packets run out early, and treats that as trouble."""
    try:
        yield from packets
    except av.FFmpegError:
        return
