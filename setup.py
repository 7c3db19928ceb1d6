"""Builds the optional C extension. Everything else about the package is in pyproject.toml."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup

SOURCE = Path("qwen_vl_safe/_kernels/csrc")
# A free-threaded Python has no stable ABI.
STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")

kernels = Extension(
    "qwen_vl_safe._kernels._native",
    sources=sorted(path.as_posix() for path in SOURCE.glob("*.c")),
    depends=sorted(path.as_posix() for path in SOURCE.glob("*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")] if STABLE_ABI else [],
    # The source says which multiply-adds to fuse; the compiler must not choose others.
    extra_compile_args=["-std=c11", "-O3", "-ffp-contract=off", "-fvisibility=hidden"],
    libraries=["m"],
    py_limited_api=STABLE_ABI,
    optional=True,  # if it does not build, torch and Pillow do the work
)

setup(
    ext_modules=[kernels],
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if STABLE_ABI else {},
)
