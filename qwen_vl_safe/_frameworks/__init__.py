"""Puts this package to work inside other frameworks, when asked to.

An adapter is a table of hooks. It leaves sampling, sizes and return types to its framework, and
supplies only whole images, a video's timeline and its frames. Adapters are imported with their
frameworks, so they import ``media``, and with it torch, only on use.

A framework's rules say what it accepts and how it sizes media, for ``check --for``. No framework is
imported to find that out.
"""
