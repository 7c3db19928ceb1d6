"""The main backend: lists packets without decoding, then decodes only what the sample needs."""
