import json

import numpy as np
import pytest

from kvrelay.bench import load
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.workloads import Workloads
from kvrelay.cli import main
from tests.support.canned_server import CannedServer
from tests.support.programs import free_port


@pytest.fixture
def server():
    with CannedServer().running() as server:
        yield server


@pytest.fixture(params=["grpc", "http"])
def where(request, server):
    return ["--address", server.address] if request.param == "grpc" else ["--url", server.url]


def bench(capsys, *args):
    assert main(["bench", *args, "--json", "-"]) == 0
    return json.loads(capsys.readouterr().out)


def test_counts_tokens_and_sends_fresh_prompts(server, where, capsys):
    report = bench(capsys, "single", *where)
    assert len(report["runs"]) == 3
    figures = report["median"]
    assert (figures["input_tokens"], figures["output_tokens"], figures["hit_rate"]) == (128, 512, 0.25)
    assert [(model, count) for model, _, count in server.seen] == [("served", 16)] + [("served", 512)] * 3
    assert len({prompt for _, prompt, _ in server.seen}) == 4


def test_sampling_options_are_sent_only_when_asked_for(server, where, capsys):
    bench(capsys, "single", *where, "--runs", "1")
    assert not {"repetition_penalty", "logprobs", "constraint", "response_format"} & set(server.last_sampling)
    flags = ["--top-p", "0.9", "--repetition-penalty", "1.1", "--logprobs", "0", "--json-schema"]
    assert bench(capsys, "single", *where, "--runs", "1", *flags)["json_schema"]
    sent = server.last_sampling
    assert (sent["top_p"], sent["repetition_penalty"], sent["logprobs"]) == (0.9, 1.1, 0)
    assert "minItems" in str(sent.get("constraint") or sent["response_format"])


def test_a_seed_repeats_the_prompts(server, capsys):
    for _ in range(2):
        bench(capsys, "single", "--address", server.address, "--runs", "1", "--prompt-seed", "5")
    assert server.seen[:2] == server.seen[2:]
    assert max(server.seen[1][1]) < 500


def test_a_server_without_token_ids_is_counted_by_its_usage(server, capsys):
    figures = bench(capsys, "single", "--url", server.url + "/v1/", "--model", "bare", "--runs", "1")["median"]
    assert (figures["output_tokens"], figures["hit_rate"], figures["tokens_by_tier"]) == (512, None, None)


def test_concurrency_is_bounded_and_models_take_turns(server, capsys):
    flags = ["--requests", "12", "--concurrency", "2", "--model", "a,b,c", "--runs", "1", "--length-scale", "0.1"]
    bench(capsys, "mixed", "--address", server.address, *flags)
    assert server.most_in_flight <= 2
    assert sorted(model for model, _, _ in server.seen[-12:]) == sorted("abc" * 4)


def test_a_trace_is_replayed_in_time(server, capsys, tmp_path):
    lines = [{"timestamp": t, "input_length": 600, "output_length": 4, "hash_ids": [0, t]} for t in (9000, 11000)]
    (trace := tmp_path / "trace.jsonl").write_text("\n".join(map(json.dumps, lines)))
    flags = ["--trace", str(trace), "--time-scale", "0.2", "--runs", "1"]
    assert bench(capsys, "trace", "--address", server.address, *flags)["median"]["seconds"] > 0.2
    first, second = (prompt for _, prompt, _ in server.seen[-2:])
    assert first[:512] == second[:512] and first[512:] != second[512:]


def test_the_table_and_the_json_file(server, capsys, tmp_path):
    assert main(["bench", "single", "--address", server.address, "--runs", "1", "--json", str(tmp_path / "r")]) == 0
    table = capsys.readouterr().out
    assert "memory 32, computed 96" in table and "TTFT" in table
    assert json.loads((tmp_path / "r").read_text())["median"]["tokens_by_tier"]["memory"] == 32


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "short"], "asked for 16 tokens and got 15"),
        (["--model", "refuses"], "no such model"),
        (["--model", "hangs", "--request-timeout", "0.05"], "not finished after 0.05 s"),
    ],
)
def test_a_failing_warm_up_says_why(where, capsys, flags, message):
    assert main(["bench", "single", *where, *flags]) == 2
    assert message in capsys.readouterr().err


def test_failed_requests_are_reported_and_not_counted(server, capsys, monkeypatch):
    monkeypatch.setattr(Workloads, "warm_up", lambda self, like: like[:1])
    flags = ["--requests", "2", "--model", "served,short", "--runs", "1"]
    assert main(["bench", "single", "--address", server.address, *flags]) == 1
    table = capsys.readouterr().out
    assert "(512 tokens)" in table and "1 x 'asked for 512 tokens and got 511'" in table


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["prefill"], "--length-scale"),
        (["trace"], "--trace FILE"),
        (["--url", "localhost:8000"], "expected a URL"),
        (["--rate", "0"], "--rate"),
        (["--json", "/"], "cannot write"),
    ],
)
def test_bad_settings_are_explained(server, capsys, flags, message):
    assert main(["bench", *flags, "--address", server.address]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--address=", "--url=http://"])
def test_a_missing_server_is_named(capsys, flag):
    address = f"127.0.0.1:{free_port()}"
    assert main(["bench", flag + address]) == 2
    assert address in capsys.readouterr().err


def test_streams_split_over_processes_come_back_in_order(server, monkeypatch):
    monkeypatch.setattr(load, "_MAX_PROCESSES", 2)
    requests = Workloads(np.random.default_rng(0)).requests([(length, 2) for length in range(1, 130)])
    results = load.send(BenchSettings(address=server.address), requests, None)
    assert [(result.prompt_tokens, result.error) for result in results] == [(n, None) for n in range(1, 130)]
    assert len(server.seen) == 129
