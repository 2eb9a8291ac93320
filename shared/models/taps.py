"""Names the hidden states that a drafting head reads of its target."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Taps:
    """Which of a model's hidden states a head reads. They lie side by side, from the shallowest to the deepest."""

    depths: tuple[int, ...] = ()  # Each stands for the residual after this many layers. They ascend.
    final: bool = False  # The result of the final norm, which the output layer reads, comes last.

    def __len__(self) -> int:
        return len(self.depths) + (1 if self.final else 0)

    def reach_past(self, depth: int) -> bool:
        return self.final or any(each > depth for each in self.depths)
