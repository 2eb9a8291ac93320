import contextlib
import re

from benchmarks import peers


def test_checked_pages_cross_between_two_stores(capsys):
    peers.report(peers.Workload(chain_pages=1), [8], contextlib.nullcontext())
    assert re.search(r"^ +8 +[\d.]+ +[\d.]+ +the default$", capsys.readouterr().out, re.MULTILINE)
