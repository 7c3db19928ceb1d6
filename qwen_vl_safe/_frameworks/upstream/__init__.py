"""Takes the place of ``qwen_vl_utils`` and ``qwen_omni_utils``, where that changes no right result.

Research projects ship copies of them, edited. ``copies`` reads the one that would have been
imported, and ``takeover`` decides: its constants carry over, or it stays in charge.
"""
