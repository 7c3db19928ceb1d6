"""The decoders. A backend only opens a video and yields frames; see ``protocol``."""
