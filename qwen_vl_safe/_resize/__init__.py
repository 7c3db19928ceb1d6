"""Resizing with upstream's bits: by the compiled kernels where they match, else by the libraries.

Upstream resizes images with Pillow and video frames with torch, and the two differ slightly. So
there are two of everything here. The extension also holds the kernels that decode what is resized.
"""
