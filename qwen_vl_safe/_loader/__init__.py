"""Runs a call: picks each item's handler, loads it, and reports what was repaired."""
