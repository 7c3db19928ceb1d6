import numpy as np
import torch
from lerobot.datasets.lerobot_dataset import LeRobotDataset

from tests.frameworks import media
from tests.frameworks.real.recipes import recipe, shell

CAMERAS = [f"observation.images.{name}" for name in ("front", "wrist")]
EPISODES, LENGTH, BATCH, SIDE = 3, 4, 4, 64
DEAD = range(LENGTH, 2 * LENGTH)  # the second episode
# One epoch of a tiny ACT policy, with nothing downloaded, uploaded or tracked.
FLAGS = (
    f"--steps={EPISODES * LENGTH // BATCH} --batch_size={BATCH} --num_workers=1 --log_freq=1 "
    "--trackio.enable=false --save_checkpoint=false --policy.push_to_hub=false --policy.device=cpu "
    "--policy.pretrained_backbone_weights=null --policy.dim_model=16 --policy.dim_feedforward=16 "
    "--policy.n_heads=2 --policy.n_encoder_layers=1 --policy.use_vae=false --policy.chunk_size=2 "
    "--policy.n_action_steps=2 --dataset.video_backend=pyav"
)
# Saves each batch as the trainer takes it from its DataLoader.
SPY = """
import os, sys, uuid

if os.path.basename(sys.orig_argv[1]) == "lerobot-train":
    import torch
    from lerobot.utils import utils

    def cycle(batches, cycle=utils.cycle):
        for batch in cycle(batches):
            torch.save(batch, f"batches/{uuid.uuid4()}.pt")
            yield batch

    utils.cycle = cycle
"""


def record(root):
    video = {"dtype": "video", "shape": (SIDE, SIDE, 3), "names": ["height", "width", "channels"]}
    numbers = {"dtype": "float32", "shape": (2,), "names": None}
    features = {**dict.fromkeys(CAMERAS, video), "action": numbers, "observation.state": numbers}
    # So small a limit gives each episode a file of its own.
    dataset = LeRobotDataset.create(
        "me/robot", 10, features, root=root, video_files_size_in_mb=1e-6
    )
    for number in range(EPISODES * LENGTH):
        frame = {camera: np.asarray(media.picture(number, (SIDE, SIDE))) for camera in CAMERAS}
        frame |= dict.fromkeys(("action", "observation.state"), np.full(2, number, np.float32))
        dataset.add_frame({**frame, "task": "Look."})
        if number % LENGTH == LENGTH - 1:
            dataset.save_episode(parallel_encoding=False)
    dataset.finalize()


def test_lerobot_train(tmp_path):
    record(root := tmp_path / "robot")
    bare = list(LeRobotDataset("me/robot", root=root, video_backend="pyav", return_uint8=True))
    planted = sorted((root / "videos" / CAMERAS[1]).rglob("*.mp4"))[1]
    planted.write_bytes(bytes(planted.stat().st_size))
    for name in ("batches", "spy"):
        (tmp_path / name).mkdir()
    (tmp_path / "spy" / "sitecustomize.py").write_text(SPY)

    command = f"PYTHONPATH=spy:$PYTHONPATH {recipe('lerobot-train')} {FLAGS}"
    output = shell(command, tmp_path)
    assert "End of training" in output and "does not fit" not in output

    batches = [torch.load(file) for file in (tmp_path / "batches").iterdir()]
    indices = [int(index) for batch in batches for index in batch["index"]]
    assert len(indices) == len(bare) and set(indices) == set(range(len(bare))) - set(DEAD)
    for camera in CAMERAS:
        expected = torch.stack([bare[index][camera] for index in indices])
        assert torch.equal(torch.cat([batch[camera] for batch in batches]), expected)
    skips = media.ledger_lines(tmp_path / "ledger", "skip")
    assert {line["record"] for line in skips} == set(DEAD)
    assert {tmp_path / line["source"] for line in skips} == {planted}
    assert f"0 refusals, {LENGTH} skips" in shell("qwen-vl-safe report ledger", tmp_path)
