"""The slips that a new user makes, and what each service says about them."""

import socket
import subprocess
import sys

import pytest

from kvrelay import Client, Code, RequestError
from tests.support.models import VOCAB_SIZE
from tests.support.programs import free_port
from tests.support.prompts import greedy


@pytest.mark.parametrize(
    ("prompt", "words"),
    [("", "empty"), ([5] * 5000, "4096"), ([5, VOCAB_SIZE], f"token id {VOCAB_SIZE}")],
    ids=["empty", "too long", "bad token"],
)
def test_a_bad_prompt_is_refused_with_its_cause(stack, prompt, words):
    with Client(stack.door.address) as client, pytest.raises(RequestError, match=words) as raised:
        greedy(client, prompt)
    assert raised.value.code is Code.INVALID_ARGUMENT


def complaint(service, *args):
    ports = ["--port", free_port(), "--http-port", free_port()]
    command = [sys.executable, "-m", "kvrelay", service, *map(str, [*ports, *args])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert result.returncode == 2 and "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


@pytest.mark.parametrize("service", ["tokenizer", "decode"])
def test_a_missing_model_is_named(service, tmp_path):
    message = complaint(service, "--model", tmp_path / "absent", "--store", "none")
    assert message == f"kvrelay {service}: model folder '{tmp_path / 'absent'}' does not exist"


@pytest.mark.parametrize(
    ("service", "flag"), [("tokenizer", "--http-port"), ("prefill", "--port"), ("cache-store", "--port")]
)
def test_a_taken_port_is_named(service, flag):
    with socket.create_server(("127.0.0.1", port := free_port())):
        message = complaint(service, flag, port)
    assert f"127.0.0.1:{port}: address already in use" in message and flag in message
