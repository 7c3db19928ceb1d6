"""Python runs this as it starts, since ``qwen-vl-safe run`` puts this folder on PYTHONPATH.

It reaches every Python that the command starts, of any version and with any packages. So it only
waits for a host to be imported, and then runs the ``sitecustomize`` that it has hidden.
"""

# mypy: ignore-errors
# It has no annotations, since even Python 2 must be able to read it.
import os
import sys

_HOST_PACKAGES = ("datasets", "lerobot", "llamafactory", "swift", "transformers", "unsloth_zoo")
_SKIPPING_PACKAGES = ("qwenvl", "torch", "trl") if os.environ.get("QWEN_VL_SAFE_SKIP") else ()


class _FirstHostImport:
    happened = False

    def find_spec(self, name, path=None, target=None):
        if self.happened or name not in _HOST_PACKAGES + _SKIPPING_PACKAGES:
            return None
        self.happened = True
        try:
            from qwen_vl_safe._frameworks.install import adapt_hosts_in_environment
        except ImportError as error:
            sys.stderr.write(
                "qwen-vl-safe: " + sys.executable + " cannot import this package, "
                "so its frameworks load media by themselves: " + str(error) + "\n"
            )
            return None
        adapt_hosts_in_environment()
        from importlib.util import find_spec

        return find_spec(name)  # anew, for the hooks that were just added


def _run_the_next_sitecustomize():
    """Only later folders are searched, so that two copies of this file cannot call each other."""
    from importlib.machinery import PathFinder

    folders = [os.path.abspath(folder) for folder in sys.path]
    later = folders[folders.index(os.path.dirname(os.path.abspath(__file__))) + 1 :]
    spec = PathFinder.find_spec("sitecustomize", later)
    if spec is not None:
        from importlib.util import module_from_spec

        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if sys.version_info >= (3, 5):  # noqa: UP036
    sys.meta_path.insert(0, _FirstHostImport())
    _run_the_next_sitecustomize()
