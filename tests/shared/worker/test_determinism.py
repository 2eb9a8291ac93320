"""`--deterministic` on the CPU: the same bits, what it refuses, and its keys."""

import contextlib
import dataclasses

import pytest
import torch

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.deterministic import cpu
from kvrelay.shared.models.config import load_config
from kvrelay.shared.role import Role
from kvrelay.shared.worker import determinism
from kvrelay.shared.worker.settings import WorkerSettings
from tests.support.determinism import CONDITIONS, Sizes, Worker, count_differences
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, load, random_tokens, worst_error
from tests.support.store import running_store

SIZES = Sizes(prompt_lengths=[5, 8, 6, 21], max_tokens=9, page_size=4, chunk_tokens=7)


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with running_store(tmp_path_factory.mktemp("store")) as running:
        yield running


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), ("qwen3_moe", "bfloat16")])
def test_requests_get_the_same_bits_under_every_condition(store, family, dtype):
    counts = count_differences(
        store, SIZES, model=str(tiny_model(family)), device="cpu", dtype=dtype, deterministic=True
    )
    assert counts == dict.fromkeys(CONDITIONS, 0)


def test_without_the_flag_every_condition_changes_some(store):
    counts = count_differences(store, SIZES, model=str(tiny_model()), device="cpu")
    assert all(counts.values()), counts


@pytest.mark.parametrize(
    ("family", "shape"),
    [
        *((family, {}) for family in ("gemma4", "gemma4_moe", "gpt_oss", "ministral3", "glm4_moe")),
        ("qwen2_moe", {"shared_expert_intermediate_size": 56}),  # Its shared expert runs apart from the others.
    ],
)
def test_other_families_match_transformers_in_the_same_bits_however_they_are_chunked(family, shape):
    folder, [tokens] = tiny_model(family, **shape), random_tokens([70])
    stepper = Stepper(load(folder, kernels=cpu))
    whole = stepper.step([(0, tokens, len(tokens))])
    torch.testing.assert_close(whole, reference_logprobs(folder, tokens), atol=5e-4, rtol=0)
    stepper.reset()
    assert worst_error(stepper.ragged([tokens], chunks=(1, 2, 7)), [whole]) == 0


@pytest.mark.parametrize(
    ("family", "options", "named"),
    [
        ("qwen3_5", {}, "hybrid models"),
        ("deepseek_v3", {}, "latent attention"),
        ("minimax_m2", {}, "norms Q and K over all heads"),
        ("gpt2", {}, "models that transformers runs, such as gpt2"),
        ("llama", {"quantization": "fp8"}, "quantized weights"),
        ("llama", {"tp_size": 2, "max_loras": 1}, "several ranks .*, nor LoRA adapters"),
    ],
)
def test_what_it_does_not_cover_is_refused_by_name(family, options, named):
    with pytest.raises(StartupError, match=f"--deterministic does not cover .*{named}"):
        Worker(Role.DECODE, model=str(tiny_model(family)), device="cpu", deterministic=True, **options)


def test_it_turns_off_what_the_cpu_has_by_default():
    settings = WorkerSettings(deterministic=True, threads=8)
    resolved = determinism.resolve_settings(settings, load_config(tiny_model()), torch.device("cpu"))
    assert resolved == dataclasses.replace(settings, threads=1, max_loras=0)


def test_only_workers_of_one_mode_and_kind_have_the_same_model_digest(monkeypatch):
    """The digest is the root of the page keys, and a front door uses only workers that agree on it."""

    def digest(**options):
        common = {"model": str(tiny_model()), "device": "cpu", "store": "none", "kv_cache_tokens": 256}
        with torch.enable_grad(), contextlib.closing(Worker(Role.DECODE, **common, **options)) as worker:
            return worker.loaded.model_digest

    usual, deterministic = digest(), digest(deterministic=True)
    assert digest(deterministic=True, max_batch_tokens=8) == deterministic != usual
    monkeypatch.setattr(determinism, "__version__", "another release")
    assert digest(deterministic=True) not in (deterministic, usual)
    assert digest() == usual
