"""A folder of frames is one series, in order of time."""

import pytest
from PIL import Image

import qwen_vl_safe as safe
from tests.support.barcode import codes_of, draw
from tests.support.calls import chat, video
from tests.support.encoding import FPS, encode


def load_folder(folder, names):
    """The position in ``names`` of each frame that is loaded."""
    for position, name in enumerate(names):
        Image.new("L", (28, 28), 10 * position).save(folder / name)
    return (video(folder).frames.mean((1, 2, 3)) / 10).round().tolist()[: len(names)]


@pytest.mark.parametrize(
    "stems",
    [
        "t_0.0 t_0.25 t_0.5 t_0.75 t_1.0 t_1.25",
        "0s 0.04s 0.1s 0.12s 1s 9.96s 10s",
        "1305031102.175 1305031102.2 1305031103.0",
        "t0.50 t0.75 t1.00 t10.00",
        "shot_1.8 shot_1.9 shot_1.10 shot_1.11 shot_2.1",
        "9.59.58 9.59.59 10.0.0 10.0.5 10.0.25",
        "00_00_59 00_01_00 00_01_59",
        "at_00_58 at_00_59 at_01_00 at_01_01",
        "0_000 0_500 1_000 1_500",
        "0m50s 0m55s 1m10s",
        "cam1_20240131_235950 cam1_20240131_235959 cam1_20240201_080000",
        "2024-01-31_23-59-50 2024-01-31_23-59-59 2024-02-01_08-00-00",
        "1_walk 2_walk 3_run 10_jump",
        "IMG_9 img_10",
        "view_1 view_2 view_3",
        "frame1_640x480 frame2_640x480",
        "frame_1_score_9 frame_2_score_3 frame_3_score_9",
        "scene1_001 scene1_002 scene2_003",
        "day1_dashcam_0000 day1_dashcam_0001 day1_dashcam_0002",
        "camera_001_640x480 camera_002_640x480",
        "2024_interview_1 2024_interview_2",
        "1600000000_805125988 1600000000_905125911 1600000001_008517177",
        "at_11.59.58_AM at_12.00.01_PM at_12.59.59_PM at_1.00.00_PM",
        "at_12.01am at_1.00am at_11.59pm",
        "29-01-2024_120000 30-01-2024_110000 31-01-2024_100000",
    ],
)
def test_order(tmp_path, caplog, stems):
    names = [f"{stem}.png" for stem in stems.split()]
    assert load_folder(tmp_path, names) == list(range(len(names)))
    assert not caplog.records


def test_names_without_numbers(tmp_path, caplog):
    assert load_folder(tmp_path, ["a.png", "b.png", "c.png"]) == [0, 1, 2]
    assert "alphabetical" in caplog.text


@pytest.mark.parametrize(
    "names",
    [
        "img_1.jpg img_2.jpg flow_x_1.jpg flow_x_2.jpg flow_y_1.jpg flow_y_2.jpg",
        "001_rgb.png 001_depth.png 002_rgb.png 002_depth.png",
        "1.jpg 1.png 2.jpg 2.png",
        "1.jpg 2.jpg cover.jpg",
        "cam0_1.png cam1_1.png",
        "cam0_1.png cam0_2.png cam1_1.png cam1_2.png",
        "cam_0_1.png cam_0_2.png cam_1_3.png cam_1_4.png",
        "001_cam0.png 001_cam1.png 002_cam0.png 002_cam1.png",
        "0_01.png 0_02.png 1_01.png 1_02.png",
        "part1_1.png part1_2.png part2_1.png part2_2.png",
        "c0_1000.png c0_1033.png c1_1001.png c1_1034.png",
    ],
)
def test_several_series_are_refused(tmp_path, names):
    with pytest.raises(safe.InvalidElementError, match="more than one series"):
        load_folder(tmp_path, names.split())


def test_dates_that_end_in_the_year_are_not_taken_in_the_order_of_their_days(tmp_path):
    with pytest.raises(safe.InvalidElementError, match="do not tell their order"):
        load_folder(tmp_path, ["30-01-2024.png", "31-01-2024.png", "01-02-2024.png"])


def numbered(folder, numbers):
    for number in numbers:
        Image.fromarray(draw(number)).save(folder / f"{number:03d}.png", compress_level=0)
    return folder


@pytest.fixture(scope="module")
def folder_and_file(tmp_path_factory):
    encode(file := tmp_path_factory.mktemp("file") / "a.mp4", range(80))
    return numbered(tmp_path_factory.mktemp("frames"), range(80)), file


@pytest.mark.parametrize(
    "keys",
    [
        {"fps": 5},
        {"nframes": 10},
        {"max_frames": 4},
        {"video_start": 1},
        {"video_start": 1, "video_end": 1.1, "nframes": 6},
    ],
)
def test_a_folder_is_sampled_as_a_file_is(folder_and_file, keys, tmp_path):
    folder, file = folder_and_file
    expected = video(file, **keys)
    for _ in range(2):
        loaded = video(folder, {"cache_dir": tmp_path}, sample_fps=FPS, **keys)
        assert codes_of(loaded.frames) == loaded.indices == expected.indices
        total = expected.metadata["total_num_frames"]
        assert loaded.metadata["total_num_frames"] == pytest.approx(total)
        assert (loaded.metadata["fps"], loaded.kinds) == (FPS, expected.kinds)
        assert loaded.sample_fps == pytest.approx(expected.sample_fps)


def test_only_keys_on_a_folder_sample(folder_and_file):
    folder, _ = folder_and_file
    assert len(video(folder).frames) == 80
    assert len(video(sorted(folder.iterdir()), max_frames=8).frames) == 80
    loaded = video(folder, max_frames=8, raw_fps=30)
    assert [15 * code for code in codes_of(loaded.frames)] == loaded.indices
    assert (len(loaded.indices), loaded.indices[-1] / loaded.metadata["fps"]) == (8, 39.5)
    counts = [
        safe.count_vision_tokens(chat({"video": folder, "nframes": n}), image_patch_size=14)[0]
        for n in (2, 8)
    ]
    assert counts[1] == 4 * counts[0]
    with pytest.raises(safe.EmptyVideoError):
        video(folder, video_start=41)


@pytest.mark.parametrize("isolate", [False, True])
def test_a_pattern_with_gaps_keeps_every_frame_at_its_time(tmp_path, isolate):
    (folder := tmp_path / "[a]").mkdir()
    pattern = f"{numbered(folder, set(range(1, 21)) - {5, 6, 12})}//%03d.png"
    (folder / "99.png").touch(), (folder / "030_mask.png").touch()
    loaded = video(pattern, {"isolate": isolate}, nframes=20)
    codes = [1, 2, 3, 4, 4, 7, 7, 8, 9, 10, 11, 11, *range(13, 21)]
    assert codes_of(loaded.frames) == codes == [index + 1 for index in loaded.indices]
    assert [(each.kind, each.lost) for each in loaded.repairs] == [("frames_replaced", 3 / 20)]
    assert video(pattern, nframes=2).kinds == ["frames_replaced"]
    with pytest.raises(safe.DecodeError, match="3 of 20 frames"):
        video(pattern, {"max_damage": 0.1})


def test_a_pattern_with_an_endless_gap_is_refused(tmp_path):
    (numbered(tmp_path, [0, 1]) / "20240131235959.png").touch()
    with pytest.raises(safe.LimitError):
        video(tmp_path / "%03d.png")
