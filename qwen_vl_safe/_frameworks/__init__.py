"""Puts this package to work inside other frameworks, called hosts, when asked to.

A host's adapter is a table of hooks. It leaves sampling, sizes and return types to its host, and
supplies only whole images, a video's timeline and its frames. Adapters are imported with their
hosts, so they import ``media``, and with it torch, only on use.

A host's rules say what it accepts and how it sizes media, for ``check --for``. No host is imported
to find that out.
"""
