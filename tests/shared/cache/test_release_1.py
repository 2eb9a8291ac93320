"""`release_1/` holds a very small model, and the folder that the first release's file backend filled from PROMPT.
`release_1_windows/` holds the same for a Gemma 3 and a Mistral with windows of 6 tokens, from LONG_PROMPT.

Users have such folders, so these files must never be made anew: a release that fails here loses their caches.
"""

import shutil
from pathlib import Path

import pytest
import torch
from prometheus_client import CollectorRegistry

from kvrelay.services.cache_store.backends import BackendUrl
from kvrelay.services.cache_store.backends.base import ENVELOPE
from kvrelay.services.tokenizer.auth import tenant_salt
from kvrelay.shared.engine.scheduling.sequence import Sequence
from kvrelay.shared.request import Prompt, Request, SamplingParams, TokenSources
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.startup import load_engine
from tests.support.models import reference_logprobs
from tests.support.programs import wait_until
from tests.support.redis import RedisServer
from tests.support.store import running_store

STORED = Path(__file__).parent / "release_1"
PROMPT = [3, 1, 4, 15, 9, 2, 6, 5, 8]
WITH_WINDOWS = Path(__file__).parent / "release_1_windows"
LONG_PROMPT = [*PROMPT, 9, 7, 9, 3, 2, 3, 8, 4, 6, 2, 6, 4, 3, 3, 8, 3]


def page_files(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.page")}


def first_output(store, kv_cache_dtype="auto", model=STORED / "model", prompt=PROMPT):
    settings = WorkerSettings(
        model=str(model),
        store=store.address,
        device="cpu",
        page_size=4,
        kv_cache_tokens=64,
        kv_cache_dtype=kv_cache_dtype,
        prefetch_policy="wait_complete",
    )
    with torch.enable_grad():  # an engine turns it off for its thread
        loaded, outputs = load_engine(settings, "decode", Dialer(), CollectorRegistry()), []
        wait_until(lambda: loaded.store.available, "the store")
        request = Request("r", Prompt(prompt, tenant_salt("", "")), SamplingParams(max_tokens=1, logprobs=16))
        loaded.engine.add(Sequence(request, loaded.key_space, 4, outputs.extend))
        while not outputs or not loaded.offloader.writer.is_idle:
            loaded.engine.turn()
    loaded.store.close()
    return outputs[0][1]


def test_its_pages_hit_and_mean_what_they_meant(tmp_path):
    shutil.copytree(STORED / "pages", tmp_path / "pages")
    expected = reference_logprobs(STORED / "model", PROMPT)[-1].tolist()
    with running_store(tmp_path) as store:
        for kv_cache_dtype, tolerance in (("auto", 1e-4), ("fp8", 0.6)):
            output = first_output(store, kv_cache_dtype)
            assert output.sources == TokenSources(backend=8, computed=1)
            assert [logprob for _, logprob in sorted(output.logprobs[0].top)] == pytest.approx(expected, abs=tolerance)
        assert store.client().info.backend_id == (STORED / "pages" / "kvrelay.ledger").read_bytes()[:16].hex()


@pytest.mark.parametrize("family", ["gemma3", "mistral"])
def test_its_pages_of_sliding_layers_hit_at_every_edge_and_can_be_built_on(tmp_path, family):
    shutil.copytree(WITH_WINDOWS / family / "pages", tmp_path / "pages")
    model, longer = WITH_WINDOWS / family / "model", [*LONG_PROMPT, *PROMPT]
    with running_store(tmp_path) as store:
        for prompt, num_cached in ((LONG_PROMPT[:10], 8), (LONG_PROMPT, 24), (longer, 24), (longer, 32)):
            output = first_output(store, model=model, prompt=prompt)
            assert output.sources.memory + output.sources.backend == num_cached
            expected = reference_logprobs(model, prompt)[-1].tolist()
            assert [logprob for _, logprob in sorted(output.logprobs[0].top)] == pytest.approx(expected, abs=1e-4)
    assert page_files(WITH_WINDOWS / family / "pages").items() <= page_files(tmp_path / "pages").items()


def copy_pages(tmp_path, url):
    source = BackendUrl(shutil.copytree(STORED / "pages", tmp_path / "source").as_uri()).open(1 << 20)
    target = BackendUrl(url).open(1 << 20)
    for path, data in page_files(STORED / "pages").items():
        assert target.set(source.get([bytes.fromhex(path.stem)], [memoryview(bytearray(len(data) - ENVELOPE.size))]))


def test_the_file_backend_writes_the_same_files(tmp_path):
    copy_pages(tmp_path, (tmp_path / "target").as_uri())
    assert page_files(tmp_path / "target") == page_files(STORED / "pages") != {}
    ledgers = [(folder / "kvrelay.ledger").read_bytes() for folder in (tmp_path / "target", STORED / "pages")]
    assert ledgers[0][16:] == ledgers[1][16:]


def test_redis_holds_the_same_bytes_under_the_same_names(tmp_path):
    with RedisServer(tmp_path) as redis:
        copy_pages(tmp_path, redis.url)
        values = {name.decode(): redis.client.get(name) for name in redis.page_names()}
    assert values == {f"kvrelay:page:{path.stem}": data for path, data in page_files(STORED / "pages").items()}
