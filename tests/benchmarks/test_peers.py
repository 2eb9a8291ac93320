import contextlib
import re

import pytest

from benchmarks import peers, two_stores
from benchmarks.gpu import SHAPES


def test_checked_pages_cross_between_two_stores(capsys):
    peers.report(peers.Workload(chain_pages=1), [8], contextlib.nullcontext())
    assert re.search(r"^ +8 +[\d.]+ +[\d.]+ +the default$", capsys.readouterr().out, re.MULTILINE)


@pytest.mark.large
def test_a_hand_off_and_reuse_cross_between_two_stores(capsys):
    two_stores.main([str(SHAPES / "tiny"), "--smoke", "--documents", "2", "--kv-cache-tokens", "8192"])
    printed = capsys.readouterr().out
    assert "2,880 handoff" in printed and "1,152 memory" in printed
