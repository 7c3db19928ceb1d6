"""A twin behaves as a copy that was made at once."""

import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageDraw

from qwen_vl_safe._image.twins import copy_of, original_of, twin_of


def loaded(kind, mode):
    noise = np.random.default_rng(0).integers(0, 256, (30, 40, 3), np.uint8)
    image = Image.fromarray(noise).convert(mode)
    if kind is not None:
        image.save(file := io.BytesIO(), kind, dpi=(72, 72))
        image = Image.open(file)
        image.load()
    return image


def facts(image):
    pixels = image.convert("RGBA").tobytes()
    return pixels, type(image), image.mode, image.size, image.format, image.info


def write_through_access(image):
    image.load()[3, 4] = image.getpixel((5, 5))


def saved(image):
    image.save(file := io.BytesIO(), "PNG")
    return Image.open(file)


USES = {
    "paste": lambda image: image.paste(0, (0, 0, 9, 9)),
    "draw": lambda image: ImageDraw.Draw(image).line((0, 0, 20, 20)),
    "access": write_through_access,
    "bytes": lambda image: image.frombytes(bytes(len(image.tobytes()))),
    "thumbnail": lambda image: image.thumbnail((8, 8)),
    "alpha": lambda image: image.putalpha(7),
    "info": lambda image: image.info.update(note="mine"),
    "array": lambda image: Image.fromarray(np.asarray(image)),
    "pickle": lambda image: pickle.loads(pickle.dumps(image)),
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "save": saved,
}
KINDS = [("JPEG", "RGB"), ("JPEG", "L"), ("PNG", "P"), ("PNG", "RGBA"), (None, "RGB")]


@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_use_gives_the_same_and_reaches_no_other(kind, use):
    ordinary, twin = loaded(*kind), twin_of(loaded(*kind))
    other = copy_of(twin)
    assert facts(use(twin) or twin) == facts(use(ordinary) or ordinary)
    assert facts(twin) == facts(ordinary)
    assert facts(other) == facts(loaded(*kind))


def test_it_shares_its_pixels_until_they_are_used():
    twin = twin_of(original := loaded("JPEG", "RGB"))
    (deep,) = copy.deepcopy([twin])
    assert (deep.size, deep.mode, deep.format) == ((40, 30), "RGB", "JPEG")
    assert not hasattr(deep, "no_such_thing")
    assert original_of(twin) is original_of(deep) is original
    deep.putpixel((0, 0), (1, 2, 3))
    assert original_of(deep) is deep and original_of(twin) is original


def test_tables_and_comparison():
    original = loaded("JPEG", "RGB")
    twin_of(original).quantization[0][0] = -1
    assert twin_of(original).quantization == loaded("JPEG", "RGB").quantization
    assert twin_of(original) == twin_of(original)
    assert loaded("JPEG", "RGB") == twin_of(original)
    assert twin_of(original) != loaded("JPEG", "L")


def test_closing_one_leaves_the_others():
    twin = twin_of(loaded("PNG", "RGB"))
    other = copy.deepcopy(twin)
    twin.close()
    with pytest.raises(ValueError, match="closed"):
        twin.tobytes()
    assert facts(other) == facts(loaded("PNG", "RGB"))


def test_threads_that_write_together_lose_nothing():
    original = Image.new("L", (500, 500))
    with ThreadPoolExecutor(4) as pool:
        for _ in range(50):
            twin = twin_of(original)
            list(pool.map(twin.putpixel, [(x, 0) for x in range(4)], [9] * 4))
            assert twin.tobytes()[:5] == bytes([9, 9, 9, 9, 0])
    assert original.getbbox() is None
