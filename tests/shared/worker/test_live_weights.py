import json
import math
import shutil

import pytest
import torch
from prometheus_client import CollectorRegistry
from safetensors.torch import load_file, save_file

from kvrelay.shared.errors import Code, RequestError, StartupError
from kvrelay.shared.models.weights import digest
from kvrelay.shared.request import Prompt, Request, SamplingParams
from kvrelay.shared.role import Role
from kvrelay.shared.worker import live_weights
from kvrelay.shared.worker.live_weights import TornWeights
from kvrelay.shared.worker.settings import WorkerSettings
from kvrelay.shared.worker.worker import Worker
from tests.support import determinism
from tests.support.models import reference_greedy, tiny_model

PROMPT = list(range(5, 25))
MATRIX = "model.layers.1.mlp.down_proj.weight"
K_SCALE = "model.layers.0.self_attn.k_scale"
HEAD, EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(autouse=True)
def no_wait_for_files(monkeypatch, tmp_path):
    monkeypatch.setattr(digest, "_SETTLED_SECONDS", 0.02)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def start(folder, **settings):
    sizes = {"page_size": 16, "kv_cache_tokens": 256}
    return determinism.Worker(
        Role.DECODE, model=str(folder), store="none", device="cpu", threads=1, **sizes, **settings
    )


def request():
    return Request("r", Prompt(PROMPT), SamplingParams(max_tokens=6, logprobs=0))


def answer(worker):
    return [score.token_id for score in worker.run([request()])[0]]


def copy_of(folder, target, change=lambda tensors: None):
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, target / "model.safetensors")
    return target


def change_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


@pytest.fixture(scope="module")
def unchanged():
    """No test may load other weights into it."""
    return start(tiny_model())


def test_keys_are_those_of_a_worker_that_started_on_the_checkpoint(tmp_path):
    worker, new = start(tiny_model(), quantization="fp8"), tiny_model(seed=1)
    weights, fresh = worker.loaded.weights, start(new, quantization="fp8")
    assert worker.loaded.key_space != fresh.loaded.key_space and answer(worker) != answer(fresh)
    weights.load(weights.check(str(new)))
    assert worker.loaded.key_space == fresh.loaded.key_space and answer(worker) == answer(fresh)


def test_a_trainer_may_save_other_floats_and_no_tokenizer(unchanged, tmp_path):
    folder = copy_of(tiny_model(seed=1), tmp_path / "new", lambda t: t.update({k: v.bfloat16() for k, v in t.items()}))
    change_json(folder / "config.json", lambda config: config.update(dtype="bfloat16"))
    (folder / "tokenizer.json").unlink()
    assert unchanged.loaded.weights.check(str(folder)).digest != unchanged.loaded.weights.current.digest


def poisoned(value, dtype):
    def change(tensors):
        tensors[MATRIX] = tensors[MATRIX].to(dtype)
        tensors[MATRIX][-1, -1] = value

    return change


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda tensors: tensors.pop(MATRIX), "lacks tensors .* layers.1.mlp.down_proj"),
        (lambda tensors: tensors.update({"_orig_mod." + MATRIX: tensors.pop(MATRIX)}), "instead it has _orig_mod."),
        (lambda tensors: tensors.update({"score.weight": torch.ones(2)}), "has tensors .* score.weight"),
        (lambda tensors: tensors.update({MATRIX: tensors[MATRIX][1:]}), "down_proj.weight is floats of shape"),
        (lambda tensors: tensors.update({MATRIX: tensors[MATRIX].int()}), "down_proj.weight is I32"),
        *((poisoned(-math.nan, dtype), "holds NaN") for dtype in (torch.float32, torch.bfloat16, torch.float16)),
        *((poisoned(-math.inf, dtype), "an infinity") for dtype in (torch.float64, torch.bfloat16, torch.float16)),
    ],
)
def test_bad_tensors_are_refused(unchanged, tmp_path, change, words):
    with pytest.raises(StartupError, match=words):
        unchanged.loaded.weights.check(str(copy_of(tiny_model(seed=1), tmp_path / "new", change)))


def swap_two_tokens(description):
    vocabulary = description["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (
            lambda folder: change_json(folder / "config.json", lambda c: c.update(rms_norm_eps=0.1)),
            "0.1, but the loaded",
        ),
        (lambda f: change_json(f / "config.json", lambda c: c.update(max_position_embeddings=99)), "length: 99, not"),
        (lambda f: change_json(f / "config.json", lambda c: c.update(tie_word_embeddings=True)), "tie_word_embeddings"),
        (lambda folder: change_json(folder / "tokenizer.json", swap_two_tokens), "another tokenizer"),
        (lambda f: (f / "model.safetensors").write_bytes((f / "model.safetensors").read_bytes()[:-9]), "cannot read"),
        (lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"), "pickle"),
        (shutil.rmtree, "does not exist"),
    ],
)
def test_bad_files_are_refused(unchanged, tmp_path, damage, words):
    damage(folder := copy_of(tiny_model(seed=1), tmp_path / "new"))
    with pytest.raises(StartupError, match=words):
        unchanged.loaded.weights.check(str(folder))


