import pytest

from tools import install_torch
from tools.install_torch import CPU_INDEX, CUDA_12_INDEX, choose_index, lacks_wheels


@pytest.mark.parametrize(
    ("system", "driver", "pip_config", "index"),
    [
        ("Linux", None, "", CPU_INDEX),
        ("Linux", None, "global.extra-index-url='https://wheels.example/simple'", CPU_INDEX),
        ("Linux", None, "global.index-url='https://mirror.example/simple'", None),
        ("Linux", None, ":env:.find-links='/wheels'", None),
        ("Linux", 580, "", None),
        ("Linux", 570, "", CUDA_12_INDEX),
        ("Darwin", None, "", None),
    ],
)
def test_the_build_suits_the_driver_unless_pip_has_sources_of_its_own(system, driver, pip_config, index):
    assert choose_index(system, driver, pip_config) == index


def test_platforms_without_wheels_are_known():
    assert not lacks_wheels("Darwin", "arm64", "23.1.0", ("", ""))
    assert not lacks_wheels("Linux", "aarch64", "6.8.0", ("glibc", "2.39"))
    assert lacks_wheels("Darwin", "x86_64", "24.0.0", ("", ""))
    assert lacks_wheels("Darwin", "arm64", "22.6.0", ("", ""))
    assert lacks_wheels("Linux", "x86_64", "4.18.0", ("glibc", "2.28"))
    assert lacks_wheels("Linux", "x86_64", "6.8.0", ("", ""))


def test_a_failing_index_is_an_error_only_if_it_was_asked_for(monkeypatch):
    monkeypatch.setattr(install_torch, "choose_index", lambda *_: CPU_INDEX)
    monkeypatch.setattr(install_torch, "install_from", lambda _: False)
    assert (install_torch.main(), install_torch.main(CPU_INDEX)) == (0, 1)
