"""The checks before a download, on described machines. The compiler and torch's files are this machine's own."""

import dataclasses
import subprocess
from pathlib import Path

import pytest
import torch
from prometheus_client import CollectorRegistry

from kvrelay.cli import main
from kvrelay.launcher import main as launcher
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.worker import machine, sizing, startup
from kvrelay.shared.worker.machine import Driver, Gpu, TorchBuild
from kvrelay.shared.worker.preflight import choose_device, usable_gpus
from kvrelay.shared.worker.settings import WorkerSettings
from tests.support.programs import free_port, require_program

CU130 = TorchBuild("2.11.0+cu130", (13, 0), cubins=((7, 5), (8, 0), (8, 6), (9, 0), (10, 0), (12, 0)))
CU126 = TorchBuild("2.11.0+cu126", (12, 6), cubins=((5, 0), (6, 0), (7, 0), (7, 5), (8, 0), (8, 6), (9, 0)))
CU129 = dataclasses.replace(CU130, version="2.11.0+cu129", cuda=(12, 9))
DRIVER_580, DRIVER_570, DRIVER_470 = (13, 0), (12, 8), (11, 4)
CAPABILITIES = {"V100": (7, 0), "T4": (7, 5), "A100": (8, 0), "RTX 4090": (8, 9), "H100": (9, 0), "RTX 5090": (12, 0)}


def driver(cuda, *products):
    return Driver(cuda, tuple(Gpu(index, name, CAPABILITIES[name], 80 << 30) for index, name in enumerate(products)))


@pytest.fixture
def describe(monkeypatch):
    def describe(driver, build=CU130):
        require_program("gcc")
        monkeypatch.setattr(machine, "read_driver", lambda: driver)
        monkeypatch.setattr(machine, "read_torch_build", lambda: build)

    return describe


def chosen(device):
    return choose_device(WorkerSettings(device=device))


def assert_refused_or_left_for_the_cpu(caplog, words):
    with pytest.raises(StartupError, match=f"^--device cuda: .*{words}") as refusal:
        chosen("cuda")
    assert chosen("auto") == "cpu"
    assert caplog.messages == [str(refusal.value).replace("--device cuda: ", "using the CPU, because ")]


@pytest.mark.parametrize(
    ("found", "build"),
    [
        (driver(DRIVER_580, "H100"), CU130),
        (driver(DRIVER_580, "RTX 4090"), CU130),
        (driver(DRIVER_580, "RTX 5090"), CU130),
        (driver(DRIVER_570, "RTX 5090"), CU129),
        (driver(DRIVER_570, "A100"), CU126),
        (driver(DRIVER_580, "RTX 5090"), dataclasses.replace(CU126, ptx=((9, 0),))),
        (driver(DRIVER_580, "H100"), TorchBuild("a build that lists no targets", (13, 0))),
    ],
)
def test_a_machine_that_fits_gets_its_gpu_without_a_warning(describe, caplog, found, build):
    describe(found, build)
    assert (chosen("auto"), chosen("cuda"), chosen("cpu")) == ("cuda:0", "cuda:0", "cpu")
    assert caplog.messages == []


@pytest.mark.parametrize(
    ("found", "build", "words"),
    [
        (driver(DRIVER_570, "RTX 5090"), CU126, "no kernels for the RTX 5090.*whl/cu129"),
        (driver(DRIVER_580, "RTX 5090"), CU126, "no kernels for the RTX 5090.*whl/cu130"),
        (driver(DRIVER_580, "V100"), CU130, r"V100 \(compute capability 7.0\) is older than the 7.5"),
        (driver(DRIVER_570, "H100"), CU130, "needs a driver for CUDA 13.*whl/cu126.*driver to 580"),
        (driver(DRIVER_470, "A100"), CU126, "is for CUDA 11.4; update the NVIDIA driver"),
        (driver(DRIVER_580, "H100"), TorchBuild("2.11.0+cpu"), "without CUDA.*whl/cu130"),
        (driver(DRIVER_580, "H100"), dataclasses.replace(CU130, has_triton=False), "without Triton"),
        (Driver(DRIVER_580, error=803), CU130, "CUDA error 803.*reboot"),
    ],
)
def test_a_mismatch_says_what_to_do(describe, caplog, found, build, words):
    describe(found, build)
    assert_refused_or_left_for_the_cpu(caplog, words)


@pytest.mark.parametrize(("variable", "value"), [("PATH", "/nowhere"), ("CC", "no-such-compiler")])
def test_a_missing_compiler_is_named(describe, caplog, monkeypatch, variable, value):
    describe(driver(DRIVER_580, "H100"))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setenv(variable, value)
    assert_refused_or_left_for_the_cpu(caplog, "needs a C compiler.*install gcc")


