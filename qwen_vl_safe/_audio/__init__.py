"""Sound, from a file, a video or an array, as mono floats at one rate."""
