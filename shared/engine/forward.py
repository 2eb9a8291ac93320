"""Runs a step plan through the decoder."""

import numpy as np
import torch
from torch import Tensor

from kvrelay.shared.engine.plan import StepPlan
from kvrelay.shared.kernels import twins
from kvrelay.shared.kernels.batch import Batch, Spans, ranges
from kvrelay.shared.models.config import ModelConfig
from kvrelay.shared.models.decoder import Decoder


class Forward:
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
    ) -> None:
        self._decoder, self._kv = decoder, kv
        self.last_tokens = torch.zeros(max_rows, dtype=torch.int32, device=kv.device)
        self._page_table = torch.zeros(max_rows, -(-max_model_len // page_size), dtype=torch.int32, device=kv.device)

    def warm_up(self) -> None:
        pass

    @torch.inference_mode()
    def run(self, plan: StepPlan) -> Tensor:
        if plan.pages:
            self._page_table[plan.page_rows, plan.page_indices] = torch.tensor(plan.pages, dtype=torch.int32)
        if not plan.rows:
            return self._decoder.embedding[:0]
        counts = np.array(plan.counts)
        spans = Spans(np.array(plan.rows), np.array(plan.starts), counts, counts.cumsum() - counts)
        wanted = spans.tails(np.array(plan.num_outputs))
        batch = Batch(
            torch.tensor(plan.token_ids),
            torch.from_numpy(ranges(spans.starts, counts)),
            torch.from_numpy(spans.rows.repeat(counts)),
            torch.from_numpy(ranges(wanted.offsets, wanted.counts)),
            twins.Groups(spans),
            twins.Groups(wanted),
            self.last_tokens,
            self._page_table,
            self._kv,
        )
        return self._decoder.forward(batch)


def activation_bytes(config: ModelConfig, dtype: torch.dtype, max_batch_tokens: int, max_rows: int) -> int:
    per_token = 3 * config.intermediate_size + 5 * config.hidden_size + 4 * config.num_heads * config.head_dim
    return 2 * dtype.itemsize * (max_batch_tokens * per_token + max_rows * config.vocab_size)
