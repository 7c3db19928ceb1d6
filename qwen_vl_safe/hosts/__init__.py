"""Puts this package to work inside other frameworks, called hosts, when asked to.

Each host has an adapter: a module with a table of hooks. An adapter leaves sampling, sizes and
return types to its host, and supplies only whole images, a video's timeline and its frames.
Adapters are imported with their hosts, so they import ``media``, and with it torch, only on use.
"""
