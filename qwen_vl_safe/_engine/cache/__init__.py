"""The clip cache: loaded videos and frame lists, kept on disk for any process to use again."""
