import argparse
import json

import pytest
from tokenizers import Tokenizer

from benchmarks.gpu import ALL_PLANS, SHAPES, Plan, main, parse_plan
from benchmarks.gpu_report import Outcome, describe
from benchmarks.rows import ROWS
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


def outcome(row, figure, flags=""):
    run = {"figure": figure, "tokens_by_tier": {"computed": 5}, "pages_in_arena": 3, "arena_share": 0.75}
    return Outcome("llama-3.1-8b", flags, "prefill" in flags, row, [run | {"ttft_seconds": None, "itl_seconds": None}])


@pytest.mark.parametrize(
    ("row", "figure", "verdict"),
    [("mixed", 8700, "met"), ("mixed", 8600, "MISSED"), ("reuse", 3.4, "met"), ("reuse", 3.6, "MISSED")],
)
def test_verdicts_know_which_way_is_better(row, figure, verdict):
    assert f": {verdict}" in describe(outcome(row, figure), [])


def test_a_quantized_server_has_targets_of_its_own():
    assert "target 10,800: MISSED" in describe(outcome("mixed", 8700, "--quantization fp8"), [])


def test_a_handoff_is_judged_against_the_fastest_lone_worker():
    rows = [outcome("handoff", 250), outcome("handoff", 200, "--x"), outcome("handoff", 240, "--prefill-workers 1")]
    text = describe(rows[2], rows)
    assert "1.200 times" in text and "MISSED" in text


def test_a_smoke_run_goes_on_after_a_server_fails(tmp_path, capsys):
    plans = ["tiny single --no-such-flag", "tiny handoff interference"]
    assert main([*plans, "--smoke", "--runs", "1", "--patience", "5", "--out", str(tmp_path / "gpu.json")]) == 1
    failed, handoff, interference = json.loads((tmp_path / "gpu.json").read_text())["rows"]
    assert "--no-such-flag" in failed["error"]
    assert (handoff["error"], interference["error"]) == (None, None)
    assert (handoff["runs"][0]["pages_in_arena"], handoff["runs"][0]["arena_share"]) == (614 // 64, 1)
    assert "SMOKE RUN" in capsys.readouterr().out
