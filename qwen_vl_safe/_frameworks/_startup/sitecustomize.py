"""Python runs this as it starts, since ``qwen-vl-safe run`` puts this folder on PYTHONPATH.

It reaches every Python that the command starts, of any version. It also runs the ``sitecustomize``
that it has hidden.
"""

# mypy: ignore-errors
# It has no annotations, since even Python 2 must be able to read it.
import os
import sys


def _run_the_next_sitecustomize():
    """Only later folders are searched, so that two copies of this file cannot call each other."""
    from importlib.machinery import PathFinder

    folders = [os.path.abspath(folder) for folder in sys.path]
    here = os.path.dirname(os.path.abspath(__file__))
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info >= (3, 7):  # noqa: UP036
    import qwen_vl_safe_startup  # noqa: F401
if sys.version_info >= (3, 5):  # noqa: UP036
    _run_the_next_sitecustomize()
