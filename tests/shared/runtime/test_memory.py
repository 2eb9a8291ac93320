import psutil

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
