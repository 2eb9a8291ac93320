"""Installs the build of torch that suits this machine, before `make` installs the rest. It needs only pip.

On Linux the default build brings gigabytes of CUDA 13, which is of no use without a GPU or with an older driver.
"""

import platform
import re
import subprocess
import sys
from pathlib import Path

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
CUDA_12_INDEX = "https://download.pytorch.org/whl/cu126"
_CUDA_13_DRIVER = 580
_PIP = [sys.executable, "-m", "pip"]
_CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"


def lacks_wheels(system: str, machine: str, release: str, libc: tuple[str, str]) -> bool:
    """Whether torch or llguidance has none here. pip would say so only by listing the versions that it could use."""

    def version(text: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", text)[:2]))

    if system == "Darwin":
        return machine != "arm64" or version(release) < (23,)  # macOS 14
    return libc[0] != "glibc" or version(libc[1]) < (2, 31)


def nvidia_driver() -> int | None:
    """Its major version, if there is a GPU."""
    try:
        command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
        return int(subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL).partition(".")[0])
    except (OSError, ValueError, subprocess.CalledProcessError):
        return None


def choose_index(system: str, driver: int | None, pip_config: str) -> str | None:
    """None leaves torch to pip's own sources."""
    if system != "Linux" or (driver or 0) >= _CUDA_13_DRIVER:
        return None
    index = CUDA_12_INDEX if driver else CPU_INDEX
    if re.search(r"\.(index-url|find-links|no-index)=", pip_config):  # whoever set these wants no other source
        print(f"torch comes from pip's own sources. This machine's build is at TORCH_INDEX={index}")
        return None
    return index


def install_from(index: str) -> bool:
    print(f"Installing torch from {index}", flush=True)
    command = [*_PIP, "install", "-c", str(_CONSTRAINTS), "--no-deps", "--retries", "2", "--index-url", index, "torch"]
    return subprocess.run(command).returncode == 0


def main(given_index: str = "") -> int:
    if lacks_wheels(platform.system(), platform.machine(), platform.release(), platform.libc_ver()):
        print(
            "kvrelay's dependencies have wheels for Linux with glibc 2.31 or later, and for macOS 14 or later with a"
            " Python for Apple silicon. This is neither: if what follows fails, use `docker compose up`.",
            file=sys.stderr,
        )
    if given_index:
        return 0 if install_from(given_index) else 1
    pip_config = subprocess.check_output([*_PIP, "config", "list"], text=True)
    index = choose_index(platform.system(), nvidia_driver(), pip_config)
    if index and not install_from(index):
        print("That failed, so torch's default build follows. It runs on the CPU too.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