@pytest.mark.parametrize(
    ("header", "words"), [(None, r"has no Python.h.*python3\.\d+-dev"), ("#include <absent.h>", "fails .*absent.h")]
)
def test_missing_headers_are_named(describe, caplog, monkeypatch, tmp_path, header, words):
    describe(driver(DRIVER_580, "H100"))
    monkeypatch.setattr(machine, "python_headers", lambda: str(tmp_path))
    if header:
        (tmp_path / "Python.h").write_text(header)
    assert_refused_or_left_for_the_cpu(caplog, words)


@pytest.mark.parametrize(("found", "words"), [(None, "no NVIDIA driver"), (driver(DRIVER_580), "0 CUDA devices")])
def test_without_a_gpu_auto_is_silent_and_cuda_is_an_error(describe, caplog, found, words):
    describe(found)
    assert (chosen("auto"), caplog.messages) == ("cpu", [])
    with pytest.raises(StartupError, match=words):
        chosen("cuda")


def test_an_old_gpu_beside_new_ones_is_left_out_unless_it_is_asked_for(describe, caplog):
    describe(driver(DRIVER_580, "V100", "H100", "H100"))
    assert [gpu.index for gpu in usable_gpus("auto")] == [1, 2] and "leaving out cuda:0" in caplog.text
    assert chosen("cuda:2") == "cuda:2"
    for device, words in [("cuda:0", "V100"), ("cuda:3", "3 CUDA devices"), ("gpu", "expected auto")]:
        with pytest.raises(StartupError, match=words):
            chosen(device)


def test_turing_is_used_with_a_warning(describe, caplog):
    describe(driver(DRIVER_580, "T4"))
    assert chosen("auto") == "cuda:0" and "before Ampere" in caplog.text


def test_a_worker_and_the_launcher_check_before_they_look_for_the_model(describe, monkeypatch, capsys):
    describe(driver(DRIVER_570, "H100"))
    for process_wide in ("configure_logging", "_on_stop_signal"):
        monkeypatch.setattr(launcher, process_wide, lambda *_: None)
    ports = [f"--port={free_port()}", f"--http-port={free_port()}"]
    for device, words in [("cuda", "needs a driver"), ("auto", "does not exist")]:
        settings = WorkerSettings(model="/absent", device=device)
        with pytest.raises(StartupError, match=words):
            startup.load_engine(settings, "decode", Dialer.from_settings(settings), CollectorRegistry())
        assert main(["up", "--model=/absent", "--device", device, *ports]) == 2
        assert words in capsys.readouterr().err


def test_torchs_build_is_read_as_torch_reports_it():
    build = machine.read_torch_build()
    assert build.version == torch.__version__
    assert (build.cuda and "{}.{}".format(*build.cuda)) == torch.version.cuda
    flags = torch._C._cuda_getArchFlags().split() if build.cuda else []
    assert {f"sm_{major}{minor}" for major, minor in build.cubins} == {flag for flag in flags if "sm_" in flag}


FAKE_DRIVER = """
#include <string.h>
int cuDriverGetVersion(int *version) { *version = 12080; return 0; }
int cuInit(unsigned flags) { return STATUS; }
int cuDeviceGetCount(int *count) { *count = 1; return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int length, int device) { strncpy(name, "NVIDIA L4", length); return 0; }
int cuDeviceGetAttribute(int *value, int which, int device) { *value = which == 75 ? 8 : 9; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = (size_t)24 << 30; return 0; }
"""


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (0, Driver((12, 8), (Gpu(0, "NVIDIA L4", (8, 9), 24 << 30),))),
        (100, Driver((12, 8))),
        (803, Driver((12, 8), error=803)),
    ],
)
def test_the_driver_is_read_through_its_c_interface(tmp_path, status, expected):
    library = str(tmp_path / "libcuda.so")
    assert machine.read_driver(library) is None
    command = [require_program("gcc"), "-shared", "-fPIC", f"-DSTATUS={status}", "-o", library, "-xc", "-"]
    subprocess.run(command, input=FAKE_DRIVER, text=True, check=True)
    assert machine.read_driver(library) == expected


@pytest.mark.gpu
def test_this_machines_gpus_pass_and_are_read_as_torch_reports_them():
    expected = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    found = [(gpu.product, gpu.capability) for gpu in usable_gpus("cuda")]
    assert found == [(gpu.name, (gpu.major, gpu.minor)) for gpu in expected]


@pytest.mark.parametrize(("given", "quota", "threads"), [(None, 2, 2), (None, 64, 32), (8, 2, 8)])
def test_a_worker_keeps_to_its_cpu_quota_unless_told_otherwise(monkeypatch, given, quota, threads):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 32)
    monkeypatch.setattr(sizing, "usable_cores", lambda: quota)
    config = load_config(Path(__file__).parents[3] / "benchmarks/shapes/tiny")
    assert sizing.resolve_settings(WorkerSettings(threads=given), config, torch.device("cpu")).threads == threads
