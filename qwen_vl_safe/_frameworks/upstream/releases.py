"""The fingerprints of upstream's code, as released and at each commit of the Qwen repository.

``Source(path).fingerprint()`` gives the one for a new release.
"""

from __future__ import annotations

from enum import Enum


class Generation(Enum):
    """The releases whose ``vision_process`` gives the same results, named by the first."""

    V0_0_1 = "0.0.1"  # it picks frames by other rules, which we do not follow
    V0_0_6 = "0.0.6"  # it rounds a count of frames, and lets a part's max_pixels pass the cap
    V0_0_9 = "0.0.9"  # its limits are in pixels, and a list of frames stays a list of images
    V0_0_13 = "0.0.13"
    GITHUB = "github"  # 0.0.14 with other sizes for a list of frames


VISION_PROCESS = {
    "d39e2e66e0bd2e82": Generation.V0_0_1,  # 0.0.1 to 0.0.3
    "aec7e8f4f4ca3889": Generation.V0_0_1,  # commit dbfdab1
    "6985095c908a0b8e": Generation.V0_0_1,  # 0.0.4
    "9699a575e99460fc": Generation.V0_0_1,  # 0.0.5
    "a0fd44b56db1513a": Generation.V0_0_6,  # 0.0.6
    "db16fb9c8e8f9703": Generation.V0_0_6,  # 0.0.7
    "2aabb336745422e4": Generation.V0_0_6,  # 0.0.8
    "51b04ea1c8d8f8b8": Generation.V0_0_6,  # commit 2e02844
    "efe0ea1a57bd63a9": Generation.V0_0_9,  # commit 7398cc5
    "8109f4063cbe94fe": Generation.V0_0_9,  # 0.0.9
    "5af5ff06b0fe34b5": Generation.V0_0_9,  # 0.0.10
    "7964f65b68ee7fa6": Generation.V0_0_9,  # commit 45568d5
    "6d4c2014a5ff5802": Generation.V0_0_9,  # 0.0.11
    "4d492e289f6c792e": Generation.V0_0_9,  # Omni 0.0.1 to 0.0.4
    "571f85bfa5edaaca": Generation.V0_0_9,  # commit a30e36f; Omni 0.0.5 to 0.0.8
    "6186611c73e9c4a6": Generation.V0_0_13,  # 0.0.13
    "5c5c797fd0b1bb5a": Generation.V0_0_13,  # 0.0.14
    "b07ca120d4742008": Generation.V0_0_13,  # Omni 0.0.9
    "47d668ec8e6ebe75": Generation.GITHUB,  # commit fe12058
}
# Omni 0.0.1 to 0.0.9, in order.
AUDIO_PROCESS = (
    *("93bf4256cfa42f76", "f8f7a1805fa69a5f", "63ed3a6041657b42", "ffea3a139c7dbc8e"),
    *("1eea24cb93909514", "76f8dd030d9eb803", "84e01fb80dbf99c6", "245098af14fdb992"),
    "b3aeaf3c26752911",
)
# That of qwen_vl_utils, that of qwen_omni_utils, and those of its v2_5 before and in 0.0.9.
INIT = ("dc03b161d3bb1dbd", "c583822c8c4cc278", "4994baf8c2e0a27c", "58b2aac73e30941f")
