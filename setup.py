"""Builds the native engine's kernels: with the system's GCC or Clang, or else with the Clang in the package ziglang.

Where they do not compile, the install goes on without them, unless BITTRUE_REQUIRE_KERNELS is set. BITTRUE_WHEEL_FOR
names one of `WHEEL_TARGETS` to build for, and BITTRUE_WINDOWS_PYTHON then the folder of a Python for Windows.
"""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

KERNELS = Path("simulator/engines/native/kernels")
# These come after a user's CFLAGS, and so overrule any that would change a result.
FLAGS = ["-O3", "-g0", "-fno-fast-math", "-ffp-contract=off", "-fno-trapping-math", "-fvisibility=hidden"]
ZIG = "ziglang>=0.17.1,<0.18"
# For each wheel's platform tag, what zig calls that system
WHEEL_TARGETS = {
    "manylinux2014_x86_64": "x86_64-linux-gnu.2.17",
    "manylinux2014_aarch64": "aarch64-linux-gnu.2.17",
    "win_amd64": "x86_64-windows-gnu",
}

WHEEL_FOR = os.environ.get("BITTRUE_WHEEL_FOR", "")
IS_FOR_WINDOWS = WHEEL_FOR.startswith("win") if WHEEL_FOR else sys.platform == "win32"


def has_compiler() -> bool:
    """MSVC does not count, since it lacks the vector extensions. macOS has a `cc` even where none is installed."""
    command = shlex.split(os.environ.get("CC") or sysconfig.get_config_var("CC") or "")
    if IS_FOR_WINDOWS or not command or shutil.which(command[0]) is None:
        return False
    return subprocess.run([*command, "--version"], capture_output=True).returncode == 0


def zig_options() -> list[str]:
    """The target, and Python's headers and libraries. The CPU is the oldest: paths are chosen at run time."""
    target = ["-target", WHEEL_TARGETS[WHEEL_FOR]] if WHEEL_FOR else []
    options = [*target, "-mcpu=baseline", "-s"]
    if IS_FOR_WINDOWS:
        python = Path(os.environ.get("BITTRUE_WINDOWS_PYTHON", sys.base_prefix))
        return [*options, f"-I{python / 'include'}", str(python / "libs" / "python3.lib")]
    options.append(f"-I{sysconfig.get_path('include')}")
    is_for_macos = not WHEEL_FOR and platform.system() == "Darwin"
    return [*options, "-undefined", "dynamic_lookup"] if is_for_macos else [*options, "-fPIC", "-lm"]


class BuildWithZig(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return str(Path(*fullname.split("."))) + (".pyd" if IS_FOR_WINDOWS else ".abi3.so")

    def build_extension(self, extension: Extension) -> None:
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        built = Path(self.build_temp) / output.name  # the linker leaves other files beside it
        built.parent.mkdir(parents=True, exist_ok=True)
        command = [sys.executable, "-m", "ziglang", "cc", "-shared", *FLAGS, *extension.sources, *zig_options()]
        if subprocess.run([*command, "-o", str(built)]).returncode != 0:
            raise CompileError("zig could not compile the native engine")
        shutil.copyfile(built, output)


USES_ZIG = bool(WHEEL_FOR) or not has_compiler()

setup(
    ext_modules=[
        Extension(
            "bittrue.simulator.engines.native._kernels",
            sources=sorted(path.as_posix() for path in KERNELS.glob("*.c")),
            depends=sorted(path.as_posix() for path in KERNELS.glob("*.h")),
            extra_compile_args=FLAGS,
            libraries=["m"],
            py_limited_api=True,
            optional=not (WHEEL_FOR or os.environ.get("BITTRUE_REQUIRE_KERNELS")),
        )
    ],
    cmdclass={"build_ext": BuildWithZig} if USES_ZIG else {},
    setup_requires=[ZIG] if USES_ZIG else [],  # pip installs it for the build alone
    options={"bdist_wheel": {"py_limited_api": "cp311", **({"plat_name": WHEEL_FOR} if WHEEL_FOR else {})}},
)
