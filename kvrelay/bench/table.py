"""A benchmark's report as tables."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

_LATENCIES = {
    "ttft_seconds": "first token (TTFT)",
    "itl_seconds": "inter-token (ITL)",
    "pause_seconds": "between messages",
    "e2e_seconds": "whole request",
}
_STATISTICS = ("mean", "p50", "p90", "p99", "max")
_ERRORS_SHOWN = 5


def print_report(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    figures, runs = report["median"], len(report["runs"])
    title = f"{report['workload']} on {report['server']} ({', '.join(report['models'])})"
    console.print(f"{title}, " + (f"median of {runs} runs" if runs > 1 else "one run"), soft_wrap=True)

    totals = Table(box=box.SIMPLE, show_header=False)
    totals.add_row("requests", f"{figures['requests']:,.0f} in {figures['seconds']:,.2f} s")
    for side in ("output", "input"):
        rate = figures[f"{side}_tokens_per_second"]
        totals.add_row(side, f"{rate:,.1f} tokens/s ({figures[f'{side}_tokens']:,.0f} tokens)")
    limits = f"TTFT <= {report['ttft_limit']:g} s, mean ITL <= {report['itl_limit']:g} s"
    rates = f"{figures['goodput_requests_per_second']:,.2f} of {figures['requests_per_second']:,.2f} requests/s"
    totals.add_row("goodput", f"{rates} ({limits})")
    totals.add_row("hit rate", "not reported" if figures["hit_rate"] is None else f"{figures['hit_rate']:.1%}")
    if figures["tokens_by_tier"]:
        totals.add_row("by tier", format_tiers(figures["tokens_by_tier"]))
    console.print(totals)

    latencies = Table("milliseconds", *(Column(name, justify="right") for name in _STATISTICS), box=box.SIMPLE)
    for name, label in _LATENCIES.items():
        if figures[name]:
            latencies.add_row(label, *(f"{figures[name][statistic] * 1000:,.1f}" for statistic in _STATISTICS))
    console.print(latencies)

    if errors := report["errors"]:
        console.print(f"{sum(errors.values())} requests failed, and are left out of the figures:")
        for message, count in list(errors.items())[:_ERRORS_SHOWN]:
            console.print(f"  {count} x {message!r}", soft_wrap=True)


def format_tiers(tokens_by_tier: dict[str, float]) -> str:
    return ", ".join(f"{tier} {tokens:,.0f}" for tier, tokens in tokens_by_tier.items() if tokens)
