"""Found ahead of the real ``qwen_omni_utils`` once the folder above is on the path."""

from .v2_5 import *  # noqa: F403
