"""Frames that show their own index, so that a test can tell which frame it got.

Four bands from the top: 10 bits, their complement, five colour patches, then a white
orientation mark on the left and moving texture on the right.
"""

import numpy as np

BITS = 10
PATCHES = np.array(
    [(200, 30, 30), (30, 200, 30), (30, 30, 200), (30, 30, 30), (225, 225, 225)], np.uint8
)
TEXTURE = (
    np.random.default_rng(0).integers(60, 196, (256, 256, 1), np.uint8).repeat(2, 0).repeat(2, 1)
)
ORIENTATIONS = {f"rot{90 * k}{'+flip' * f}": (k, f) for f in (0, 1) for k in range(4)}


def draw(index, w=160, h=120):
    a = np.zeros((h, w, 3), np.uint8)
    x, q = np.arange(w), h // 4
    bits = (index >> (x * BITS // w)) & 1
    a[:q] = (bits * 255)[:, None]
    a[q : 2 * q] = ((1 - bits) * 255)[:, None]
    a[2 * q : 3 * q] = PATCHES[x * len(PATCHES) // w]
    a[3 * q :, : w // 5] = 255
    o = index * 7 % 200
    a[3 * q :, 2 * w // 5 :] = TEXTURE[o : o + h - 3 * q, o : o + w - 2 * w // 5]
    return a


def _cell(a, band, i, n):
    h, w = a.shape[:2]
    rows = slice(int((band + 0.3) * h / 4), int((band + 0.7) * h / 4) + 1)
    return a[rows, int((i + 0.3) * w / n) : int((i + 0.7) * w / n) + 1].reshape(-1, 3).mean(0)


def read_code(frame):
    """HWC RGB -> (index, turn needed to stand it upright, worst patch error), or three Nones."""
    for name, (k, flip) in ORIENTATIONS.items():
        a = np.rot90(frame, k)
        a = a[:, ::-1] if flip else a
        if _cell(a, 3, 0, 5).min() < 180 or _cell(a, 3, 1, 5).max() > 75:
            continue
        d = [_cell(a, 0, i, BITS).mean() - _cell(a, 1, i, BITS).mean() for i in range(BITS)]
        if min(map(abs, d)) > 150:
            error = max(np.abs(_cell(a, 2, i, 5) - p).max() for i, p in enumerate(PATCHES))
            return sum(1 << i for i, v in enumerate(d) if v > 0), name, float(error)
    return None, None, None


def codes_of(video):
    """The index shown by each TCHW frame, which must be upright and in the right colours."""
    readings = [read_code(frame.permute(1, 2, 0).numpy()) for frame in video]
    assert all(turn == "rot0" and error < 14 for _, turn, error in readings), readings
    return [code for code, _, _ in readings]
