"""`--deterministic` on the GPU: whole engines in bfloat16, and the kernels in the shapes that those do not reach."""

import random

import pytest
import torch

from tests.support.determinism import CONDITIONS, Sizes, count_differences
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, load, random_tokens
from tests.support.store import running_store

pytest.importorskip("triton")

from kvrelay.shared.kernels.deterministic.cuda import kernels
from tests.support import deterministic_kernels as checks
from tests.support.kernels import ATTENTION_CASES, forbid_compiling_and_waiting

pytestmark = pytest.mark.gpu

# Wide enough for several tilings of each matmul.
WIDE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
MODELS = {
    "dense": ("llama", WIDE | {"head_dim": 128}),
    "experts": ("qwen3_moe", WIDE | {"head_dim": 128, "num_experts": 16, "moe_intermediate_size": 256}),
}
_rng = random.Random(0)
SIZES = Sizes(
    prompt_lengths=[_rng.randint(65, 600 if index % 10 else 3000) for index in range(200)],
    max_tokens=24,
    page_size=64,
    chunk_tokens=203,
)


def differences(name, folder, *, deterministic):
    family, shape = MODELS[name]
    with running_store(folder, "--memory-bytes", "2GiB") as store:
        options = {"model": str(tiny_model(family, **shape)), "device": "cuda", "dtype": "bfloat16"}
        counts = count_differences(store, SIZES, deterministic=deterministic, **options)
    print(f"{name}, deterministic={deterministic}: {counts}")
    return counts


@pytest.mark.parametrize("name", MODELS)
def test_200_requests_get_the_same_bits_under_every_condition(name, tmp_path):
    assert differences(name, tmp_path, deterministic=True) == dict.fromkeys(CONDITIONS, 0)


@pytest.mark.parametrize("name", MODELS)
def test_without_the_flag_every_condition_changes_some(name, tmp_path):
    assert all(differences(name, tmp_path, deterministic=False).values())


@pytest.mark.parametrize("name", MODELS)
def test_steps_are_close_to_transformers_and_neither_compile_nor_wait(name, monkeypatch):
    family, shape = MODELS[name]
    folder, sequences = tiny_model(family, **shape), random_tokens([1, 64, 65, 1100])
    stepper = Stepper(load(folder, "cuda", torch.bfloat16, kernels=kernels), page_size=64, max_batch_tokens=2048)
    stepper.forward.warm_up()
    forbid_compiling_and_waiting(stepper, monkeypatch)
    references = [reference_logprobs(folder, tokens) for tokens in sequences]
    results = stepper.ragged(sequences, chunks=(1, 5, 64, 600))
    errors = torch.stack([(found - references[row][at]).abs().mean() for (row, at), found in results.items()])
    # In bfloat16, for logprobs that span about 20 nats. A token that goes to another expert may be further off.
    assert errors.isfinite().all() and errors.mean() < 0.25


@pytest.mark.parametrize("case", ["plain", "small pages", "long window", "odd sizes", "fp8", "sinks"])
def test_attention_is_right_and_the_same_however_it_is_cut(case):
    checks.check_attention("cuda", torch.bfloat16, length=17_500, **{"head_dim": 128} | ATTENTION_CASES[case])


@pytest.mark.parametrize(("dtype", "outputs"), [(torch.bfloat16, 18_000), (torch.float16, 4112)], ids=str)
def test_matmuls_are_right_and_the_same_for_any_number_of_tokens(dtype, outputs):
    checks.check_matmuls("cuda", dtype, token_counts=(1, 30, 64, 100, 200, 500, 1500), outputs=outputs, inputs=1096)
