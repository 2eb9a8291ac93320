"""What stands in for the operations that have no deterministic form."""

from typing import NoReturn


def uncovered(*args: object, **options: object) -> NoReturn:
    """A worker refuses the models that would call it; see `worker.determinism`."""
    raise NotImplementedError("this operation has no deterministic kernel")
