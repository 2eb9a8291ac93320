"""A limit on how long a look-up waits for the store's backend. The client sends it, and the store keeps it."""

from dataclasses import dataclass


@dataclass
class Patience:
    """Belongs to one caller, which may pass it to several look-ups in a row. Once it has run out, none waits."""

    seconds: float
    # Whether an answer has left the backend out, and so may count too few pages.
    has_run_out: bool = False

    def run_out(self) -> None:
        self.seconds, self.has_run_out = 0.0, True
