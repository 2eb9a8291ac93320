import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.heads.eagle3_config import read_eagle3
from kvrelay.shared.models.heads.loading import check_has_safetensors
from kvrelay.shared.models.heads.mtp_config import read_mtp
from tests.support.head_steps import draft_logprobs, load_pair
from tests.support.heads import changed_copy, eagle3_pair, mtp_pair, read
from tests.support.models import tiny_model
from tests.support.steps import random_tokens

SHAPES = Path(__file__).parents[4] / "benchmarks" / "shapes"
IDS = "eagle_aux_hidden_state_layer_ids"


def eagle3_with(settings=(), tensors=(), layout="authors"):
    """A tensor of None is left out."""
    pair = eagle3_pair(layout)
    config, stored = read(pair.head)
    kept = {name: tensor for name, tensor in (stored | dict(tensors)).items() if tensor is not None}
    return pair.target, changed_copy(pair.head, config | dict(settings), kept)


def logprobs(*folders, **options):
    return draft_logprobs(*load_pair(*folders, **options), random_tokens([9]), [[5]])


def test_the_8b_shape_is_the_published_heads():
    config = read_eagle3(SHAPES / "llama-3.1-8b-eagle3", load_config(SHAPES / "llama-3.1-8b"))
    assert (config.taps.depths, config.draft_vocab_size, config.model.max_position) == ((2, 16, 29), 32000, 131072)
    assert config.parameters_per_draft == 4096 * (2 * 6144 + 4096 + 3 * 14336 + 32000)


@pytest.mark.parametrize(
    ("settings", "tensors", "cause"),
    [
        ({"hidden_size": 128}, {}, "hidden states of size 128, and the model's have 96"),
        ({"vocab_size": 600}, {}, "vocabulary of 600 tokens, and the model has 512"),
        ({"draft_vocab_size": 513}, {}, "drafts 513 tokens"),
        ({IDS: [2, 4, 9]}, {}, "after 2, 4, 9 layers, and the model has 8"),
        ({"eagle_config": {IDS: [1, 1, 3]}}, {}, "different hidden states after 2, 2, 4 layers"),
        ({IDS: "1,2,3"}, {}, "not a list of layers' numbers"),
        ({IDS: [1, 2]}, {}, r"fc.weight has shape \[96, 288\]"),
        ({"draft_vocab_size": None}, {}, "not an EAGLE-3 head"),
        ({"speculators_model_type": "dflash"}, {}, "speculator of type 'dflash'"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, {}, "use_aux_hidden_state is false"),
        ({"eagle_config": [1]}, {}, "malformed setting"),
        ({"kv_lora_rank": 512}, {}, "latent attention"),
        ({}, {"d2t": None}, "lacks the tensor d2t"),
        ({}, {"d2t": torch.full((200,), 400)}, "d2t does not lead to different tokens"),
        ({}, {"d2t": -torch.arange(200)}, "d2t does not lead to different tokens"),
        ({}, {"mask_hidden": torch.zeros(1)}, "does not explain: mask_hidden"),
        ({"fc_norm": True}, {}, "lacks the tensor fc_norm.0.weight"),
    ],
)
def test_an_eagle3_head_that_does_not_fit_is_refused(settings, tensors, cause):
    with pytest.raises(StartupError, match=cause):
        load_pair(*eagle3_with(settings, tensors))


@pytest.mark.parametrize(
    ("settings", "depths"),
    [
        ({IDS: [1, 3, 4]}, (1, 3, 4)),
        ({"eagle_config": {IDS: [1, 3, 4]}}, (2, 4, 5)),
        ({"eagle_config": {IDS: [2, 4, 5]}}, (2, 4, 5)),
        ({"eagle_config": {IDS: [5, 8, 6]}}, (5, 6, 8)),
    ],
)
def test_layers_numbers_are_read_as_their_tool_means_them(settings, depths):
    target, head = eagle3_with(settings)
    assert read_eagle3(head, load_config(target)).taps.depths == depths


def test_a_shallow_model_has_no_three_layers_to_tap():
    with pytest.raises(StartupError, match="the model has 2 layers"):
        read_eagle3(eagle3_pair().head, load_config(tiny_model()))


@pytest.mark.parametrize(("change", "is_shared"), [(0, True), (0.01, False)])
def test_a_copy_of_the_targets_embedding_is_shared(change, is_shared):
    embedding = read(eagle3_pair().target)[1]["model.embed_tokens.weight"]
    embedding[-1, -1] += change
    target, head = load_pair(*eagle3_with(tensors={"embed_tokens.weight": embedding}))
    assert (head._embedding is target.embedding) == is_shared


def test_each_setting_of_the_kv_changes_the_key():
    target = load_config(eagle3_pair().target)
    changes = [{}, {IDS: [1, 4, 5]}, {"norm_before_residual": True}, {"fc_norm": True}, {"rope_theta": 5}]
    keys = {str(read_eagle3(eagle3_with(change)[1], target).key_fields()) for change in changes}
    assert len(keys) == len(changes)


def test_a_pickle_is_refused_with_a_command_that_converts_it(tmp_path):
    pair, folder = eagle3_pair(), tmp_path / "it's a head"
    folder.mkdir()
    (folder / "config.json").write_bytes((pair.head / "config.json").read_bytes())
    torch.save(read(pair.head)[1], folder / "pytorch_model.bin")
    with pytest.raises(StartupError, match="loads no pickle") as refusal:
        check_has_safetensors(str(folder), folder)
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = str(refusal.value).partition("--draft-model: ")[2]
    subprocess.run(command, shell=True, check=True, env=os.environ | {"PATH": path})
    check_has_safetensors(str(folder), folder)
    assert torch.equal(logprobs(pair.target, folder), logprobs(pair.target, pair.head))


def test_a_pickle_on_the_hub_is_downloaded_first(tmp_path):
    with pytest.raises(StartupError, match=r"hf download lab/head --local-dir head && python -c '.*' head$"):
        check_has_safetensors("lab/head", tmp_path)
    with pytest.raises(StartupError, match="hf download lab/head --revision v2 --local-dir head "):
        check_has_safetensors("lab/head@v2", tmp_path)


def test_mtp_is_refused_for_a_family_without_it():
    with pytest.raises(StartupError, match="needs a model that ships with an MTP head"):
        read_mtp(load_config(tiny_model()))


@pytest.mark.parametrize(("family", "tensors"), [("qwen3_5", r"mtp\.\*"), ("deepseek_v3", r"layers\.2\.\*")])
def test_mtp_is_refused_for_a_checkpoint_that_dropped_it(family, tensors):
    with pytest.raises(StartupError, match=rf"has no MTP head \(the tensors {tensors}\)"):
        load_pair(tiny_model(family), tiny_model(family))


def test_of_several_mtp_layers_the_first_drafts():
    source = mtp_pair("qwen3_5").target
    config, tensors = read(source)
    second = {name.replace(".0.", ".1."): -each for name, each in tensors.items() if name.startswith("mtp.layers.")}
    folder = changed_copy(source, config, tensors | second)
    assert torch.equal(logprobs(folder, folder), logprobs(source, source))


@pytest.mark.parametrize("make_pair", [eagle3_pair, lambda: mtp_pair("qwen3_5_moe")], ids=["eagle3", "mtp"])
def test_dummy_heads_have_logits(make_pair):
    pair = make_pair()
    assert logprobs(pair.target, pair.head, dummy=True).amax(-1).isfinite().all()
