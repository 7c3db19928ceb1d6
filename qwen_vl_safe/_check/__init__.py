"""Checks a dataset before training: its files and layouts, the scan, its workers and its report."""
