from tests.system.chaos import run_chaos


def test_a_short_chaos_run_changes_no_stream(tmp_path):
    report = run_chaos(tmp_path, seed=0, num_requests=96, num_faults=6, longest_freeze=3.0)
    assert not report.problems
    assert all(report.figures[name] for name in ("hand-offs completed", "cancelled", "streams moved off a lost worker"))
