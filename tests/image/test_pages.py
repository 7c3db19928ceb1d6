"""A file of several pictures never passes for its first one in silence."""

import io

import pytest
from PIL import Image, TiffImagePlugin

import qwen_vl_safe as safe
from tests.support.calls import image, video

PAGES = [Image.new("RGB", (56, 56), colour) for colour in ("red", "green", "blue")]


def paged(format="TIFF", pages=PAGES, **save):
    first, *rest = (page.copy() for page in pages)  # saving leaves its settings on them
    first.save(file := io.BytesIO(), format, save_all=True, append_images=rest, **save)
    return file.getvalue()


def with_a_thumbnail():
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        PAGES[0].save(writer, "TIFF")
        writer.newFrame()
        PAGES[0].resize((8, 8)).save(writer, "TIFF", tiffinfo={254: 1})
        writer.newFrame()
        return file.getvalue()


@pytest.mark.parametrize("format", ["TIFF", "GIF", "PNG", "WEBP"])
def test_as_an_image_it_is_the_first_page_with_a_warning(format, caplog):
    loaded, repairs = image(paged(format, lossless=True))
    assert loaded.tobytes() == PAGES[0].tobytes() and not repairs
    assert ["only the first is used" in each.message for each in caplog.records] == [True]


def test_what_has_only_one_page_to_show(caplog):
    chosen = Image.open(io.BytesIO(paged()))
    chosen.seek(2)
    assert image(chosen)[0].tobytes() == PAGES[2].tobytes()
    for data in (
        paged(pages=PAGES[:1]),
        paged("GIF", PAGES[:1]),
        paged("MPO", PAGES[:2]),
        with_a_thumbnail(),
    ):
        image(data)
    assert not caplog.records


@pytest.mark.filterwarnings("ignore:Corrupt EXIF", "ignore:Truncated File Read")
def test_a_broken_later_page_does_not_cost_the_first(caplog):
    caplog.set_level("INFO", "qwen_vl_safe")
    data = paged()
    assert image(data[: len(data) // 3 + 30])[0].tobytes() == PAGES[0].tobytes()
    assert "only the first is used" in caplog.text and "later page" in caplog.text


@pytest.mark.parametrize("save", [{}, {"compression": "tiff_lzw"}])
def test_as_a_video_a_tiff_is_refused(save):
    with pytest.raises(safe.DecodeError, match="several pages"):
        video(paged(**save))
    assert len(video(paged(pages=PAGES[:1], **save)).frames) == 2
