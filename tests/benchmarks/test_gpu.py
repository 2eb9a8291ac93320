import argparse
import json

import pytest
from tokenizers import Tokenizer

from benchmarks.gpu import ALL_PLANS, SHAPES, Plan, main, parse_plan
from benchmarks.gpu_report import Outcome, describe
from benchmarks.rows import ROWS
from benchmarks.server import BenchmarkError, wait_for_store
from benchmarks.tokenizer import write_tokenizer


def test_a_plan_has_a_shape_rows_and_flags():
    plan = parse_plan("8b single mixed:1 --prefill-workers 1")
    assert plan == Plan("llama-3.1-8b", {"single": None, "mixed": 1}, ["--prefill-workers", "1"])
    assert {row for text in ALL_PLANS for row in parse_plan(text).rows} == set(ROWS)


@pytest.mark.parametrize("text", ["", "70b single", "8b", "8b singel", "8b single:0", "8b single:"])
def test_a_bad_plan_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError):
        parse_plan(text)


def test_the_tokenizer_spells_every_id(tmp_path):
    write_tokenizer(SHAPES / "tiny", tmp_path)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert tokenizer.get_vocab_size() == 1024
    assert all(tokenizer.decode([token_id], skip_special_tokens=False) for token_id in range(1024))
    assert tokenizer.decode(tokenizer.encode("any text, é").ids) == "any text, é"


H100, H200 = "NVIDIA H100 80GB HBM3, 81559 MiB, 580.65", "NVIDIA H200, 143771 MiB, 580.65"


def outcome(row, figure, flags="", itl=None):
    run = {"figure": figure, "tokens_by_tier": {"computed": 5}, "pages_in_arena": 3, "arena_share": 0.75}
    return Outcome("llama-3.1-8b", flags, "prefill" in flags, row, [run | {"ttft_seconds": None, "itl_seconds": itl}])


@pytest.mark.parametrize(
    ("row", "figure", "verdict"),
    [("mixed", 9100, "met"), ("mixed", 8900, "MISSED"), ("shared", 4.8, "met"), ("shared", 5, "MISSED")],
)
def test_verdicts_know_which_way_is_better(row, figure, verdict):
    assert f": {verdict}" in describe(outcome(row, figure), [], H100)
    for card in (H200, "NVIDIA H100 PCIe, 81559 MiB, 580.65"):
        text = describe(outcome(row, figure), [], card)
        assert "not judged" in text and f": {verdict}" not in text


def test_the_poisson_row_has_two_figures_with_a_target_each():
    text = describe(outcome("poisson", 79, itl={"p50": 0.008, "p99": 0.023, "max": 0.03}), [], H100)
    assert "vLLM 86, target 80: met" in text
    assert "23 ms between tokens, p99" in text and "vLLM 26, target 22: MISSED" in text


@pytest.mark.parametrize(
    ("row", "figure", "flags", "expected"),
    [
        ("schema", 9100, "", "0.910 times `mixed`; target 0.9: met"),
        ("top-p", 8900, "", "0.890 times `mixed`; target 0.9: MISSED"),
        ("mixed", 8600, "--deterministic", "target 0.85: met"),
        ("mixed", 8400, "--deterministic", "target 0.85: MISSED"),
    ],
)
def test_options_are_judged_by_their_share_of_the_plain_row(row, figure, flags, expected):
    rows = [outcome("mixed", 10000), outcome("mixed", 12000, "--kv-cache-dtype fp8"), outcome(row, figure, flags)]
    text = describe(rows[2], rows, H100)
    assert expected in text and text.count("target") == 1


def test_a_quantized_server_has_targets_of_its_own():
    assert "target 10,800: MISSED" in describe(outcome("mixed", 8700, "--quantization fp8"), [], H100)


def test_a_handoff_is_judged_against_the_fastest_lone_worker():
    rows = [outcome("handoff", 250), outcome("handoff", 200, "--x"), outcome("handoff", 240, "--prefill-workers 1")]
    text = describe(rows[2], rows, H100)
    assert "1.200 times" in text and "MISSED" in text


def test_no_row_starts_before_every_worker_has_the_arena(tmp_path):
    log = tmp_path / "log"
    log.write_text("decode: pages travel through the shared arena\nprefill: the store does not answer yet\n")
    wait_for_store(log, num_workers=1, seconds=0)
    with pytest.raises(BenchmarkError, match="had not attached the store"):
        wait_for_store(log, num_workers=2, seconds=0.2)


def test_a_smoke_run_goes_on_after_a_server_fails(tmp_path, capsys):
    plans = ["tiny single --no-such-flag", "tiny handoff interference schema"]
    assert main([*plans, "--smoke", "--runs", "1", "--patience", "5", "--out", str(tmp_path / "gpu.json")]) == 1
    failed, handoff, interference, schema = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert "--no-such-flag" in failed["error"]
    assert (handoff["error"], interference["error"], schema["error"]) == (None, None, None)
    assert (handoff["runs"][0]["pages_in_arena"], handoff["runs"][0]["arena_share"]) == (614 // 64, 1)
    assert "SMOKE RUN" in capsys.readouterr().out
