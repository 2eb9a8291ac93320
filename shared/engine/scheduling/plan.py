"""The record that crosses from the scheduler to the device: one step, in plain integers."""

from dataclasses import dataclass, field

LAST_SAMPLED = -1
"""Stands for the token last sampled for the span's row, which the device has before the host does."""

NO_ADAPTER = -1


@dataclass(slots=True)
class StepPlan:
    """A ragged batch. Span i computes positions `starts[i]` to `starts[i] + counts[i]` of the sequence in `rows[i]`.

    The first `num_decodes` spans have one token and one output each. Other spans may have any length, one included.
    """

    rows: list[int] = field(default_factory=list)  # of the page table; a running sequence keeps its row
    starts: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    num_outputs: list[int] = field(default_factory=list)  # how many of the span's last hidden states are wanted
    adapter_slots: list[int] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)  # the spans' tokens, end to end
    num_decodes: int = 0
    # Changes to the page table, made before the step: `table[page_rows[j], page_indices[j]] = pages[j]`.
    # No cell appears twice. Cells past a sequence's length are stale, and so are the slots past it in its last page.
    page_rows: list[int] = field(default_factory=list)
    page_indices: list[int] = field(default_factory=list)
    pages: list[int] = field(default_factory=list)

    @property
    def has_adapters(self) -> bool:
        return self.adapter_slots.count(NO_ADAPTER) < len(self.adapter_slots)
