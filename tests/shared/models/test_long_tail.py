"""Models that transformers' own classes run, over paged attention."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.kv_fields import kv_fields
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.worker.long_tail import load_checked
from tests.support.models import LONG_TAIL, reference_logprobs, tiny_model
from tests.support.steps import Stepper, random_tokens, worst_error


def load(folder, dtype=torch.float32, dummy=False):
    return load_checked(None if dummy else folder, load_config(folder), torch.device("cpu"), dtype, Mesh())


def changed(source, folder, **settings):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | settings))
    return folder


@pytest.mark.parametrize("family", LONG_TAIL)
def test_ragged_batches_equal_transformers(family):
    folder, sequences = tiny_model(family), random_tokens([150, 3, 70])
    results = Stepper(load(folder)).ragged(sequences)
    assert worst_error(results, [reference_logprobs(folder, tokens) for tokens in sequences]) < 1e-4


def test_rounding_in_bfloat16_is_not_taken_for_a_misfit_and_dummy_weights_are_seeded():
    assert load(tiny_model("olmo2"), torch.bfloat16).dtype == torch.bfloat16
    first, second = (load(tiny_model("phi"), dummy=True).own_logits([1, 2]) for _ in range(2))
    assert torch.equal(first, second)


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"model_type": "bert", "architectures": ["BertModel"]}, "'bert'.*a BertModel, and not a BertLMHeadModel"),
        ({"model_type": "falcon", "alibi": True}, "'falcon'.*ALiBi"),
        ({"model_type": "jamba"}, "'jamba'.*recurrent state"),
        ({"model_type": "lfm2", "num_hidden_layers": 1, "layer_types": ["conv"]}, "'lfm2'.*layers of type 'conv'"),
        ({"model_type": "llama4_text"}, "'llama4_text'.*chunked attention"),
        ({"model_type": "llama4", "text_config": {"attention_chunk_size": 8192}}, "'llama4'.*chunked attention"),
        ({"model_type": "deepseek_v32", "kv_lora_rank": 512, "index_topk": 2048}, "sparse attention"),
        ({"hidden_size": 64}, "lacks the setting 'model_type'"),
        ({"model_type": "phi", "quantization_config": {"quant_method": "fp8"}}, "'phi'.*quantized weights"),
        ({"model_type": "phi", "compression_config": {"quant_method": "bitsandbytes"}}, "'phi'.*quantized weights"),
        ({"model_type": "phi", "hidden_size": "big"}, "malformed setting.*hidden_size"),
    ],
)
def test_a_config_that_shows_a_misfit_is_refused_before_any_weights_are_needed(tmp_path, settings, reason):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    with pytest.raises(StartupError, match=reason):
        load_config(tmp_path)


def test_quantization_that_only_a_side_file_shows_is_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "phi"}))
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 4}))
    with pytest.raises(StartupError, match=r"'phi'.*quantized weights \(quantize_config.json\)"):
        load_config(tmp_path)


def test_a_checkpoint_with_names_of_its_own_is_run_by_the_class_that_transformers_maps_it_to(tmp_path):
    own_names = {
        "model.embed_tokens": "transformer.wte",
        "model.layers": "transformer.h",
        "model.norm": "transformer.ln_f",
        "self_attn": "attn.attention",
        "o_proj": "out_proj",
        "input_layernorm": "ln_1",
        "post_attention_layernorm": "ln_2",
        "gate_proj": "c_fc_0",
        "up_proj": "c_fc_1",
        "down_proj": "c_proj",
    }
    llama, tokens = tiny_model("llama"), [5, 6, 7]
    tensors = load_file(llama / "model.safetensors")
    for usual, own in own_names.items():
        tensors = {name.replace(usual, own): tensor for name, tensor in tensors.items()}
    folder = changed(llama, tmp_path, model_type="exaone", architectures=["ExaoneForCausalLM"])
    save_file(tensors, folder / "model.safetensors")
    found = Stepper(load(folder)).step([(0, tokens, 3)])
    torch.testing.assert_close(found, reference_logprobs(llama, tokens), atol=1e-4, rtol=0)


def test_a_model_that_does_not_call_the_interface_is_refused():
    with pytest.raises(StartupError, match=r"'openai-gpt'.*attention interface"):
        load(tiny_model("openai-gpt"))


def test_a_window_that_the_model_does_not_have_is_found_although_no_short_prompt_reaches_it(tmp_path):
    with pytest.raises(StartupError, match=r"'olmo2'.*not a sliding window of 1000 tokens"):
        load(changed(tiny_model("olmo2"), tmp_path, sliding_window=1000))


def test_a_model_that_mixes_tokens_outside_attention_is_refused(monkeypatch):
    from transformers.models.olmo2.modeling_olmo2 import Olmo2MLP

    folder, forward = tiny_model("olmo2"), Olmo2MLP.forward
    monkeypatch.setattr(Olmo2MLP, "forward", lambda self, x: forward(self, x.cumsum(1)))
    with pytest.raises(StartupError, match=r"'olmo2'.*differ from transformers' own"):
        load(folder)


def test_the_context_ends_where_rope_would_depend_on_a_sequences_length(tmp_path):
    rope = {"type": "longrope", "short_factor": [1.0] * 48, "long_factor": [2.0] * 48}
    settings = {"max_position_embeddings": 131072, "original_max_position_embeddings": 4096, "rope_scaling": rope}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "phi3", **settings}))
    assert load_config(tmp_path).max_position == 4096


@pytest.mark.parametrize(
    ("name", "tensor", "reason"),
    [
        ("model.layers.1.mlp.up_proj.weight", None, "lacks tensors: model.layers.1.mlp.up_proj.weight"),
        ("model.layers.1.mlp.up_proj.weight", torch.ones(3, 3), "other shapes.*up_proj.weight"),
        ("model.layers.1.mlp.up_proj.weight_scale", torch.ones(1), "does not explain.*weight_scale"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(tmp_path, name, tensor, reason):
    tensors = load_file(tiny_model("olmo2") / "model.safetensors") | {name: tensor}
    file = changed(tiny_model("olmo2"), tmp_path) / "model.safetensors"
    save_file({name: tensor for name, tensor in tensors.items() if tensor is not None}, file)
    with pytest.raises(StartupError, match=reason):
        load(tmp_path)


def test_no_code_or_kernel_that_a_checkpoint_names_is_run(tmp_path):
    named = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    folder = changed(tiny_model("phi"), tmp_path, attn_implementation="someone/kernel", **named)
    (folder / "own.py").write_text("raise SystemExit('it was run')")
    assert torch.equal(load(folder).own_logits([1, 2]), load(tiny_model("phi")).own_logits([1, 2]))
    assert kv_fields(load_config(folder)) == kv_fields(load_config(tiny_model("phi")))


def test_any_setting_of_the_model_enters_the_keys(tmp_path):
    other = changed(tiny_model("gpt2"), tmp_path, scale_attn_by_inverse_layer_idx=False)
    assert kv_fields(load_config(other)) != kv_fields(load_config(tiny_model("gpt2")))
