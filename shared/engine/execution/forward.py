"""Runs a step plan through the decoder, without ever waiting for the device."""

import torch
from torch import Tensor

from kvrelay.shared.engine.execution.cuda_steps import CudaSteps
from kvrelay.shared.engine.execution.graphs import graph_bytes
from kvrelay.shared.engine.execution.threads import ThreadShare
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.kernels.batch import Batch, Spans, integers, ranges
from kvrelay.shared.kernels.reference import decoder as reference
from kvrelay.shared.lora.device import DeviceSlots, TritonSlots
from kvrelay.shared.models.config import ModelConfig
from kvrelay.shared.models.decoder import Decoder


class Forward:
    """Owns the page table, and `last_tokens`: what was last sampled for each of its rows."""

    def __init__(
        self,
        decoder: Decoder,
        kv: Tensor,
        *,
        page_size: int,
        max_rows: int,
        max_model_len: int,
        max_batch_tokens: int,
        graphs: bool = True,
        slots: DeviceSlots | None = None,
    ) -> None:
        self._decoder, self._kv, self._slots = decoder, kv, slots
        self.last_tokens = torch.zeros(max_rows, dtype=torch.int32, device=kv.device)
        self._page_table = torch.zeros(max_rows, -(-max_model_len // page_size), dtype=torch.int32, device=kv.device)
        self._cuda, self._threads = None, ThreadShare()
        if decoder.ops is not reference:
            assert slots is None or isinstance(slots, TritonSlots)
            max_tokens = max(max_batch_tokens, max_rows)
            self._cuda = CudaSteps(
                decoder, kv, self._page_table, self.last_tokens, max_tokens, graphs and kv.is_cuda, slots
            )

    def warm_up(self) -> None:
        """Compiles and captures all that any step can need. Writes no page."""
        if self._cuda:
            self._cuda.warm_up()

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> Tensor:
        """The final hidden states that the plan asks for, in span order. They last until the next run."""
        counts = integers(plan.counts)
        spans = Spans(integers(plan.rows), integers(plan.starts), counts, counts.cumsum() - counts)
        if self._cuda:
            return self._cuda.run(plan, spans)

        self._threads.adjust()
        device = self._kv.device
        if plan.pages:
            self._page_table[plan.page_rows, plan.page_indices] = self._page_table.new_tensor(plan.pages)
        if not plan.rows:
            return self._decoder.embedding[:0]
        wanted = spans.tails(integers(plan.num_outputs))
        arrays = (
            plan.token_ids,
            ranges(spans.starts, counts),
            spans.rows.repeat(counts),
            ranges(wanted.offsets, wanted.counts),
        )
        token_ids, positions, rows, outputs = (torch.as_tensor(array, device=device) for array in arrays)
        queries = reference.Groups(spans), reference.Groups(wanted)
        batch = Batch(token_ids, positions, rows, outputs, *queries, self.last_tokens, self._page_table, self._kv)
        if self._slots and plan.has_adapters:
            batch.adapters, batch.output_adapters = self._slots.bind(plan, ranges(wanted.offsets, wanted.counts))
        return self._decoder.forward(batch)


def activation_bytes(
    config: ModelConfig, dtype: torch.dtype, max_batch_tokens: int, max_rows: int, graph_sets: int
) -> int:
    """An upper estimate of the memory that steps, graphs and `max_rows` logits take, besides weights and pool."""
    attention = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    per_token = dtype.itemsize * (3 * config.intermediate_size + 4 * config.hidden_size + 3 * attention)
    tokens = max(max_batch_tokens, max_rows)
    graphs = graph_sets * graph_bytes(per_token, dtype.itemsize * config.hidden_size, config.num_layers, tokens)
    # Half again a step's peak, as the allocator keeps blocks of sizes that later steps cannot use.
    return per_token * tokens * 3 // 2 + graphs + 2 * dtype.itemsize * max_rows * config.vocab_size
