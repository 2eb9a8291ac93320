"""What sets the families with latent attention apart. `test_forward` has their ordinary steps."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels import latent_spans
from kvrelay.shared.kernels.reference import latent_expanded
from kvrelay.shared.models.config import load_config
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, load, random_tokens, worst_error


def error_of(folder, stepper, lengths=(150, 17, 90), **options):
    sequences = random_tokens(lengths)
    return worst_error(stepper.ragged(sequences, **options), [reference_logprobs(folder, each) for each in sequences])


@pytest.mark.parametrize("family", ["deepseek_v2", "glm4_moe_lite"])
def test_long_spans_are_expanded_beside_short_ones_and_a_few_heads_at_a_time(family, monkeypatch):
    monkeypatch.setattr(latent_spans, "LONG_TOKENS", 30)
    monkeypatch.setattr(latent_spans, "LONG_PAIRS", 1000)
    monkeypatch.setattr(latent_expanded, "EXPANDED_KEYS", 64)
    monkeypatch.setattr(latent_expanded, "_CPU_QUERIES", 24)
    starts, expand = [], latent_expanded.expand
    monkeypatch.setattr(latent_expanded, "expand", lambda span, *rest: starts.append(span.start) or expand(span, *rest))
    folder = tiny_model(family)
    assert error_of(folder, Stepper(load(folder)), chunks=(1, 7, 64)) < 5e-4
    assert max(starts) > 64


def test_pairs_that_are_not_neighbours_and_biases():
    folder = tiny_model("deepseek_v3", rope_interleave=False, attention_bias=True)
    assert error_of(folder, Stepper(load(folder))) < 5e-4


@pytest.mark.parametrize("ranks", [1, 4])
def test_a_page_holds_only_the_latent_and_the_shared_key(ranks):
    [group] = load_config(tiny_model("deepseek_v3")).cache_layout("bfloat16", 16, ranks).groups
    assert group.format.page_bytes - group.format.header_bytes == 2 * 16 * (32 + 8) * 2


def test_an_fp8_pool_stays_near():
    folder = tiny_model("deepseek_v3", first_k_dense_replace=2)  # Rounding could change a router's choice.
    assert 1e-3 < error_of(folder, Stepper(load(folder), kv_dtype="fp8")) < 3


def test_only_the_layer_for_multi_token_prediction_is_ignored(tmp_path):
    folder = shutil.copytree(tiny_model("glm4_moe_lite"), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    save_file(tensors | {"model.layers.2.eh_proj.weight": torch.ones(2)}, folder / "model.safetensors")
    load(folder)
    save_file(tensors | {"model.layers.3.eh_proj.weight": torch.ones(2)}, folder / "model.safetensors")
    with pytest.raises(StartupError, match=r"does not explain: layers\.3\.eh_proj"):
        load(folder)
