"""The GPU benchmark's figures as text, each beside what it is judged against."""

from dataclasses import dataclass, field

from benchmarks.rows import ROWS
from kvrelay.bench.summary import Figures, median
from kvrelay.bench.table import format_tiers
from kvrelay.shared.settings import format_size

# On an H100 80GB: (mini-sglang, the card's floor, our target). docs/benchmarking.md says where they come from.
REFERENCES = {
    ("llama-3.1-8b", "single"): (158, 201, 165),
    ("llama-3.1-8b", "mixed"): (8245, 10419, 8650),
    ("llama-3.1-8b", "prefill"): (34574, 49546, 36600),
    ("llama-3.1-8b", "reuse"): (12.6, 1.9, 3.5),
    ("qwen3-0.6b", "single"): (605, 2446, 750),
    ("qwen3-0.6b", "mixed"): (18673, 25948, 19500),
}
HANDOFF_TARGET = 1.15
_SHARES_OF_MIXED = {"burst": 1, "lora": 0.8}  # These rows' targets are shares of `mixed`.


@dataclass
class Outcome:
    """One row on one server."""

    shape: str
    flags: str  # The plan gave the server these, beyond the benchmark's own.
    has_prefill: bool
    row: str
    runs: list[Figures] = field(default_factory=list)
    seconds: float = 0.0
    error: str | None = None

    @property
    def figure(self) -> float:
        return median([run["figure"] for run in self.runs])


def describe(outcome: Outcome, everything: list[Outcome]) -> str:
    head = " ".join(filter(None, [outcome.shape, outcome.flags, outcome.row]))
    lines = []
    if outcome.runs:
        each = " ".join(_number(run["figure"]) for run in outcome.runs)
        figure = f"{_number(outcome.figure)} {ROWS[outcome.row].unit} (runs: {each}; took {outcome.seconds:.0f} s)"
        lines = [figure, *_comparisons(outcome, everything), *_details(outcome)]
    if outcome.error:
        lines.insert(0, f"FAILED: {outcome.error}")
    return f"{head}: " + "\n    ".join(lines)


def _comparisons(outcome: Outcome, everything: list[Outcome]) -> list[str]:
    lines = []
    if reference := REFERENCES.get((outcome.shape, outcome.row)):
        peer, floor, target = reference
        met = outcome.figure >= target if floor > target else outcome.figure <= target
        lines.append(f"on an H100: peer {peer:,}, floor {floor:,}, target {target:,}: {_verdict(met)}")
    alike = [other for other in everything if other.shape == outcome.shape and other.runs and other is not outcome]
    same_row = [other for other in alike if other.row == outcome.row]
    if outcome.row == "handoff" and outcome.has_prefill:
        if lone := [other.figure for other in same_row if not other.has_prefill]:
            ratio = outcome.figure / min(lone)
            verdict = f"floor 1.0, target {HANDOFF_TARGET}: {_verdict(ratio <= HANDOFF_TARGET)}"
            lines.append(f"{ratio:.3f} times the fastest lone decode worker's {_number(min(lone))} ms; {verdict}")
    elif outcome.flags and (plain := [other.figure for other in same_row if not other.flags]):
        lines.append(f"{outcome.figure / plain[0]:.3f} times the plain lone decode worker's {_number(plain[0])}")
    mixed = [other.figure for other in alike if (other.row, other.flags) == ("mixed", outcome.flags)]
    if mixed and (share := _SHARES_OF_MIXED.get(outcome.row)):
        ratio = outcome.figure / max(mixed)
        lines.append(f"{ratio:.3f} times `mixed`; target {share}: {_verdict(ratio >= share)}")
    return lines


def _details(outcome: Outcome) -> list[str]:
    figures = median([{name: value for name, value in run.items() if name != "rss_bytes"} for run in outcome.runs])
    share = "none were full" if figures["arena_share"] is None else f"{figures['arena_share']:.1%}"
    pages = f"pages that reached the arena: {figures['pages_in_arena']:,.0f} ({share})"
    latencies = {"TTFT": figures["ttft_seconds"], "ITL": figures["itl_seconds"]}
    if "long_prompts" in figures:
        latencies |= {"pause": figures["pause_seconds"], "long prompts' TTFT": figures["long_prompts"]["ttft_seconds"]}
    spreads = [
        f"{name} " + "/".join(_number(latency[statistic] * 1000) for statistic in ("p50", "p99", "max"))
        for name, latency in latencies.items()
        if latency
    ]
    lines = [f"tokens: {format_tiers(figures['tokens_by_tier'])}; {pages}", "ms, p50/p99/max: " + ", ".join(spreads)]
    if samples := outcome.runs[0].get("rss_bytes"):
        fifths = [samples[(len(samples) - 1) * fifth // 5] for fifth in range(6)]
        lines.append("RSS without the arena, start to end: " + ", ".join(format_size(sum(s.values())) for s in fifths))
    return lines


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
