from pathlib import Path

import pytest

from kvrelay.launcher.shares import divide
from kvrelay.shared.models.config import load_config
from kvrelay.shared.worker.machine import Gpu
from kvrelay.shared.worker.settings import WorkerSettings

LLAMA_8B = load_config(Path(__file__).parents[3] / "benchmarks/shapes/llama-3.1-8b")
GPUS = [Gpu(index, "H100", (9, 0), 80 << 30) for index in range(2)]


@pytest.fixture(autouse=True)
def visible_devices(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3, GPU-1f")


def shares(roles, gpus=(), cores=8, **settings):
    return divide(WorkerSettings(**settings), LLAMA_8B, roles.split(), list(gpus), cores)


def placements(*args, **settings):
    return [(s.environment["CUDA_VISIBLE_DEVICES"], s.settings["memory_fraction"]) for s in shares(*args, **settings)]


def test_each_worker_gets_a_gpu_of_its_own_while_there_are_enough():
    assert placements("decode prefill", GPUS) == [("3", 0.95), ("GPU-1f", 0.95)]
    assert placements("decode decode decode", GPUS) == [("3", 0.45), ("GPU-1f", 0.95), ("3", 0.45)]


def test_on_a_shared_gpu_both_hold_the_weights_and_decode_gets_most_of_the_rest():
    (_, decode), (_, prefill) = placements("decode prefill", GPUS[:1])
    assert decode + prefill == pytest.approx(0.9, abs=1e-3)
    assert 20 < prefill * 80 < 30


@pytest.mark.parametrize(("given", "each"), [(0.3, 0.3), (0.8, 0.45), (0.96, 0.48)])
def test_a_given_fraction_is_each_workers_as_far_as_it_fits(given, each):
    assert placements("decode prefill", GPUS, device="cuda:1", memory_fraction=given) == [("GPU-1f", each)] * 2


def test_workers_do_not_look_for_a_gpu_again_once_the_launcher_has_chosen_the_cpu():
    assert [share.settings["device"] for share in shares("decode prefill", device="auto")] == ["cpu", "cpu"]


def test_each_role_gets_all_the_cores_and_only_workers_that_share_them_spin_less():
    assert [share.settings["threads"] for share in shares("decode decode prefill")] == [4, 4, 8]
    assert all("GOMP_SPINCOUNT" in share.environment for share in shares("decode prefill"))
    assert not any(share.environment for share in shares("decode") + shares("decode prefill", threads=4))