def test_no_link_or_index_leads_out_of_the_allowed_folders(unchanged, tmp_path):
    folder, outside = copy_of(tiny_model(seed=1), tmp_path / "allowed"), tmp_path / "outside.safetensors"
    weights, file = unchanged.loaded.weights, folder / "model.safetensors"
    weights.check(str(folder), [str(folder)])
    file.rename(outside)
    file.symlink_to(outside)
    weights.check(str(folder), [str(tmp_path)])
    with pytest.raises(StartupError, match="lies outside"):
        weights.check(str(folder), [str(folder)])
    file.unlink()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {MATRIX: f"../{outside.name}"}}))
    with pytest.raises(StartupError, match="lies outside"):
        weights.check(str(folder), [str(folder)])


def test_a_repositorys_index_does_not_lead_to_other_files_of_the_host(unchanged, tmp_path, monkeypatch):
    snapshot, weights = copy_of(tiny_model(seed=1), tmp_path / "snapshot"), unchanged.loaded.weights
    monkeypatch.setattr(live_weights, "resolve_model", lambda *_, **__: snapshot)
    weights.check("acme/model@commit", ["/allowed"])
    outside = (snapshot / "model.safetensors").rename(tmp_path / "outside.safetensors")
    for name in (str(outside), f"../{outside.name}"):
        (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {MATRIX: name}}))
        with pytest.raises(StartupError, match="lies outside"):
            weights.check("acme/model@commit", ["/allowed"])


def test_a_link_that_moves_out_while_the_files_settle_is_noticed(unchanged, tmp_path, monkeypatch):
    folder, once_settled = copy_of(tiny_model(seed=1), tmp_path / "allowed"), digest.WeightsWatch.once_settled

    def move_link_and_watch(folder):
        (folder / "model.safetensors").unlink()
        (folder / "model.safetensors").symlink_to(tiny_model(seed=2) / "model.safetensors")
        return once_settled(folder)

    monkeypatch.setattr(digest.WeightsWatch, "once_settled", move_link_and_watch)
    with pytest.raises(StartupError, match="lies outside"):
        unchanged.loaded.weights.check(str(folder), [str(folder)])


def test_what_was_built_into_the_model_must_stay(tmp_path):
    def checkpoint(name, k_scale, head=None):
        def change(tensors):
            tensors[K_SCALE] = torch.tensor(k_scale)
            tensors.update({HEAD: tensors[EMBEDDING] * head} if head else {})

        return str(copy_of(tiny_model(tie_word_embeddings=True), tmp_path / name, change))

    weights = start(checkpoint("old", 0.5), kv_cache_dtype="fp8").loaded.weights
    weights.check(checkpoint("saved with its head", 0.5, head=1))
    with pytest.raises(StartupError, match="is not its embedding"):
        weights.check(checkpoint("untied", 0.5, head=2))
    with pytest.raises(StartupError, match="other KV scales"):
        weights.check(checkpoint("rescaled", 0.25))


def test_a_checkpoint_that_changes_under_the_load_is_undone_if_the_old_one_is_still_there(tmp_path):
    old, new = copy_of(tiny_model(), tmp_path / "old"), copy_of(tiny_model(seed=1), tmp_path / "new")
    worker = start(old)
    weights, space = worker.loaded.weights, worker.loaded.key_space

    def overwrite(folder):
        shutil.copy(tiny_model(seed=2) / "model.safetensors", folder)

    class Trainer:
        def check_weights(self, folder):
            pass

        def reload_weights(self, folder):
            if folder == new:
                overwrite(new)

    weights.parts.append(Trainer())
    with pytest.raises(StartupError, match="changed while it was loaded"):
        weights.load(weights.check(str(new)))
    assert worker.loaded.key_space == space and answer(worker) == reference_greedy(tiny_model(), PROMPT, 6)

    overwrite(old)
    checked = weights.check(str(new))
    overwrite(new)
    with pytest.raises(StartupError, match="changed"):  # No tensor has been written, so there is nothing to undo.
        weights.load(checked)
    with pytest.raises(TornWeights):
        weights.load(weights.check(str(new)))


def test_work_that_was_meant_for_the_old_weights_is_handed_back():
    worker, outputs = Worker(Role.DECODE, WorkerSettings(page_size=16), CollectorRegistry()), []
    loaded = worker.loaded = start(tiny_model()).loaded
    old_digest, early = loaded.model_digest, worker.sequence(request(), outputs.extend, handle=1)
    worker.expect_weights(old_digest)
    loaded.weights.load(loaded.weights.check(str(tiny_model(seed=1))))
    with pytest.raises(RequestError, match="other weights"):
        worker.expect_weights(old_digest)
    worker.submit([early, late := worker.sequence(request(), outputs.extend, handle=2)])
    while not late.ended:
        loaded.engine.turn()
    assert [output.error.code for handle, output in outputs if handle == 1] == [Code.UNAVAILABLE]
    assert late.token_ids[len(PROMPT) :] == reference_greedy(tiny_model(seed=1), PROMPT, 6)


def test_dummy_weights_are_not_replaced():
    with pytest.raises(StartupError, match="--load-format dummy"):
        start(tiny_model(), load_format="dummy").loaded.weights.check(str(tiny_model()))
