"""One recording, opened in FFmpeg: its frames, what is lost between them, and at its end."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from itertools import chain
from typing import cast

import av
import av.stream

from qwen_vl_safe._audio import amr
from qwen_vl_safe._audio.losses import Decoded, DecodedPacket, around_holes, timed_by_pages
from qwen_vl_safe._audio.skimming import Packet, Skimmer, is_speech_coded
from qwen_vl_safe._formats import Readable, sniffing
from qwen_vl_safe._formats.sound import Cut, Recording, ogg
from qwen_vl_safe._formats.sound.recordings import starts_with_damage
from qwen_vl_safe._runtime.deadline import Deadline
from qwen_vl_safe._sources.blob import Blob, DeferringCursor
from qwen_vl_safe._video.pyav.versions import open_container
from qwen_vl_safe.errors import DecodeError, EmptyVideoError

_READ_BYTES = 1 << 16
# FFmpeg would search a WAV's samples for a hidden codec, for as long as 30 s of them take to load.
_PLAIN_WAV = {"max_probe_packets": "1"}
# Speech comes in packets of 2 kB, whose handling costs more than their samples. Larger ones take
# longer to search, so a short file keeps those.
_MONO_PCM = re.compile(rb"RIFF.{4}WAVEfmt .{4}\x01\0\x01\0", re.DOTALL)
_LONG_MONO_WAV, _LONG_WAV_BYTES = {**_PLAIN_WAV, "max_size": str(1 << 14)}, 1 << 17
_ROUNDED_DURATION_S = 0.15  # a header may count the encoder's padding
_ZERO_TAIL_BYTES, _INDEX_BYTES = 512, 4096
_TRIES_AT_ONE_BYTE = 3
_PACKETS_A_CHECK = 16  # of the deadline
_TS_PACKET_SIZES = (188, 192, 204)

# By FFmpeg's first name for each format:
# Only the decoder can tell that these end in mid-frame.
_RAW = ("mp3", "aac", "ac3", "eac3", "loas", "dts", "amr")
# These mostly hold one stretch of plain samples.
_OF_SAMPLES = ("wav", "w64", "aiff", "au", "caf")
# These store no timestamps. FFmpeg makes some up, which go astray if the frames change.
_UNTIMED = (*_RAW, *_OF_SAMPLES)
# These state no length. FFmpeg guesses one from the bytes that are there.
_LENGTH_GUESSED = (*_RAW, "mpegts", "mpeg")
# These state their length to the sample.
_LENGTH_EXACT = ("flac", "wv", "tta", "ape", "tak")
# The frames of these codecs have checksums. Unasked, FFmpeg decodes a damaged one to noise.
_WITH_CHECKSUMS = ("flac", "tta", "wavpack", "ac3", "eac3")

_Decode = Callable[[Packet], list[av.AudioFrame]]


class Decoder:
    """The track that FFmpeg's command would take. Use it inside ``translating``."""

    def __init__(self, recording: Recording, has_picture: bool, deadline: Deadline) -> None:
        self.recording, self._deadline = recording, deadline
        file = recording.file
        # A cursor only reads, and asks for the size.
        self._input = DeferringCursor(cast(Blob, file), deadline, "reading the audio")
        demuxing = _demuxing_for(file)
        try:
            self._container = open_container(
                self._input, demuxing, buffer_size=_READ_BYTES, format=recording.raw_format
            )
        except av.FFmpegError as error:
            self._input.raise_failure()
            sniffing.refuse_unindexed_mp4(file)
            raise DecodeError(f"the file is neither audio nor video ({error.strerror})") from error
        try:
            self._input.raise_failure()
            self._stream = self._choose_stream()
            self.format: str = self._container.format.name.partition(",")[0]
            self.codec: str = self._stream.codec_context.codec.canonical_name
            self._context = self._open_codec(has_picture)
        except BaseException:
            self.close()
            raise
        self._unit_s = float(self._stream.time_base or 0)
        self.is_timed = self.format not in _UNTIMED
        self.has_plain_samples = self.format in _OF_SAMPLES and self.codec.startswith("pcm_")
        self.is_unframed = self.format in _RAW and recording.raw_format is None
        self.bad_packets = 0
        self.has_met_speech_coding = False  # in Opus, which then depends on all that came before
        self._has_left_delay = False
        self._sample_bytes = 0  # of plain samples, in all channels; the first packet shows it
        self._breaks_off = False
        self._first_packet: tuple[int, float | None] | None = None  # its position and time
        self._decoded_end = 0  # the byte after the last packet that could be decoded
        self._latest: tuple[Packet, list[Decoded]] | None = None  # that packet, and its frames

    def _choose_stream(self) -> av.AudioStream:
        streams = [each for each in self._container.streams.audio if each.codec_context]
        if streams:
            return max(streams, key=_preference)
        if self._container.streams.audio:
            raise DecodeError("PyAV has no decoder for the codec of its sound")
        if sniffing.is_video_container(self.recording.file.read(0, 512)):
            raise EmptyVideoError("the video has no sound track")
        raise DecodeError("the file is neither audio nor video")

    def _open_codec(self, has_picture: bool) -> av.AudioCodecContext:
        context = stored = self._stream.codec_context
        if (name := self._better_decoder(has_picture)) is not None:
            context = cast("av.AudioCodecContext", av.CodecContext.create(name, "r"))
            context.sample_rate, context.layout = stored.sample_rate, stored.layout
            context.extradata = stored.extradata
            context.options = {"request_sample_fmt": "flt"}
        context.thread_count = 1  # a traceback would keep threads alive
        if self.codec in _WITH_CHECKSUMS:
            context.options = {"err_detect": "crccheck+explode"}
        return context

    def _better_decoder(self, has_picture: bool) -> str | None:
        if self.recording.is_big_endian and self.codec.endswith("le"):
            return self.codec.removesuffix("le") + "be"
        # Upstream reads these with libopus, whose speech differs from FFmpeg's own.
        is_opus_file = (self.format, self.codec) == ("ogg", "opus") and not has_picture
        return "libopus" if is_opus_file and "libopus" in av.codecs_available else None

    @property
    def stated_end_s(self) -> float:
        """Where the header says that the sound ends, on the container's clock; 0 if unknown."""
        stream, container = self._stream, self._container
        if self.format in _LENGTH_GUESSED:
            return 0.0
        if self.format == "ogg":  # FFmpeg miscounts if the first pages are lost
            page = self.recording.last_page
            if page is None or not self._is_alone:
                return 0.0
            return ogg.granule_at(self.recording.file, page) * self._unit_s - self._delay_s
        if stream.duration and stream.time_base:
            start = 0 if self.format in _LENGTH_EXACT else stream.start_time or 0
            return float((start + stream.duration) * stream.time_base)
        if self.format == "matroska":  # it states where it ends, whenever it starts
            return (container.duration or 0) / av.time_base
        return ((container.start_time or 0) + (container.duration or 0)) / av.time_base

    @property
    def _delay_s(self) -> float:
        """The samples at its start that an Ogg page counts, and that are not played."""
        if (self.format, self.codec) != ("ogg", "opus"):
            return 0.0
        return int.from_bytes((self._context.extradata or b"")[10:12], "little") * self._unit_s

    @property
    def states_exact_length(self) -> bool:
        return self.format in _LENGTH_EXACT and self.stated_end_s > 0

    @property
    def is_plain_aac(self) -> bool:
        """The other profiles predict from the past, or count their noise from the start."""
        return self._context.profile == "LC"

    def time_of_picture(self) -> float:
        """The time of the first frame, going by the header."""
        video = self._container.streams.best("video")
        return float((video.start_time or 0) * (video.time_base or 0)) if video else 0.0

    def time_of_start(self, frame_s: float | None) -> float:
        """When the sound starts. That is before its first frame, if earlier ones are lost."""
        first_s = frame_s or 0.0
        if self._first_packet is None or not self.is_timed or first_s <= 0:
            return first_s
        position, packet_s = self._first_packet
        if starts_with_damage(self.recording.file, position, self._deadline):
            return 0.0
        if self.bad_packets and packet_s is not None:
            return max(0.0, packet_s)
        return first_s

    def seek(self, time_s: float) -> None:
        try:
            self._container.seek(int(time_s / (self._stream.time_base or 1)), stream=self._stream)
        finally:
            self._input.raise_failure()
        self._context.flush_buffers()

    def seconds_of_packets(self) -> float:
        """How long the packets say that they last. Nothing is decoded."""
        units = sum(packet.duration or 0 for packet in self._packets())
        return units * self._unit_s

    def frames(self) -> Iterator[Decoded]:
        """The frames from the current position on."""
        recording = self.recording
        packets = self._decoded_packets(self._packets(), self._decoding())
        if self.format == "ogg":
            sought = self._first_packet is not None
            return timed_by_pages(packets, recording.file, self._unit_s, self._delay_s, sought)
        if recording.holes:
            return around_holes(packets, recording.holes, self.codec == "mp3")
        return (each for _, _, frames in packets for each in frames)

    def skimmed_frames(self, until_s: float) -> Iterator[Decoded]:
        """The frames after the first, of which silence may stand for any before that time."""
        assert self._latest is not None
        first_packet, (_, *rest_of_packet) = self._latest
        skimmer = Skimmer(self._context, self._unit_s, until_s / self._unit_s)
        chosen = skimmer.chosen(first_packet, self._packets())
        packets = self._decoded_packets(chosen, skimmer.decode)
        later = (each for _, _, frames in packets for each in frames)
        return chain(rest_of_packet, later)

    def _decoding(self) -> _Decode:
        if self.codec in amr.CODECS:
            return partial(amr.decode, self._context)
        if self._context.name == "libopus":
            return self._decode_opus
        if self.has_plain_samples:
            return self._decode_whole_samples
        return self._context.decode

    def _decoded_packets(
        self, packets: Iterator[Packet], decode: _Decode
    ) -> Iterator[DecodedPacket]:
        holes = {hole.at for hole in self.recording.holes}
        failures, lost_s, usual_bytes = 0, 0.0, 0
        for packet in packets:
            size, position = packet.size, packet.pos
            if self._first_packet is None:
                self._first_packet = position or 0, packet.pts and packet.pts * self._unit_s
            if position in holes and self._context.is_open:
                self._context.flush_buffers()  # or MP3 would borrow bits from before the hole
            try:
                frames = decode(packet)
            except av.FFmpegError:
                failures += 1
                if not self.is_timed:
                    lost_s += self._seconds_in(packet, usual_bytes)
                continue
            if size:
                self.bad_packets += failures
                failures, usual_bytes = 0, size
                if position is not None:
                    self._decoded_end = position + size
            if self.has_plain_samples and frames and position is not None:
                self._time_by_bytes(frames[0], position, size)
            timed: list[Decoded] = []
            self._latest = packet, timed
            for frame in frames:
                pts = frame.pts
                timed.append((frame, pts and pts * self._unit_s, lost_s))
                lost_s = 0.0
            yield position, size, timed
        # One failure at the very end is often only a tag.
        self._breaks_off |= failures > (self.format not in _RAW)

    def _time_by_bytes(self, frame: av.AudioFrame, position: int, size: int) -> None:
        """After a seek, FFmpeg goes by the header's byte rate, which may be wrong."""
        assert self._first_packet is not None
        self._sample_bytes = self._sample_bytes or size // frame.samples
        frame.pts = (position - self._first_packet[0]) // self._sample_bytes

    def _decode_whole_samples(self, packet: Packet) -> list[av.AudioFrame]:
        """FFmpeg would refuse all of a packet that is cut within a sample."""
        surplus = packet.size % (self._sample_bytes or 1)
        if 0 < surplus < packet.size:
            return self._context.decode(av.Packet(bytes(packet)[:-surplus]))
        return self._context.decode(packet)

    def _decode_opus(self, packet: Packet) -> list[av.AudioFrame]:
        frames = self._context.decode(packet)
        self.has_met_speech_coding |= is_speech_coded(packet)
        if frames and not self._has_left_delay and packet.pts is not None and packet.duration:
            # A decoder apart from the stream leaves out the delay, but cannot mend the timestamp.
            frames[0].pts = packet.pts + packet.duration - frames[0].samples
            self._has_left_delay = True
        return frames

    def _seconds_in(self, packet: Packet, usual_bytes: int) -> float:
        """A parser glues damaged bytes to a packet, and gives it the time of one frame."""
        seconds = (packet.duration or 0) * self._unit_s
        if self.recording.raw_format is None and 0 < 2 * usual_bytes < packet.size:
            return seconds * round(packet.size / usual_bytes)
        return seconds

    def _packets(self) -> Iterator[Packet]:
        """A demuxer gives up after 64 kB of damage, but goes on if it is asked again."""
        tries, failed_at = 0, -1
        while tries < _TRIES_AT_ONE_BYTE:
            try:
                with closing(self._container.demux(self._stream)) as packets:  # type: ignore[type-var]
                    for count, packet in enumerate(packets):
                        if count % _PACKETS_A_CHECK == 0:
                            self._deadline.check("decoding the audio")
                        if self._breaks_off and packet.size:
                            self._breaks_off = False
                        yield packet
                break
            except IndexError:  # PyAV's closing step, if a stream appeared in mid-file
                break
            except av.FFmpegError:
                self._input.raise_failure()
                self._deadline.check("decoding the audio")
                self._breaks_off = True
                tries = tries + 1 if self._input.tell() <= failed_at else 0
                failed_at = max(failed_at, self._input.tell())
        self._input.raise_failure()

    def seconds_cut_off(self, start_s: float, length_s: float, is_cut: bool) -> float | None:
        """How much should follow the sound that was decoded; None if it is whole.

        Call it after the last frame. ``is_cut`` says that the picture shows a cut.
        """
        stated_s = self.stated_end_s
        short_s = max(0.0, stated_s - start_s - length_s) if stated_s else 0.0
        is_short = short_s > _ROUNDED_DURATION_S
        if self.states_exact_length:
            return short_s if is_short or (self._breaks_off and short_s > 1e-3) else None
        cut = self._cut(is_short)
        if cut is None:
            return short_s if is_cut or self._breaks_off else None
        held_bytes = cut.at - (self._first_packet or (0,))[0]
        return max(short_s, length_s * cut.missing_bytes / max(1, held_bytes))

    def _cut(self, is_short: bool) -> Cut | None:
        file, cut = self.recording.file, self.recording.cut
        if cut is not None or self.recording.raw_format:
            return cut
        if self.format == "ogg":  # its last page is intact
            return Cut(file.size) if is_short else None
        unread = file.size - self._decoded_end
        ends_in_zeros = not any(file.read(file.size - _ZERO_TAIL_BYTES, _ZERO_TAIL_BYTES))
        is_unwritten = ends_in_zeros and unread >= _ZERO_TAIL_BYTES
        if is_unwritten and not self.stated_end_s:
            return Cut(self._decoded_end, unread)
        # A header that overstates the length is common, so the bytes must show the loss too.
        if is_short and (is_unwritten or (self._is_alone and unread > _INDEX_BYTES)):
            return Cut(self._decoded_end)
        if self.format == "mpegts" and all(file.size % size for size in _TS_PACKET_SIZES):
            return Cut(file.size)
        if self.format == "voc" and any(file.read(file.size - 1)):  # a zero marks its end
            return Cut(file.size)
        return None

    @property
    def _is_alone(self) -> bool:
        art = av.stream.Disposition.attached_pic
        return sum(not stream.disposition & art for stream in self._container.streams) == 1

    def close(self) -> None:
        self._container.close()


def _demuxing_for(file: Readable) -> dict[str, str] | None:
    head = file.read(0, 24)
    if file.size > _LONG_WAV_BYTES and _MONO_PCM.match(head):
        return _LONG_MONO_WAV
    return _PLAIN_WAV if head[8:12] == b"WAVE" else None


def _preference(stream: av.AudioStream) -> tuple[bool, int]:
    is_default = bool(stream.disposition & av.stream.Disposition.default)
    return is_default, stream.codec_context.layout.nb_channels
