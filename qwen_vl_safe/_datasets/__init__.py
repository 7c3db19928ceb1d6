"""Reads dataset files, and tells which media each record names."""
