"""Builds the optional C extension, and places the .pth file. All else is in pyproject.toml."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_py import build_py

SOURCE = Path("qwen_vl_safe/_kernels/csrc")
PTH = Path("qwen_vl_safe/_frameworks/_startup/qwen_vl_safe.pth")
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


class BuildWithPth(build_py):
    """Python reads a .pth file only at the top of site-packages, where no package data can go."""

    def run(self):
        super().run()
        # An editable wheel takes nothing from the build folder: it is packed from the one below.
        installing = self.get_finalized_command("install")
        top = installing.install_lib if self.editable_mode else self.build_lib
        self.mkpath(top)
        self.copy_file(str(PTH), str(Path(top, PTH.name)))


setup(
    cmdclass={"build_py": BuildWithPth},
    ext_modules=[kernels],
    options={"bdist_wheel": {"py_limited_api": "cp310"}} if STABLE_ABI else {},
)
