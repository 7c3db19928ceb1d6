"""Puts this package to work inside other frameworks, when asked to."""
