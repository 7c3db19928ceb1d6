"""Bicubic, antialiased resizing of frames: the exact kind and the 8-bit kind."""
