"""Installs the build of torch that suits this machine, before `make` installs the rest. It needs only pip.

On Linux the default build brings gigabytes of CUDA 13, which is of no use without a GPU that kvrelay can run on, or
with a driver older than 580.
"""

from __future__ import annotations  # Compose's users run `--print` with whichever Python they have.

import argparse
import platform
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

DEFAULT_INDEX = "default"  # As in the Dockerfile, this stands for pip's own index.
CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_CUDA_12_DRIVER = 525
_CUDA_13_DRIVER = 580
_LOWEST_CAPABILITY = 75  # Workers refuse an older card, such as a V100, whichever build they have.
_BLACKWELL = 100
_PIP = [sys.executable, "-m", "pip"]
_CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"


@dataclass(frozen=True)
class Gpu:
    driver: int  # The driver's major version.
    capability: int  # The compute capability as torch writes it: 86 is 8.6.


@dataclass(frozen=True)
class CudaBuild:
    """One of torch's builds. It holds machine code for the listed capabilities, and no PTX for any other."""

    cuda: str
    index: str
    oldest_driver: int
    capabilities: dict[str, set[int]]  # The key is the host's architecture.

    def runs_on(self, gpu: Gpu, machine: str) -> bool:
        """Machine code also runs on the later minor versions of its capability."""
        has_kernels = any(
            built // 10 == gpu.capability // 10 and built <= gpu.capability
            for built in self.capabilities.get(machine, ())
        )
        return has_kernels and gpu.driver >= self.oldest_driver and gpu.capability >= _LOWEST_CAPABILITY


# The builds of the version in constraints.txt, the preferred first. A test compares them with torch's own table.
CUDA_BUILDS = (
    CudaBuild(
        cuda="13.0",
        index=DEFAULT_INDEX,
        oldest_driver=_CUDA_13_DRIVER,
        capabilities={"x86_64": {75, 80, 86, 90, 100, 120}, "aarch64": {80, 90, 100, 110, 120}},
    ),
    CudaBuild(
        cuda="12.6",
        index="https://download.pytorch.org/whl/cu126",
        oldest_driver=_CUDA_12_DRIVER,
        capabilities={"x86_64": {50, 60, 70, 75, 80, 86, 90}, "aarch64": {80, 90}},
    ),
    CudaBuild(
        cuda="12.9",
        index="https://download.pytorch.org/whl/cu129",
        oldest_driver=_CUDA_12_DRIVER,
        capabilities={"x86_64": {75, 80, 86, 90, 100, 120}, "aarch64": {80, 90, 100, 120}},
    ),
)


def lacks_wheels(system: str, machine: str, release: str, libc: tuple[str, str]) -> bool:
    """Whether torch or llguidance has none here. pip would say so only by listing the versions that it could use."""

    def version(text: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", text)[:2]))

    if system == "Darwin":
        return machine != "arm64" or version(release) < (23,)  # Darwin 23 is macOS 14.
    return libc[0] != "glibc" or version(libc[1]) < (2, 31)


def find_gpus() -> list[Gpu]:
    """A driver that is too old to report capabilities is too old for every build, so its cards are left out."""
    command = ["nvidia-smi", "--query-gpu=driver_version,compute_cap", "--format=csv,noheader"]
    try:
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.SubprocessError):
        return []
    rows = re.findall(r"^(\d+)[.\d]*, *(\d+)\.(\d)\s*$", listing, re.MULTILINE)
    return [Gpu(driver=int(driver), capability=int(major + minor)) for driver, major, minor in rows]


def choose_index(gpus: list[Gpu], machine: str) -> str:
    """The index of the Linux build that runs on the most cards. It warns of the cards that will have trouble."""
    build = max(CUDA_BUILDS, key=lambda build: sum(build.runs_on(gpu, machine) for gpu in gpus))
    usable = [gpu for gpu in gpus if build.runs_on(gpu, machine)]
    for number, gpu in enumerate(gpus):
        card = f"GPU {number} (compute capability {gpu.capability / 10}, driver {gpu.driver})"
        if gpu.capability < _LOWEST_CAPABILITY:
            _warn(f"{card} is left out: kvrelay needs compute capability {_LOWEST_CAPABILITY / 10} or later.")
        elif not usable:
            _warn(f"No build of torch runs on {card}, so the CPU build is chosen.")
        elif gpu not in usable:
            _warn(f"The chosen build of torch, for CUDA {build.cuda}, does not run on {card}.")
        elif gpu.capability >= _BLACKWELL and gpu.driver < _CUDA_13_DRIVER:
            _warn(f"Triton compiles for {card} with CUDA 13. If its kernels do not load, move to driver 580 or later.")
    return build.index if usable else CPU_INDEX


def has_own_sources(pip_config: str) -> bool:
    """Whether pip is set to a mirror or a folder of wheels. Whoever set that wants no other source."""
    return bool(re.search(r"\.(index-url|find-links|no-index)=", pip_config))


def install_from(index: str) -> bool:
    print(f"Installing torch from {index}", flush=True)
    command = [*_PIP, "install", "-c", str(_CONSTRAINTS), "--no-deps", "--retries", "2", "--index-url", index, "torch"]
    return subprocess.run(command).returncode == 0


def install(given_index: str | None) -> int:
    """Returns the exit status. The default build is left to the `pip install` that follows."""
    if lacks_wheels(platform.system(), platform.machine(), platform.release(), platform.libc_ver()):
        _warn(
            "kvrelay's dependencies have wheels for Linux with glibc 2.31 or later, and for macOS 14 or later with a"
            " Python for Apple silicon. This is neither: if what follows fails, use `docker compose up`."
        )
    if given_index:
        return 0 if given_index == DEFAULT_INDEX or install_from(given_index) else 1
    if platform.system() != "Linux":
        return 0
    index = choose_index(find_gpus(), platform.machine())
    if index == DEFAULT_INDEX:
        return 0
    if has_own_sources(subprocess.check_output([*_PIP, "config", "list"], text=True)):
        print(f"torch comes from pip's own sources. This machine's build is at TORCH_INDEX={index}")
    elif not install_from(index):
        _warn("That failed, so torch's default build follows. It runs on the CPU too.")
    return 0


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("index", nargs="?", help="the index to install from, in place of the one that suits")
    parser.add_argument("--print", action="store_true", help="install nothing, and print the line for Compose's .env")
    options = parser.parse_args(arguments)
    if options.print:
        machine = platform.machine().replace("AMD64", "x86_64")  # Windows has its own name for it.
        print(f"TORCH_INDEX={choose_index(find_gpus(), machine)}")
        return 0
    return install(options.index)


def _warn(message: str) -> None:
    print(message, file=sys.stderr)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
