"""Videos: timeline, sampling, concealment, frame lists and the fallback chain."""
