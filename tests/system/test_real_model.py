"""SmolLM2-135M-Instruct in float32, through four processes with default settings, against transformers."""

import json
import subprocess
from pathlib import Path

import pytest

from kvrelay import Client
from kvrelay.shared.engine.settings import EngineSettings
from kvrelay.shared.models.source import resolve_model
from tests.support.models import reference_greedy
from tests.support.programs import require_program
from tests.support.prompts import at_once, greedy
from tests.support.redis import RedisServer
from tests.support.stack import Stack

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAGE = EngineSettings.page_size
LENGTHS = [1, PAGE - 1, PAGE, PAGE + 1, 2000]
OUTPUT = 5
TEXT = (Path(__file__).parents[2] / "LICENSE").read_text()


@pytest.fixture(scope="module")
def cases():
    """(prompt, transformers' tokens) by length. No two share a page."""
    from tokenizers import Tokenizer

    folder = resolve_model(MODEL, None, weights=True)
    tokens = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(" ".join(TEXT.split()) * 2).ids
    prompts = [tokens[7 * index :][:length] for index, length in enumerate(LENGTHS)]
    return {len(prompt): (prompt, reference_greedy(folder, prompt, OUTPUT)) for prompt in prompts}


@pytest.fixture(scope="module", params=["file", "redis"])
def real_stack(request, tmp_path_factory, cases):
    folder = tmp_path_factory.mktemp("real")
    settings = {"worker_args": ["--page-size", PAGE], "store_args": ["--memory-bytes", "512MiB"]}
    if request.param == "file":
        with Stack(MODEL, folder, **settings) as stack:
            yield stack
    else:
        with RedisServer(folder) as redis, Stack(MODEL, folder, backend=redis.url, **settings) as stack:
            yield stack


def test_greedy_tokens_equal_transformers_alone_and_sixteen_at_once(real_stack, cases):
    [prefill], [decode] = real_stack.prefills, real_stack.decodes

    def computed():
        return [worker.metric("kvrelay_prompt_tokens_total", source="computed") for worker in (prefill, decode)]

    with Client(real_stack.door.address) as client:
        for length, (prompt, expected) in cases.items():
            before = computed()
            answer = greedy(client, prompt, OUTPUT)
            assert (answer.token_ids, answer.usage.cached_tokens) == (expected, 0), length
        assert [after - earlier for after, earlier in zip(computed(), before, strict=True)] == [1984, 16]
        assert answer.usage.sources.handoff == 1984

        batch = [cases[length] for length in (LENGTHS * 4)[:16]]
        answers = at_once(lambda case: greedy(client, case[0], OUTPUT), batch)
        assert [answer.token_ids for answer in answers] == [expected for _, expected in batch]
        assert answers[4].usage.cached_tokens == 1984
    real_stack.assert_clean()


def test_grpcurl_generates_by_reflection(real_stack):
    request = '{"prompt": "Once upon a time", "sampling": {"max_tokens": 16, "temperature": 0}}'
    command = [require_program("grpcurl"), "-plaintext", "-d", request, real_stack.door.address]
    printed = subprocess.run(
        [*command, "kvrelay.v1.InferenceService/Generate"], capture_output=True, text=True, check=True
    )
    messages = json.loads("[" + printed.stdout.replace("}\n{", "},{") + "]")
    # Releases of grpcurl differ in how they spell field names.
    assert sum(len(message.get("token_ids") or message["tokenIds"]) for message in messages) == 16
    assert "".join(message.get("text", "") for message in messages).startswith(", there was")
