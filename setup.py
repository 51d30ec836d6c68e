"""Builds the fused CPU engine. Without a compiler, or on Windows, the rest is installed alone."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import nanobind
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError

KERNELS = Path("blockdraft/engines/native/kernels")
NANOBIND = Path(nanobind.include_dir()).parent
# nanobind can keep to the stable ABI from Python 3.12 on, so one wheel serves all of those versions.
STABLE_ABI = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")
# Some Pythons ask for a macOS whose C++ library has no aligned allocation.
PLATFORM_FLAGS = ["-mmacosx-version-min=11.0"] if sys.platform == "darwin" else []
COMPILE_FLAGS = [
    "-std=c++20",
    *([] if " -O" in f" {os.environ.get('CXXFLAGS')}" else ["-O3", "-g0"]),
    "-ffp-contract=off",  # A sum must be rounded alike wherever the compiler unrolls it.
    "-fno-schedule-insns",  # On Arm, this pass of GCC's makes a tile's sums spill. Clang ignores the flag.
    "-fvisibility=hidden",
    "-fno-strict-aliasing",
]


class BuildEngine(build_ext):
    def build_extension(self, extension: Extension) -> None:
        try:
            super().build_extension(extension)
        except (CCompilerError, ExecError):
            sys.exit(
                f"\n{os.environ['CXX']} could not build Blockdraft's fused CPU engine; its output is above. "
                "The engine needs Python's headers (python3-dev), and GCC 11 or Clang 14 or later, which CXX "
                "can name.\nTo install without it, set BLOCKDRAFT_NO_ENGINE=1 and add the cpu extra. "
                "Blockdraft then decodes on ONNX Runtime, which is slower."
            )


def find_compiler() -> str | None:
    """Python may have been built with a compiler that this machine lacks, so the usual one is tried too."""
    named = os.environ.get("CXX")
    candidates = [named] if named else [sysconfig.get_config_var("CXX") or "c++", "c++", "clang++"]
    return next((command for command in candidates if shutil.which(shlex.split(command)[0])), None)


def can_assemble_amx(compiler: str) -> bool:
    """Some systems pair GCC 11 with an assembler that predates AMX."""
    command = [*shlex.split(compiler), "-x", "c++", "-c", "-", "-o", os.devnull]
    trial = subprocess.run(command, input=b'asm("tilerelease");', capture_output=True, check=False)
    return sys.platform == "linux" and trial.returncode == 0


is_wanted = sys.platform != "win32" and os.environ.get("BLOCKDRAFT_NO_ENGINE", "") in ("", "0")
if is_wanted and (compiler := find_compiler()):
    os.environ["CXX"] = compiler
    amx_flags = ["-DCAN_ASSEMBLE_AMX"] if can_assemble_amx(compiler) else []
    engine = Extension(
        "blockdraft.engines.native._kernels",
        [*map(str, sorted(KERNELS.glob("*.cpp")))],
        depends=[*map(str, KERNELS.glob("*.h"))],
        include_dirs=[str(NANOBIND / part) for part in ("include", "src", "ext/robin_map/include")],
        define_macros=[("Py_LIMITED_API", "0x030C0000")] if STABLE_ABI else [],
        py_limited_api=STABLE_ABI,
        extra_compile_args=[*COMPILE_FLAGS, *PLATFORM_FLAGS, *amx_flags],
        extra_link_args=["-pthread", *PLATFORM_FLAGS],
    )
    options = {"bdist_wheel": {"py_limited_api": "cp312"}} if STABLE_ABI else {}
    setup(ext_modules=[engine], cmdclass={"build_ext": BuildEngine}, options=options)
else:
    setup()
