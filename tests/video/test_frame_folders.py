"""A folder of frames is one series, in order of time."""

import pytest
from PIL import Image

import qwen_vl_safe as safe
from tests.support.calls import video


def load_folder(folder, names):
    """The position in ``names`` of each frame that is loaded."""
    for position, name in enumerate(names):
        Image.new("L", (28, 28), 10 * position).save(folder / name)
    return (video(folder).frames.mean((1, 2, 3)) / 10).round().tolist()[: len(names)]


@pytest.mark.parametrize(
    ("stems", "warning"),
    [
        ("t_0.0 t_0.25 t_0.5 t_0.75 t_1.0 t_1.25", "as decimals"),
        ("0s 0.04s 0.1s 0.12s 1s 9.96s 10s", "as decimals"),
        ("1305031102.175 1305031102.2 1305031103.0", "as decimals"),
        ("t0.50 t0.75 t1.00 t10.00", ""),
        ("shot_1.8 shot_1.9 shot_1.10 shot_1.11 shot_2.1", ""),
        ("9.59.58 9.59.59 10.0.0 10.0.5 10.0.25", ""),
        ("00_00_59 00_01_00 00_01_59", ""),
        ("1_walk 2_walk 3_run 10_jump", ""),
        ("IMG_9 img_10", ""),
        ("part1_1 part1_2 part2_1 part2_2", "may be of different series"),
        ("a b c", "alphabetical"),
    ],
)
def test_order(tmp_path, caplog, stems, warning):
    names = [f"{stem}.png" for stem in stems.split()]
    assert load_folder(tmp_path, names) == list(range(len(names)))
    assert warning in caplog.text if warning else not caplog.records


@pytest.mark.parametrize(
    "names",
    [
        "img_1.jpg img_2.jpg flow_x_1.jpg flow_x_2.jpg flow_y_1.jpg flow_y_2.jpg",
        "001_rgb.png 001_depth.png 002_rgb.png 002_depth.png",
        "1.jpg 1.png 2.jpg 2.png",
        "1.jpg 2.jpg cover.jpg",
    ],
)
def test_several_series_are_refused(tmp_path, names):
    with pytest.raises(safe.InvalidElementError, match="more than one series"):
        load_folder(tmp_path, names.split())
