import importlib.metadata

import pytest

from tests.support.checkout import REPOSITORY
from tools import install_torch
from tools.install_torch import CPU_INDEX, CUDA_BUILDS, Gpu, choose_index, has_own_sources, lacks_wheels


@pytest.fixture
def nvidia_smi(tmp_path, monkeypatch):
    """Puts an nvidia-smi on the path that prints the given text."""

    def fake(listing, status=0):
        program = tmp_path / "nvidia-smi"
        program.write_text(f"#!/bin/sh\necho '{listing}'\nexit {status}\n")
        program.chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(install_torch.platform, "machine", lambda: "x86_64")
    return fake


@pytest.mark.parametrize(
    ("listing", "build", "warning"),
    [
        pytest.param("580.65.06, 9.0", "default", "", id="H100 on 580"),
        pytest.param("570.133.20, 9.0", "cu126", "", id="H100 on 570"),
        pytest.param("535.183.01, 8.9", "cu126", "", id="RTX 4090 on 535"),
        pytest.param("580.65.06, 7.5", "default", "", id="T4 on 580"),
        pytest.param("580.65.06, 7.0", "cpu", "needs compute capability 7.5", id="V100 on 580"),
        pytest.param("581.29, 12.0", "default", "", id="RTX 5090 on Windows's 581"),
        pytest.param("570.133.20, 12.0", "cu129", "move to driver 580", id="RTX 5090 on 570"),
        pytest.param("580.65.06, 10.3", "default", "", id="B300 on 580"),
        pytest.param("570.86.10, 8.9\n570.86.10, 12.0", "cu129", "GPU 1", id="RTX 4090 and 5090 on 570"),
        pytest.param("580.65.06, 12.0\n580.65.06, 7.0", "default", "GPU 1 (compute capability 7.0", id="5090 and V100"),
        pytest.param("600.10, 9.0\n600.10, 13.0", "default", "not run on GPU 1", id="H100 and a newer card"),
        pytest.param("515.65.01, 8.0", "cpu", "capability 8.0, driver 515", id="A100 on 515"),
        pytest.param("600.10, 13.0", "cpu", "No build of torch", id="a card newer than torch"),
        pytest.param("540.4.0, [N/A]", "cpu", "", id="no capability"),
    ],
)
def test_the_build_suits_the_cards_and_the_driver(nvidia_smi, capsys, listing, build, warning):
    nvidia_smi(listing)
    assert install_torch.main(["--print"]) == 0
    printed = capsys.readouterr()
    index = "default" if build == "default" else f"https://download.pytorch.org/whl/{build}"
    assert printed.out == f"TORCH_INDEX={index}\n"
    assert warning in printed.err if warning else printed.err == ""


def test_without_a_working_driver_there_is_no_gpu(nvidia_smi):
    assert install_torch.find_gpus() == []
    nvidia_smi("NVIDIA-SMI has failed", status=9)
    assert install_torch.find_gpus() == []
    assert choose_index([], "x86_64") == CPU_INDEX


def test_arm_has_fewer_kernels():
    t4 = [Gpu(driver=580, capability=75)]
    assert (choose_index(t4, "x86_64"), choose_index(t4, "aarch64")) == ("default", CPU_INDEX)


def test_the_builds_are_those_of_the_pinned_torch():
    version = importlib.metadata.version("torch").partition("+")[0]
    if f"\ntorch=={version}\n" not in (REPOSITORY / "constraints.txt").read_text():
        pytest.skip(f"torch {version} is not the pinned version")
    from torch.cuda import PYTORCH_RELEASES_CODE_CC

    for build in CUDA_BUILDS:
        assert build.capabilities == PYTORCH_RELEASES_CODE_CC[build.cuda]


def test_a_mirror_or_a_folder_of_wheels_is_a_source_of_its_own():
    assert has_own_sources("global.index-url='https://mirror.example/simple'")
    assert has_own_sources(":env:.find-links='/wheels'")
    assert not has_own_sources("global.extra-index-url='https://wheels.example/simple'")
    assert not has_own_sources("")


def test_platforms_without_wheels_are_known():
    assert not lacks_wheels("Darwin", "arm64", "23.1.0", ("", ""))
    assert not lacks_wheels("Linux", "aarch64", "6.8.0", ("glibc", "2.39"))
    assert lacks_wheels("Darwin", "x86_64", "24.0.0", ("", ""))
    assert lacks_wheels("Darwin", "arm64", "22.6.0", ("", ""))
    assert lacks_wheels("Linux", "x86_64", "4.18.0", ("glibc", "2.28"))
    assert lacks_wheels("Linux", "x86_64", "6.8.0", ("", ""))


@pytest.mark.parametrize(
    ("system", "own_sources", "arguments", "asked", "status"),
    [
        ("Linux", False, [], [CPU_INDEX], 0),
        ("Linux", True, [], [], 0),
        ("Linux", True, [CPU_INDEX], [CPU_INDEX], 1),
        ("Linux", False, ["default"], [], 0),
        ("Darwin", False, [], [], 0),
    ],
)
def test_a_failing_index_is_an_error_only_if_it_was_given(monkeypatch, system, own_sources, arguments, asked, status):
    indexes = []
    monkeypatch.setattr(install_torch.platform, "system", lambda: system)
    monkeypatch.setattr(install_torch, "find_gpus", list)
    monkeypatch.setattr(install_torch, "has_own_sources", lambda _: own_sources)
    monkeypatch.setattr(install_torch, "install_from", indexes.append)  # It returns None, which is a failure.
    assert (install_torch.main(arguments), indexes) == (status, asked)
