"""A tiny model that vLLM accepts, and a render server for it on loopback."""

import os
import re
import runpy
import socket
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import requests
import torch

from qwen_vl_safe._cli.bench import synthetic

# They keep vLLM on this machine, and on the CPU.
VARIABLES = {
    "VLLM_TARGET_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}
TINY = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "tiny_qwen.py"))
# The released checkpoints' limits, for images and for videos.
_SIZES = {
    "Qwen3VL": ((65_536, 16_777_216), (4_096, 25_165_824)),
    "Qwen2_5_VL": ((3_136, 12_845_056), (3_136, 12_845_056)),
}
_START_S = 400
PAGE = (Path(__file__).parents[3] / "docs" / "serving.md").read_text()


def example(language, text=PAGE):
    return re.search(rf"```{language}\n(.*?)\n```", text, re.DOTALL)[1]


def write_plain(path, frames, *size):
    grey = np.full((*size, 3), 99, np.uint8)
    synthetic.encode(path, [grey] * frames, 25, settings={"preset": "ultrafast"})


def levels(maker, pixels):
    """vLLM sends 8-bit pixels, and normalises them on the model's device."""
    mean, std = (torch.tensor(each)[:, None] for each in (maker.image_mean, maker.image_std))
    return ((pixels.unflatten(1, (3, -1)) * std + mean) * 255).round().byte().flatten(1)


def write_model(folder, family):
    processor = TINY["make_processor"](family)
    for name, (least, most) in zip(("image", "video"), _SIZES[family], strict=True):
        kind = type(getattr(processor, f"{name}_processor"))
        size = {"shortest_edge": least, "longest_edge": most}
        setattr(
            processor, f"{name}_processor", kind(patch_size=TINY["PATCH_SIZES"][family], size=size)
        )
    rope = {"rope_type": "default", "mrope_section": [6, 5, 5]}
    rope |= {"mrope_interleaved": True} if family == "Qwen3VL" else {}
    settings = {"hidden_size": 64, "head_dim": 32, "max_position_embeddings": 131_072}
    processor.save_pretrained(folder)
    TINY["make_model"](processor, family, rope_scaling=rope, **settings).save_pretrained(folder)
    return processor


@contextmanager
def render_server(command, model, media, **variables):
    """Starts a ``vllm serve`` command without its engine, and gives the URL that renders."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = command.replace("vllm serve", "exec vllm launch render")
    command += f" --host 127.0.0.1 --port {port} --dtype float32 --allowed-local-media-path {media}"
    variables = {name: str(value) for name, value in {**variables, "MODEL": model}.items()}
    url, log = f"http://127.0.0.1:{port}", Path(model) / f"server-{port}.log"
    with (
        log.open("w") as output,
        subprocess.Popen(
            ["bash", "-ec", command],
            env={**os.environ, **VARIABLES, **variables},
            stdout=output,
            stderr=subprocess.STDOUT,
        ) as server,
    ):
        try:
            give_up_at = time.monotonic() + _START_S
            while not _answers(f"{url}/health"):
                assert server.poll() is None and time.monotonic() < give_up_at, log.read_text()
                time.sleep(0.5)
            yield f"{url}/v1/chat/completions/render"
        finally:
            server.terminate()


def _answers(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.ConnectionError:
        return False
