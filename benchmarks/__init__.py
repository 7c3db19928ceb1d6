"""Benchmarks load the same files in every round, and mean each load as a first one."""

import os

os.environ["QWEN_VL_SAFE_REUSE_BYTES"] = "0"  # ``repeats`` turns it on again
