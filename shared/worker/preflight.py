"""Chooses the device, after checking that the machine can run on it. Call it before anything is downloaded.

Each problem is a sentence that says what is wrong and what to do. With `--device auto` it is a warning and the CPU is
used; with `--device cuda` it is an error.
"""

import re
import sys
from pathlib import Path

from kvrelay.shared.errors import StartupError
from kvrelay.shared.runtime.logs import Logger
from kvrelay.shared.worker import machine
from kvrelay.shared.worker.machine import Driver, Gpu, TorchBuild, Version
from kvrelay.shared.worker.settings import WorkerSettings

log = Logger(__name__)

_LOWEST_CAPABILITY = (7, 5)  # CUDA 13, which torch's default build uses, has nothing older.
_LOWEST_TRITON_CAPABILITY = (8, 0)  # Below this, Triton compiles without tensor cores and promises nothing.
_BLACKWELL = (10, 0)  # From here on, torch's CUDA 12.6 build has no kernels.


def choose_device(settings: WorkerSettings) -> str:
    """`cpu` or `cuda:N`, for one worker."""
    gpus = usable_gpus(settings.device)
    return f"cuda:{gpus[0].index}" if gpus else "cpu"


def usable_gpus(device: str) -> list[Gpu]:
    """The GPUs that `--device` offers and that can run kvrelay; for `cuda:N`, from that one on. Empty for the CPU."""
    if not (match := re.fullmatch(r"auto|cpu|cuda(?::(\d+))?", device)):
        raise StartupError(f"--device: expected auto, cpu, cuda or cuda:N, got {device!r}")
    if device == "cpu":
        return []
    driver = machine.read_driver()
    if device == "auto" and not (driver and (driver.gpus or driver.error)):
        return []  # A machine without a GPU has nothing to fix.
    try:
        return _checked_gpus(driver, first=int(match[1]) if match[1] else None)
    except StartupError as problem:
        if device != "auto":
            raise StartupError(f"--device {device}: {problem}") from None
        log.warning(f"using the CPU, because {problem}")
        return []


def _checked_gpus(driver: Driver | None, first: int | None) -> list[Gpu]:
    """Raises StartupError if no GPU can be used, or if `first` cannot."""
    if driver is None:
        raise StartupError("no NVIDIA driver is installed; install one, or in a container pass `--gpus all`")
    if driver.error:
        raise StartupError(
            f"the NVIDIA driver does not start (CUDA error {driver.error}); "
            "check `nvidia-smi`, and reboot if the driver was just updated"
        )
    if not (offered := driver.gpus[first:]):
        raise StartupError(f"{len(driver.gpus)} CUDA devices are visible; check `nvidia-smi` and CUDA_VISIBLE_DEVICES")
    build = machine.read_torch_build()
    problems = {gpu: problem for gpu in offered if (problem := _gpu_problem(gpu, driver, build))}
    usable = [gpu for gpu in offered if gpu not in problems]
    if not usable or (first is not None and offered[0] in problems):
        raise StartupError(problems[offered[0]])
    if problem := _compiler_problem():
        raise StartupError(problem)
    if first is None:
        for gpu, problem in problems.items():
            log.warning(f"leaving out cuda:{gpu.index}, because {problem}")
    if usable[0].capability < _LOWEST_TRITON_CAPABILITY:
        log.warning("Triton does not support GPUs before Ampere: kernels are slow, or fail", gpu=usable[0].product)
    return usable


def _gpu_problem(gpu: Gpu, driver: Driver, build: TorchBuild) -> str | None:
    card = f"the {gpu.product} (compute capability {_dotted(gpu.capability)})"
    if gpu.capability < _LOWEST_CAPABILITY:
        return f"{card} is older than the {_dotted(_LOWEST_CAPABILITY)} that kvrelay needs; use --device cpu"
    if build.cuda is None:
        problem = f"torch {build.version} is built without CUDA"
    elif driver.cuda[0] < build.cuda[0]:  # A driver runs any minor version of its own major one.
        problem = (
            f"torch {build.version} needs a driver for CUDA {build.cuda[0]}, "
            f"and this one is for CUDA {_dotted(driver.cuda)}"
        )
    elif not _has_kernels(build, gpu.capability):
        problem = f"torch {build.version} has no kernels for {card}"
    elif not build.has_triton:
        problem = f"torch {build.version} was installed without Triton"
    else:
        return None
    return f"{problem}; {_torch_advice(gpu, driver)}"


def _has_kernels(build: TorchBuild, capability: Version) -> bool:
    """A cubin runs on later GPUs of its own major version, and PTX on all later ones."""
    if not (build.cubins or build.ptx):
        return True
    has_cubin = any(target[0] == capability[0] and target <= capability for target in build.cubins)
    return has_cubin or any(target <= capability for target in build.ptx)


def _torch_advice(gpu: Gpu, driver: Driver) -> str:
    def install(build: str) -> str:
        return f"run `pip install --force-reinstall torch --index-url https://download.pytorch.org/whl/{build}`"

    if driver.cuda >= (13, 0):
        return install("cu130")
    update = "update the NVIDIA driver to 580 or later and use torch's default build"
    if driver.cuda < (12, 0):
        return update
    return f"{install('cu129' if gpu.capability >= _BLACKWELL else 'cu126')}, or {update}"


def _compiler_problem() -> str | None:
    if (compiler := machine.find_compiler()) is None:
        return (
            "Triton needs a C compiler, and there is none; "
            "install gcc (`apt install build-essential`, `dnf install gcc`), or name one in CC"
        )
    headers = machine.python_headers()
    if (error := machine.compile_error(compiler, headers)) is None:
        return None
    if not Path(headers, "Python.h").exists():
        python = f"python{sys.version_info.major}.{sys.version_info.minor}"
        return (
            f"Triton needs Python's headers, and {headers} has no Python.h; "
            f"install them (`apt install {python}-dev`, `dnf install {python}-devel`)"
        )
    return (
        f"Triton needs a working C compiler, and {compiler} fails ({error}); "
        "install the C library's headers (`apt install build-essential`), or name another compiler in CC"
    )


def _dotted(version: Version) -> str:
    return f"{version[0]}.{version[1]}"
