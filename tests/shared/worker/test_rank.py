from kvrelay.shared.models.config import load_config
from kvrelay.shared.worker.ranks import rank
from kvrelay.shared.worker.settings import WorkerSettings
from tests.support.models import tiny_model


def test_a_rank_on_the_cpu_keeps_freed_blocks_only_once_it_has_loaded(monkeypatch):
    events, folder = [], tiny_model("llama")
    monkeypatch.setattr(rank.torch, "set_grad_enabled", lambda mode: None)  # It would outlast the test.
    monkeypatch.setattr(rank, "load_decoder", lambda *args, **options: events.append("loaded"))
    monkeypatch.setattr(rank, "keep_freed_blocks", lambda: events.append("keeps"))
    settings = WorkerSettings(model=str(folder), device="cpu", dtype="float32")
    rank.load_weights(settings, folder, load_config(folder), rank.NoPeers())
    assert events == ["loaded", "keeps"]
