"""The PyAV backend. Only it can tell a true timeline, and which frames are damaged."""
