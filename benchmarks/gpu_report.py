"""The GPU benchmark's figures as text, each beside what it is judged against."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

from benchmarks.references import CARD, DETERMINISTIC_SHARE, HANDOFF_TARGET, REFERENCES
from benchmarks.rows import ROWS
from kvrelay.bench.summary import Figures, median
from kvrelay.bench.table import format_tiers
from kvrelay.shared.settings import format_size

_DETERMINISTIC = "--deterministic"
_LEAST_EXPERT_SPREAD = 0.8  # Random weights may send all tokens to a few experts, which would flatter a row.

_Verdict = Callable[[bool], str]  # It puts in words whether a figure reached its target.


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


def describe(outcome: Outcome, everything: list[Outcome], card: str) -> str:
    """Targets are called met or missed only on the card that they were set for."""
    head = " ".join(filter(None, [outcome.shape, outcome.flags, outcome.row]))
    lines = []
    if outcome.runs:
        row, verdict = ROWS[outcome.row], _judged if CARD in card else _not_judged
        lines = [f"{_runs([run['figure'] for run in outcome.runs], row.unit)}; took {outcome.seconds:.0f} s"]
        lines += _beside_reference(outcome, outcome.row, outcome.figure, verdict)
        lines += _beside_other_rows(outcome, everything, verdict)
        for unit, figure_of in row.other_figures.items():
            figures = [figure_of(run) for run in outcome.runs]
            lines.append(_runs(figures, unit))
            lines += _beside_reference(outcome, f"{outcome.row} {unit}", median(figures), verdict)
        lines += _details(outcome, verdict)
    if outcome.error:
        lines.insert(0, f"FAILED: {outcome.error}")
    return f"{head}: " + "\n    ".join(lines)


def _runs(figures: list[float], unit: str) -> str:
    return f"{_number(median(figures))} {unit} (runs: {' '.join(map(_number, figures))})"


def _beside_reference(outcome: Outcome, name: str, figure: float, verdict: _Verdict) -> list[str]:
    model = " ".join([outcome.shape, *re.findall(r"--quantization[ =](\S+)", outcome.flags)])
    if not (reference := REFERENCES.get(model, {}).get(name)):
        return []
    target = None if _DETERMINISTIC in outcome.flags.split() else reference.target
    known = {"mini-sglang": reference.mini_sglang, "vLLM": reference.vllm, "floor": reference.floor, "target": target}
    text = "on an H100: " + ", ".join(f"{label} {value:,}" for label, value in known.items() if value)
    if target is None:
        return [text]
    return [f"{text}: {verdict(figure >= target if ROWS[outcome.row].is_rate else figure <= target)}"]


def _beside_other_rows(outcome: Outcome, everything: list[Outcome], verdict: _Verdict) -> list[str]:
    lines = []
    row, flags = ROWS[outcome.row], outcome.flags.split()
    alike = [other for other in everything if other.shape == outcome.shape and other.runs and other is not outcome]
    same_row = [other for other in alike if other.row == outcome.row]
    if outcome.row == "handoff" and outcome.has_prefill:
        if lone := [other.figure for other in same_row if not other.has_prefill]:
            ratio = outcome.figure / min(lone)
            judged = f"floor 1.0, target {HANDOFF_TARGET}: {verdict(ratio <= HANDOFF_TARGET)}"
            lines.append(f"{ratio:.3f} times the fastest lone decode worker's {_number(min(lone))} ms; {judged}")
    elif _DETERMINISTIC in flags and row.is_rate:
        flags.remove(_DETERMINISTIC)
        if without := [other.figure for other in same_row if other.flags.split() == flags]:
            ratio = outcome.figure / max(without)
            judged = f"target {DETERMINISTIC_SHARE}: {verdict(ratio >= DETERMINISTIC_SHARE)}"
            lines.append(f"{ratio:.3f} times the {_number(max(without))} without {_DETERMINISTIC}; {judged}")
    elif flags and (plain := [other.figure for other in same_row if not other.flags]):
        lines.append(f"{outcome.figure / plain[0]:.3f} times the plain lone decode worker's {_number(plain[0])}")
    mixed = [other.figure for other in alike if (other.row, other.flags) == ("mixed", outcome.flags)]
    if mixed and (share := row.share_of_mixed):
        ratio = outcome.figure / max(mixed)
        lines.append(f"{ratio:.3f} times `mixed`; target {share}: {verdict(ratio >= share)}")
    return lines


def _details(outcome: Outcome, verdict: _Verdict) -> list[str]:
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
        judged = f"target {_LEAST_EXPERT_SPREAD:.0%}: {verdict(spread >= _LEAST_EXPERT_SPREAD)}"
        lines.append(f"experts that a step touches: {spread:.1%} of what uniform routing gives; {judged}")
    if samples := outcome.runs[0].get("rss_bytes"):
        fifths = [samples[(len(samples) - 1) * fifth // 5] for fifth in range(6)]
        lines.append("RSS without the arena, start to end: " + ", ".join(format_size(sum(s.values())) for s in fifths))
    return lines


def _judged(met: bool) -> str:
    return "met" if met else "MISSED"


def _not_judged(met: bool) -> str:
    return "not judged on this card"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
