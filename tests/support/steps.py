"""Drives `Forward` the way a scheduler would, over a pool full of NaN."""

import random

import torch

from kvrelay.shared.cache.groups import CacheLayout, EveryPage, LayerCache
from kvrelay.shared.engine.execution.forward import Forward
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.scheduling.plan import LAST_SAMPLED, StepPlan
from kvrelay.shared.kernels.batch import NO_STATE
from kvrelay.shared.lora.linear import INPUT_KEY
from kvrelay.shared.models.config import load_config
from kvrelay.shared.models.decoder import load_decoder
from kvrelay.shared.models.mesh import Mesh


def load(folder, device="cpu", dtype=torch.float32, **options):
    return load_decoder(folder, load_config(folder), device=torch.device(device), dtype=dtype, **options)


def random_tokens(lengths, vocab_size=512, seed=0):
    rng = random.Random(seed)
    return [[rng.randrange(vocab_size) for _ in range(length)] for length in lengths]


class Stepper:
    """A window's old pages are filled with NaN as it moves on, since the real pool gives them to others."""

    def __init__(
        self, decoder, *, page_size=16, num_pages=128, kv_dtype=None, max_rows=16, max_batch_tokens=1024, slots=None
    ):
        self.decoder = decoder
        kv_dtype = kv_dtype or str(decoder.dtype).removeprefix("torch.")
        self.layout = decoder.config.cache_layout(kv_dtype, page_size, decoder.mesh.size)
        sizes = {"max_rows": max_rows, "max_tokens": decoder.config.max_position}
        num_slabs = num_pages * self.layout.num_tables + 2 * max_rows * self.layout.state_slabs
        self.pool = Pool(self.layout, decoder.mesh, decoder.device, num_slabs=num_slabs, **sizes)
        self.forward = Forward(decoder, self.pool, max_batch_tokens, {INPUT_KEY: slots} if slots else None)
        self.reset()

    def reset(self):
        self.pool.slabs.fill_(torch.nan)
        self._free = random.Random(0).sample(range(len(self.pool.slabs)), len(self.pool.slabs))
        self._lengths, self._held, self._states = {}, {}, {}

    def fork(self, source, row):
        """Starts `row` where `source` is, at a page's edge. They share the pages of full attention."""
        plan, self._lengths[row] = StepPlan(), self._lengths[source]
        for group in self.layout.groups:
            for table in group.tables:
                held = self._held[table, row] = self._held[table, source].copy()
                for page, slab in self._held[table, source].items():
                    if group is not self.layout.chain:
                        held[page] = self._free.pop()
                        self.pool.slabs[held[page]] = self.pool.slabs[slab]
                    plan.map_page(table, row, page, held[page])
        self.forward.run(plan)

    def step(self, spans, prefix_groups=()):
        """Runs spans of (row, tokens, number of outputs), each after what its row has. Returns float32 logprobs."""
        plan, layout = StepPlan(prefix_groups=list(prefix_groups)), self.layout
        for row, tokens, num_outputs in spans:
            start = self._lengths.get(row, 0)
            self._lengths[row] = end = start + len(tokens)
            plan.num_decodes += plan.num_decodes == len(plan.rows) and len(tokens) == num_outputs == 1
            plan.add_span(row, start, tokens, num_outputs)
            if layout.checkpoint:
                self._route_state(plan, row)
            for group in layout.groups:
                for table in group.tables:
                    held = self._held.setdefault((table, row), {})
                    for page in [page for page in held if page < group.first_needed(start // layout.page_size)]:
                        self.pool.slabs[held.pop(page)].fill_(torch.nan)
                    for page in range(layout.pages_for(start), layout.pages_for(end)):
                        held[page] = self._free.pop()
                        plan.map_page(table, row, page, held[page])
        hidden = self.forward.run(plan)
        assert hidden.shape == (sum(plan.num_outputs), self.decoder.config.hidden_size)
        return self.decoder.logits(hidden).float().log_softmax(-1).cpu() if self.decoder.can_generate else hidden

    def _route_state(self, plan, row):
        """A row's state is updated in place after an even number of tokens, and otherwise moves to its other one."""
        if row not in self._states:
            states = [[self._free.pop() for _ in range(self.layout.state_slabs)] for _ in range(2)]
            plan.new_states += states[0] + states[1]
            self._states[row] = [slabs[0] for slabs in states]
        plan.state_sources.append(self._states[row][0] if plan.starts[-1] else NO_STATE)
        if plan.starts[-1] % 2:
            self._states[row].reverse()
        plan.state_targets.append(self._states[row][0])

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


def grouped_steps(stepper, groups):
    """Steps of groups of (members, shared tokens): one that only decodes, and one with a prompt too.

    Returns the sequences, and results as `Stepper.ragged` does.
    """
    sequences, prefix_groups = [], []
    for seed, (members, length) in enumerate(groups):
        first, (prefix, *suffixes) = len(sequences), random_tokens([length] + [2] * members, seed=seed)
        stepper.step([(first, prefix, 0)])
        for row in range(first + 1, first + members):
            stepper.fork(first, row)
        sequences += [prefix + suffix for suffix in suffixes]
        prefix_groups += first, members, length
    spans = [(row, tokens[-2:-1], 1) for row, tokens in enumerate(sequences)]
    keys = [(row, len(tokens) - 2) for row, tokens in enumerate(sequences)]
    results = dict(zip(keys, stepper.step(spans, prefix_groups), strict=True))
    spans = [(row, tokens[-1:], 1) for row, tokens in enumerate(sequences)] + [(len(sequences), [5, 6, 7], 1)]
    sequences.append([5, 6, 7])
    keys = [(row, len(tokens) - 1) for row, tokens in enumerate(sequences)]
    return sequences, results | dict(zip(keys, stepper.step(spans, prefix_groups), strict=True))


def pool_of(content, mesh=Mesh()):
    """A pool with this rank's heads of `content`: [pages, heads, layers, 2, page size, head size]."""
    num_pages, num_heads, num_layers, _, page_size, head_dim = content.shape
    name = "fp8" if content.element_size() == 1 else str(content.dtype).removeprefix("torch.")
    layout = CacheLayout([LayerCache(EveryPage(), num_heads, head_dim)] * num_layers, name, page_size, mesh.size)
    pool = Pool(layout, mesh, content.device, num_slabs=num_pages, max_rows=1, max_tokens=1)
    pool.view(layout.chain).copy_(content[:, mesh.heads(num_heads)])
    return pool
