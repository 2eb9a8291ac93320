"""Installs the build of torch that suits this machine, before `make` installs the rest. It needs only pip.

On Linux the default build brings gigabytes of CUDA libraries, which a machine without a GPU should not wait for.
"""

import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

CPU_INDEX = "https://download.pytorch.org/whl/cpu"
_PIP = [sys.executable, "-m", "pip"]
_CONSTRAINTS = Path(__file__).parents[1] / "constraints.txt"


def lacks_wheels(system: str, machine: str, release: str, libc: tuple[str, str]) -> bool:
    """Whether torch or llguidance has none here. pip would say so only by listing the versions that it could use."""

    def version(text: str) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", text)[:2]))

    if system == "Darwin":
        return machine != "arm64" or version(release) < (23,)  # macOS 14
    return libc[0] != "glibc" or version(libc[1]) < (2, 31)


def choose_index(system: str, has_gpu: bool, pip_config: str) -> str | None:
    """None leaves torch to pip's own sources."""
    if system != "Linux" or has_gpu:
        return None
    if re.search(r"\.(index-url|find-links|no-index)=", pip_config):  # whoever set these wants no other source
        print(f"If pip's sources have only torch's CUDA build, `make TORCH_INDEX={CPU_INDEX} …` is much smaller.")
        return None
    return CPU_INDEX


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
    has_gpu = bool(shutil.which("nvidia-smi")) or os.path.exists("/dev/nvidiactl")
    index = choose_index(platform.system(), has_gpu, subprocess.check_output([*_PIP, "config", "list"], text=True))
    if index and not install_from(index):
        print("That failed, so torch's default build follows. It is larger, and runs on the CPU too.", file=sys.stderr)
    return 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
