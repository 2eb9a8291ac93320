"""What a thinking budget needs to know of a model's format."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ThinkingMarkers:
    """Each is text, in which a special token stands as its spelling."""

    opener: str  # A turn that thinks begins with this, white space aside.
    closer: str  # Thinking ends at the first of these.
    ending: str  # This is forced when the budget is spent. It holds the closer, and what must precede the answer.
    is_open: bool = False  # The prompt ends inside thinking.
