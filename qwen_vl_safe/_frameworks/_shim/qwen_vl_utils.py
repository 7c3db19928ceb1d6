"""Found ahead of the real ``qwen_vl_utils`` once this folder is on the path."""

import qwen_vl_safe

qwen_vl_safe.install()
