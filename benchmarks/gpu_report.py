"""The GPU benchmark's figures as text, each beside what it is judged against."""

import re
from dataclasses import dataclass, field

from benchmarks.references import REFERENCES, Reference
from benchmarks.rows import ROWS
from kvrelay.bench.summary import Figures, median
from kvrelay.bench.table import format_tiers
from kvrelay.shared.settings import format_size

HANDOFF_TARGET = 1.15
_LEAST_EXPERT_SPREAD = 0.8  # Random weights may send all tokens to a few experts, which would flatter a row.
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
    model = " ".join([outcome.shape, *re.findall(r"--quantization[ =](\S+)", outcome.flags)])
    if reference := REFERENCES.get(model, {}).get(outcome.row):
        lines.append(_beside(outcome.figure, reference))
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


def _beside(figure: float, reference: Reference) -> str:
    floor, target = reference.floor, reference.target
    known = {"mini-sglang": reference.mini_sglang, "vLLM": reference.vllm, "floor": floor, "target": target}
    text = "on an H100: " + ", ".join(f"{name} {value:,}" for name, value in known.items() if value)
    if target is None:
        return text
    return f"{text}: {_verdict(figure >= target if floor > target else figure <= target)}"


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
    if figures.get("hit_rate"):
        lines.append(f"hit rate: {figures['hit_rate']:.1%}")
    if spread := figures.get("expert_spread"):
        verdict = f"target {_LEAST_EXPERT_SPREAD:.0%}: {_verdict(spread >= _LEAST_EXPERT_SPREAD)}"
        lines.append(f"experts that a step touches: {spread:.1%} of what uniform routing gives; {verdict}")
    if samples := outcome.runs[0].get("rss_bytes"):
        fifths = [samples[(len(samples) - 1) * fifth // 5] for fifth in range(6)]
        lines.append("RSS without the arena, start to end: " + ", ".join(format_size(sum(s.values())) for s in fifths))
    return lines


def _verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
