"""Drives `Forward` the way a scheduler would, over a pool full of NaN."""

import random

import torch

from kvrelay.shared.engine.execution.forward import Forward
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED, NO_ADAPTER, StepPlan
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.weights.loading import load_decoder


def load(folder, device="cpu", dtype=torch.float32, **options):
    return load_decoder(folder, load_config(folder), device=torch.device(device), dtype=dtype, **options)


def random_tokens(lengths, vocab_size=512, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


class Stepper:
    def __init__(
        self, decoder, *, page_size=16, num_pages=128, kv_dtype=None, max_rows=16, max_batch_tokens=1024, slots=None
    ):
        config = decoder.config
        heads = config.num_kv_heads // decoder.shard.size
        shape = (num_pages, heads, config.num_layers, 2, page_size, config.head_dim)
        self.decoder, self.page_size = decoder, page_size
        self.kv = torch.full(shape, torch.nan, dtype=kv_dtype or decoder.dtype, device=decoder.device)
        limits = {"max_rows": max_rows, "max_model_len": config.max_position, "max_batch_tokens": max_batch_tokens}
        self.forward = Forward(decoder, self.kv, page_size=page_size, slots=slots, **limits)
        self.adapter_slot = lambda row: NO_ADAPTER
        self.reset()

    def reset(self):
        self.kv.fill_(torch.nan)
        self._free = random.Random(0).sample(range(len(self.kv)), len(self.kv))
        self._lengths = {}

    def step(self, spans):
        """Runs spans of (row, tokens, number of outputs), each after what its row has. Returns float32 logprobs."""
        plan = StepPlan()
        for row, tokens, num_outputs in spans:
            start = self._lengths.get(row, 0)
            self._lengths[row] = end = start + len(tokens)
            plan.num_decodes += plan.num_decodes == len(plan.rows) and len(tokens) == num_outputs == 1
            plan.rows.append(row)
            plan.starts.append(start)
            plan.counts.append(len(tokens))
            plan.num_outputs.append(num_outputs)
            plan.adapter_slots.append(self.adapter_slot(row))
            plan.token_ids += tokens
            for index in range(-(-start // self.page_size), -(-end // self.page_size)):
                plan.page_rows.append(row)
                plan.page_indices.append(index)
                plan.pages.append(self._free.pop())
        hidden = self.forward.run(plan)
        assert hidden.shape == (sum(plan.num_outputs), self.decoder.config.hidden_size)
        return self.decoder.logits(hidden).float().log_softmax(-1).cpu() if self.decoder.can_generate else hidden

    def ragged(self, sequences, *, chunks=(1, 1, 2, 7, 30, 64), seed=0):
        """Feeds the sequences in random chunks, side by side. Returns {(sequence, position): logprobs}."""
        rng, results = random.Random(seed), {}
        while pending := [row for row, tokens in enumerate(sequences) if self._lengths.get(row, 0) < len(tokens)]:
            spans, keys = [], []
            for row in pending:
                start = self._lengths.get(row, 0)
                tokens = sequences[row][start : start + rng.choice(chunks)]
                end = start + len(tokens)
                wanted = rng.choice([1, 1, len(tokens), int(end == len(sequences[row]))])
                keys += [(row, position) for position in range(end - wanted, end)]
                if rng.random() < 0.5:
                    self.forward.last_tokens[row], tokens = tokens[0], [LAST_SAMPLED, *tokens[1:]]
                spans.append((row, tokens, wanted))
            results.update(zip(keys, self.step(spans), strict=True))
        return results


def worst_error(results, references):
    """The largest difference between `Stepper.ragged`'s logprobs and each sequence's reference. NaN if any is."""
    return torch.stack([found - references[row][position] for (row, position), found in results.items()]).abs().max()
