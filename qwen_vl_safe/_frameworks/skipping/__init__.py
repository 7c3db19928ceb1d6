"""``run --skip``: the hooks through which a trainer's bad records give way to others.

Every trainer takes its batches from a torch ``DataLoader``, which ``_skipping`` guards. The modules
here are for trainers that also load media elsewhere, or that hide its errors.
"""
