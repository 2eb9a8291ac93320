"""Exports how tokens spread over the experts. The counts are read from the device at scrape time, never by a step."""

from collections.abc import Iterator

import torch
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from torch import Tensor

from kvrelay.shared.kernels.expert_usage import STEPS, TOUCHED_IF_UNIFORM, by_expert


class ExpertsCollector(Collector):
    """Reads rank 0's counts on the thread that serves /metrics. Its own stream keeps it from waiting for the steps."""

    def __init__(self, usage_by_layer: dict[int, Tensor]) -> None:
        """Make it between steps. It forgets those so far, which only warmed the engine up."""
        self._usage_by_layer = usage_by_layer
        for usage in usage_by_layer.values():
            usage.zero_()
        self._stream = None
        if (device := next(iter(usage_by_layer.values())).device).type == "cuda":
            self._stream = torch.cuda.Stream(device)
            self._stream.wait_stream(torch.cuda.current_stream(device))

    def collect(self) -> Iterator[Metric]:
        with torch.cuda.stream(self._stream):
            usage = torch.stack(list(self._usage_by_layer.values()), 1).cpu()
        tokens, touches = by_expert(usage)

        help = "Tokens routed to the experts of this number, in all layers."
        by_number = CounterMetricFamily("kvrelay_expert_tokens", help, labels=["expert"])
        for expert, count in enumerate(tokens.sum(1).tolist()):
            by_number.add_metric([str(expert)], count)
        yield by_number

        help = "The tokens of the layer's busiest expert over its average expert's, since the start."
        imbalance = GaugeMetricFamily("kvrelay_expert_imbalance", help, labels=["layer"])
        for layer, counts in zip(self._usage_by_layer, tokens.T, strict=True):
            if counts.any():
                imbalance.add_metric([str(layer)], float(counts.max() / counts.mean()))
        yield imbalance

        help = "Runs of a layer's experts: one for each step and layer."
        yield CounterMetricFamily("kvrelay_expert_runs", help, value=float(usage[STEPS].sum()))
        help = "The distinct experts of each run, summed."
        yield CounterMetricFamily("kvrelay_experts_touched", help, value=float(touches.sum()))
        help, expected = "What that sum would be under uniform routing.", float(usage[TOUCHED_IF_UNIFORM].sum())
        yield CounterMetricFamily("kvrelay_experts_touched_if_uniform", help, value=expected)
