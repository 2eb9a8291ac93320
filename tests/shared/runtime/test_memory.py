import platform
import subprocess
import sys

import psutil
import pytest

from kvrelay.shared.runtime.memory import HostMemory, host_memory


def measure(folder, cgroup, files):
    for name, text in {"cgroup": cgroup, **files}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")
    return host_memory(folder / "cgroup", folder)


def test_without_cgroups_it_is_the_machine(tmp_path):
    assert host_memory(tmp_path / "none", tmp_path).total_bytes == psutil.virtual_memory().total


def test_an_ancestors_limit_counts_and_file_cache_does_not(tmp_path):
    files = {
        "pod/memory.max": 1000,
        "pod/memory.current": 700,
        "pod/memory.stat": "anon 400\ninactive_file 200\nactive_file 100",
        "pod/app/memory.max": "max",
    }
    assert measure(tmp_path, "0::/pod/app", files) == HostMemory(1000, 600)


def test_version_1_in_a_container_that_sees_only_its_own_group(tmp_path):
    files = {
        "memory/memory.limit_in_bytes": 1000,
        "memory/memory.usage_in_bytes": 1300,
        "memory/memory.stat": "total_inactive_file 100",
    }
    assert measure(tmp_path, "5:cpu:/docker/abc\n4:memory:/docker/abc", files) == HostMemory(1000, 0)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc keeps a heap for each thread")
@pytest.mark.parametrize(("call", "num_heaps"), [("", 2), ("share_one_heap_among_threads()", 1)])
def test_threads_can_share_one_heap(call, num_heaps):
    program = f"""
import ctypes, threading
from kvrelay.shared.runtime.memory import share_one_heap_among_threads
{call}
thread = threading.Thread(target=bytearray, args=(50_000,))
thread.start()
thread.join()
ctypes.CDLL(None).malloc_stats()
"""
    report = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stderr
    assert report.count("Arena ") == num_heaps
