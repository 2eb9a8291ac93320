"""Each variant of attention against the module of transformers that has it."""

import copy
import importlib

import pytest
import torch
from safetensors.torch import save_file
from transformers import AutoConfig

from kvrelay.shared.kernels.batch import Batch, Bound, LayerKv
from kvrelay.shared.kernels.reference import kernels
from kvrelay.shared.kernels.reference.attention import Queries
from kvrelay.shared.kernels.spans import Spans, integers
from kvrelay.shared.models.families.common import read_attention
from kvrelay.shared.models.layers import attention_variants as variants
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.models.weights.checkpoint import Checkpoint
from kvrelay.shared.models.weights.loader import WeightLoader

TOKENS, HIDDEN = 24, 48
SHAPE = {"hidden_size": HIDDEN, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
PARTIAL = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 0.25}}
GROWING = {
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 100.0,
        "llama_4_scaling_beta": 0.5,
        "original_max_position_embeddings": 5,
    }
}
# model type: (the prefix of its classes, its settings, how kvrelay describes it)
CASES = {
    "gpt_oss": ("GptOss", {}, {"sinks": True}),
    "gemma2": ("Gemma2", {"attn_logit_softcapping": 0.3}, {"score_cap": 0.3}),
    "qwen3_next": ("Qwen3Next", PARTIAL, {"variant": variants.GatedAttentionConfig, "qk_norm": True}),
    "minimax_m2": ("MiniMaxM2", PARTIAL, {"variant": variants.WideNormAttentionConfig}),
    "ministral3": ("Ministral3", GROWING, {"variant": variants.ScaledQueryAttentionConfig, "growth": 0.5, "period": 5}),
}


@pytest.mark.parametrize("model_type", CASES)
@torch.no_grad()
def test_a_variant_gives_the_result_of_transformers(model_type, tmp_path):
    prefix, settings, differences = CASES[model_type]
    config = AutoConfig.for_model(model_type, **SHAPE, **copy.deepcopy(settings), attn_implementation="eager")
    modeling = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    module = getattr(modeling, f"{prefix}Attention")(config, 1).eval()
    torch.manual_seed(0)
    for weight in module.parameters():
        weight.normal_(0, 0.25 if weight.ndim == 2 else 1)
    x, positions = torch.randn(1, TOKENS, HIDDEN), torch.arange(TOKENS)
    expected, _ = module(
        x,
        position_embeddings=getattr(modeling, f"{prefix}RotaryEmbedding")(config)(x, positions[None]),
        attention_mask=torch.full((1, 1, TOKENS, TOKENS), -torch.inf).triu(1),
        position_ids=positions[None],
    )

    save_file(module.state_dict(prefix="self_attn."), tmp_path / "model.safetensors")
    weights = WeightLoader(
        checkpoint=Checkpoint(tmp_path),
        kernels=kernels,
        mesh=Mesh(),
        device=x.device,
        dtype=x.dtype,
        hidden_size=HIDDEN,
        norm_eps=config.rms_norm_eps,
        norm_offset=float(model_type == "qwen3_next"),
    )
    block = read_attention(config.to_dict(), 0, partial_rope=True, **differences).build(weights, 0)
    for load in weights.loads:
        load(weights.checkpoint)
    kv = LayerKv(torch.empty(1, 2, 1, 2, TOKENS, 16), torch.zeros(1, 1, dtype=torch.int32), 0)
    queries = Queries(Spans(*(integers([value]) for value in (0, 0, TOKENS, 0))))
    inputs = dict.fromkeys(block.step_inputs(kv, 1), Bound(queries, queries))
    rows = torch.zeros_like(positions)
    batch = Batch(
        token_ids=rows, positions=positions, rows=rows, outputs=None, last_tokens=rows, kv=[kv], inputs=inputs
    )
    torch.testing.assert_close(block.project(block.mix(x[0], batch, None), batch), expected, atol=2e-5, rtol=1e-4)
