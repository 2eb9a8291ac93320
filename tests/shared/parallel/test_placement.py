"""Which devices and how much memory the ranks get. The GPUs are made up."""

from types import SimpleNamespace

import pytest
import torch

from kvrelay.launcher.shares import divide
from kvrelay.shared.cache.groups import CacheLayout, EveryPage, LayerCache
from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.runtime.memory import HostMemory
from kvrelay.shared.worker import sizing
from kvrelay.shared.worker.machine import Gpu
from kvrelay.shared.worker.settings import WorkerSettings
from tests.support.models import tiny_model


def shares(num_gpus, roles=("decode", "prefill"), **settings):
    gpus = [Gpu(number, "H100", (9, 0), 80 << 30) for number in range(num_gpus)]
    return divide(WorkerSettings(**settings), load_config(tiny_model()), list(roles), gpus, 8)


@pytest.mark.parametrize(
    ("num_gpus", "device", "teams", "total_share"),
    [(4, "auto", ["0,1", "2,3"], 2 * 0.95), (3, "cuda", ["0,1", "0,1"], 0.9), (8, "cuda:5", ["5,6", "5,6"], 0.9)],
)
def test_the_launcher_gives_each_worker_a_team_of_gpus(num_gpus, device, teams, total_share):
    found = shares(num_gpus, tp_size=2, device=device)
    assert [share.environment["CUDA_VISIBLE_DEVICES"] for share in found] == teams
    assert sum(share.settings["memory_fraction"] for share in found) == pytest.approx(total_share, abs=1e-3)


@pytest.mark.parametrize(("num_gpus", "device"), [(1, "auto"), (4, "cuda:3")])
def test_the_launcher_refuses_too_few_gpus(num_gpus, device):
    with pytest.raises(StartupError, match="--tp-size 2 needs 2 GPUs"):
        shares(num_gpus, tp_size=2, device=device)


@pytest.mark.parametrize(
    ("size", "first", "message"),
    [(4, 0, "6 KV heads; use one of 1, 2, 3, 6, 12"), (2, 2, "needs 2 GPUs from cuda:2"), (3, 0, "GPUs of one kind")],
)
def test_a_worker_refuses_ranks_that_cannot_work(monkeypatch, size, first, message):
    gpus = [SimpleNamespace(name="GPU", major=9, minor=0, multi_processor_count=count) for count in (132, 132, 114)]
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    config = load_config(tiny_model())
    sizing.resolve_settings(WorkerSettings(tp_size=2, dtype="float16"), config, torch.device("cuda", 0))
    with pytest.raises(StartupError, match=message):
        sizing.resolve_settings(WorkerSettings(tp_size=size, dtype="float16"), config, torch.device("cuda", first))


def test_ranks_on_the_cpu_together_take_the_memory_of_one(monkeypatch):
    monkeypatch.setattr(sizing, "host_memory", lambda: HostMemory(12 << 30, 12 << 30))
    layout = CacheLayout([LayerCache(EveryPage(), 6, 128)] * 16, "float32", 64)  # 6 MiB a page
    pages = [sizing.pool_slabs(WorkerSettings(tp_size=n), torch.device("cpu"), layout, 0) for n in (1, 2, 3)]
    assert pages == [512] * 3
