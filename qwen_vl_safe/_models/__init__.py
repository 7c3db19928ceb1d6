"""The families of models. To add one, write its ``Family`` in a file and list it in ``known``."""
