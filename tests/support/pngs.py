"""PNG files of every kind, written chunk by chunk, and ways to damage them."""

import struct
import zlib

from PIL import ExifTags, Image

from qwen_vl_safe._image.png import SIGNATURE

_DEPTHS = {0: (1, 2, 4, 8, 16), 2: (8, 16), 3: (1, 2, 4, 8), 4: (8, 16), 6: (8, 16)}
KINDS = [(colour, depth) for colour, depths in _DEPTHS.items() for depth in depths]
_USUAL_KINDS = [(0, 8), (2, 8), (6, 8)]
_CHANNELS = {0: 1, 2: 3, 3: 1, 4: 2, 6: 4}
_ADAM7 = list(
    zip(
        (0, 4, 0, 2, 0, 1, 0),
        (0, 0, 4, 0, 2, 0, 1),
        (8, 8, 4, 4, 2, 2, 1),
        (8, 8, 8, 4, 4, 2, 2),
        strict=True,
    )
)


def assemble(chunks):
    return SIGNATURE + b"".join(
        struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))
        for kind, body in chunks
    )


def exif_block(orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    return exif.tobytes().removeprefix(b"Exif\0\0")


def random_chunks(
    chance, colour=None, depth=None, width=None, height=None, interlaced=None, extras=True
):
    """A sound file, as pairs of a kind and a body. What is not given is left to ``chance``."""
    if colour is None:
        colour, depth = chance.choice(KINDS + 5 * _USUAL_KINDS)
    width, height = (
        side or chance.choice([28, 56, chance.randint(1, 90)]) for side in (width, height)
    )
    if interlaced is None:
        interlaced = chance.random() < 0.1
    rows = _filtered_rows(chance, depth * _CHANNELS[colour], width, height, interlaced)
    stream, step = zlib.compress(rows, chance.randint(0, 9)), chance.choice([50, 8192, 1 << 30])
    pixels = [(b"IDAT", stream[start : start + step]) for start in range(0, len(stream), step)]
    early = [(b"IHDR", struct.pack(">IIBB2xB", width, height, depth, colour, interlaced))]
    late = []
    if colour == 3:
        early.append((b"PLTE", chance.randbytes(3 << depth)))
    if extras:
        if colour in (0, 2, 3) and chance.random() < 0.2:
            early.append((b"tRNS", chance.randbytes(2) if colour == 3 else bytes(2 + 2 * colour)))
        if chance.random() < 0.1:
            pixels.insert(chance.randint(0, len(pixels)), (b"IDAT", b""))
        for chunk in _metadata(chance):
            if chance.random() < 0.15:
                chance.choice([early, early, late]).append(chunk)
    return [*early, *pixels, *late, (b"IEND", b"")]


def _filtered_rows(chance, bits, width, height, interlaced):
    """Any bytes will do after a filter's number. Without a filter, alpha is as it is written."""
    values, filters = chance.choice(
        [(range(256), range(5)), ([0, 0, 0, 1, 255], range(5)), ([0, 255, 255, 7], [0])]
    )
    is_opaque = bits == 32 and chance.random() < 0.3
    rows = bytearray()
    for x, y, across, down in _ADAM7 if interlaced else [(0, 0, 1, 1)]:
        count = (len(range(x, width, across)) * bits + 7) // 8
        for _ in range(y, height, down) if count else ():
            row = bytearray([chance.choice(filters), *chance.choices(values, k=count)])
            if is_opaque:
                row[0], row[4::4] = 0, b"\xff" * (count // 4)
            rows += row
    return bytes(rows)


def _metadata(chance):
    xmp = f'<x tiff:Orientation="{chance.randint(1, 8)}"/>'.encode()
    return [
        (b"eXIf", exif_block(chance.randint(1, 8))),
        (b"iTXt", b"XML:com.adobe.xmp\0\0\0\0\0" + xmp),
        (b"tEXt", b"Software\0a test"),
        (b"gAMA", struct.pack(">I", 100_000)),
        (b"prIv", b"anything"),
    ]


def damaged(chance, chunks):
    """Half are hurt on the disk. The others were written wrongly, and have right checksums."""
    if chance.random() < 0.5:
        return _hurt(chance, assemble(chunks), len(SIGNATURE))
    first = [kind for kind, _ in chunks].index(b"IDAT")
    stream = b"".join(body for kind, body in chunks if kind == b"IDAT")
    rows = zlib.decompress(stream)
    half = len(stream) // 2
    pixels = chance.choice(
        [
            [(b"IDAT", _hurt(chance, stream))],
            [(b"IDAT", stream[:-4])],
            [(b"IDAT", stream + b"more")],
            [(b"IDAT", zlib.compress(_hurt(chance, rows)))],
            [(b"IDAT", zlib.compress(b"\x05" + rows[1:]))],
            [(b"IDAT", zlib.compress(rows + rows))],
            [(b"IDAT", zlib.compress(rows[: len(rows) // 2]))],
            [(b"IDAT", stream[:half]), (b"tEXt", b"a\0b"), (b"IDAT", stream[half:])],
            [(b"IHDR", struct.pack(">IIBB3x", 3, 2, 8, 0)), (b"IDAT", stream)],
            [(b"IDAT", stream), (b"zTXt", b"a\0\0" + zlib.compress(bytes(2 << 20)))],
        ]
    )
    late = [chunk for chunk in chunks[first:] if chunk[0] != b"IDAT"]
    return assemble([*chunks[:first], *pixels, *late])


def _hurt(chance, data, least=0):
    at = chance.randrange(least, len(data))
    flipped = data[:at] + bytes([data[at] ^ 1 << chance.randrange(8)]) + data[at + 1 :]
    return chance.choice([flipped, flipped, data[:at], data[:at].ljust(len(data), b"\0")])
