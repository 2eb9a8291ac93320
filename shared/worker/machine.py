"""Reads what a worker on a GPU needs of its machine: the driver, the GPUs, torch's build and a C compiler.

Nothing here imports torch or creates a CUDA context, so that the launcher can afford it too. preflight.py judges it.
"""

import ctypes
import importlib.util
import os
import re
import runpy
import shutil
import subprocess
import sysconfig
import tempfile
from dataclasses import dataclass
from pathlib import Path

Version = tuple[int, int]  # A CUDA version or a compute capability, as (major, minor).

# These are values of the driver API's CUresult and CUdevice_attribute.
_NO_DEVICE = 100
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76


@dataclass(frozen=True)
class Gpu:
    index: int  # The N of `cuda:N`.
    product: str
    capability: Version
    total_bytes: int


@dataclass(frozen=True)
class Driver:
    cuda: Version  # The newest CUDA version that the driver supports.
    gpus: tuple[Gpu, ...] = ()
    error: int = 0  # The CUresult with which the driver failed to start.


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: Version | None = None
    # The capabilities for which it holds machine code, and PTX. Both are empty if the build does not say.
    cubins: tuple[Version, ...] = ()
    ptx: tuple[Version, ...] = ()
    has_triton: bool = True


def read_driver(library: str = "libcuda.so.1") -> Driver | None:
    """The NVIDIA driver, if one is installed, with the GPUs that torch would see, in torch's order."""
    try:
        cuda = ctypes.CDLL(library)
    except OSError:
        return None
    number, count = ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(number))
    version = (number.value // 1000, number.value % 1000 // 10)
    if error := cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return Driver(version, error=0 if error == _NO_DEVICE else error)
    return Driver(version, gpus=tuple(_read_gpu(cuda, index) for index in range(count.value)))


def _read_gpu(cuda: ctypes.CDLL, index: int) -> Gpu:
    device, major, minor, total = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.c_size_t()
    product = ctypes.create_string_buffer(256)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(product, len(product), device)
    cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
    cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    return Gpu(index, product.value.decode(errors="replace"), (major.value, minor.value), total.value)


def read_torch_build() -> TorchBuild:
    """Reads two files that torch's build writes: `version.py`, and the header that records nvcc's flags."""
    spec = importlib.util.find_spec("torch")
    assert spec and spec.origin, "torch is a dependency"
    folder = Path(spec.origin).parent
    about = runpy.run_path(str(folder / "version.py"))
    if not about["cuda"]:
        return TorchBuild(about["__version__"])
    major, minor = about["cuda"].split(".")[:2]
    header = folder / "include/ATen/cuda/CUDAConfig.h"
    flags = header.read_text() if header.is_file() else ""

    def targets(kind: str) -> tuple[Version, ...]:
        return tuple(divmod(int(number), 10) for number in re.findall(rf"code={kind}_(\d+)", flags))

    return TorchBuild(
        version=about["__version__"],
        cuda=(int(major), int(minor)),
        cubins=targets("sm"),
        ptx=targets("compute"),
        has_triton=importlib.util.find_spec("triton") is not None,
    )


def find_compiler() -> str | None:
    """The C compiler that Triton would choose."""
    if "CC" in os.environ:
        return shutil.which(os.environ["CC"])
    return shutil.which("gcc") or shutil.which("clang")


def python_headers() -> str:
    """The folder in which Triton looks for Python.h. Debian's default scheme would name another, under /usr/local."""
    return sysconfig.get_path("include", "posix_prefix")


def compile_error(compiler: str, headers: str) -> str | None:
    """Builds an empty extension module the way Triton builds its launchers. Returns the complaint, if that fails."""
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text("#include <Python.h>\n")
        command = [compiler, str(source), "-shared", "-fPIC", "-o", f"{folder}/probe.so", f"-I{headers}"]
        result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode == 0:
        return None
    return next((line for line in result.stderr.splitlines() if "error" in line), f"status {result.returncode}")
