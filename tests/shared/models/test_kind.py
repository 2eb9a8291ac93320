import json
import shutil

import pytest

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.kind import ModelKind, read_kind
from kvrelay.shared.models.settings import ModelSettings
from tests.support.models import tiny_model


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(tiny_model(), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors"))


def edit(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content, indent=3, sort_keys=True))


def difference(folder, **settings):
    return read_kind(folder, ModelSettings(**settings)).difference_from(read_kind(tiny_model(), ModelSettings()))


def swap_two_tokens(tokenizer):
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]


def test_a_worker_that_reports_no_architecture_is_said_to_be_of_an_older_release():
    assert "older release" in ModelKind({}, b"").difference_from(read_kind(tiny_model(), ModelSettings()))


def test_files_that_were_saved_again_are_of_the_same_kind(folder):
    edit(folder / "config.json", lambda config: config.update(transformers_version="1", dtype="bfloat16"))
    edit(folder / "tokenizer.json", lambda tokenizer: tokenizer.update(padding={"pad_id": 0}))
    assert difference(folder) == ""


def test_another_architecture_is_named_by_its_fields(folder):
    edit(folder / "config.json", lambda config: config.update(intermediate_size=384))
    assert "intermediate_size is 384, but the front door's --model has 192" in difference(folder)


def test_another_tokenizer_of_the_same_size_differs_unless_a_flag_replaces_it(folder):
    edit(folder / "tokenizer.json", swap_two_tokens)
    assert difference(folder).startswith("another tokenizer")
    assert difference(folder, tokenizer=str(tiny_model())) == ""


def test_a_token_that_only_the_tokenizers_config_adds_counts(folder):
    edit(folder / "tokenizer_config.json", lambda config: config.update(added_tokens_decoder={2: {"content": "<x>"}}))
    assert difference(folder).startswith("another tokenizer")


def test_a_worker_needs_no_tokenizer_and_may_have_the_older_files(folder):
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    (folder / "tokenizer.json").unlink()
    assert difference(folder) == ""
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    assert difference(folder) == ""
    (folder / "vocab.json").write_text(json.dumps(vocabulary | {"new": 600}))
    assert difference(folder).startswith("another tokenizer")


def test_a_malformed_vocabulary_stops_the_start(folder):
    edit(folder / "tokenizer.json", lambda tokenizer: tokenizer.update(model=3))
    with pytest.raises(StartupError, match="malformed vocabulary"):
        difference(folder)
