"""Loads a clip, a frame list with a cut JPEG and an image, and shows what was repaired."""

import logging
import tempfile
from pathlib import Path

from sample_media import jpeg_frames, write_clip

from qwen_vl_safe import MediaError, process_vision_info


def ask(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": "What happens?"}]}]


def main(folder):
    frames = [folder / f"frame{number}.jpg" for number in range(6)]
    for path, data in zip(frames, jpeg_frames(6), strict=True):
        path.write_bytes(data[: len(data) * 2 // 3] if path is frames[3] else data)
    messages = ask(
        {"type": "video", "video": str(write_clip(folder / "clip.mp4"))},
        {"type": "video", "video": [str(path) for path in frames]},
        {"type": "image", "image": str(frames[0])},
    )

    repairs = []
    images, videos = process_vision_info(
        messages, return_video_metadata=True, on_repair=repairs.append
    )

    print("Loaded:")
    for name, (video, metadata) in zip(("clip", "frame list"), videos, strict=True):
        print(f"  {name}: {list(video.shape)}, frames {metadata['frames_indices']}")
    print(f"  image: {images[0].width}x{images[0].height}\nRepaired:")
    for repair in repairs:
        print(f"  {Path(repair.source).name}: {repair.kind}; {repair.detail}")
    try:
        process_vision_info(ask({"type": "video", "video": []}))
    except MediaError as error:
        print(f"Refused:\n  {type(error).__name__}: {error}")


if __name__ == "__main__":
    logging.getLogger("qwen_vl_safe").setLevel(logging.ERROR)  # the repairs are printed instead
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
