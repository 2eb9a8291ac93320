"""Runs the front door's stepwise work without an event loop."""


def finish(steps, sizes=None):
    """The result. `sizes` gets the size of each step."""
    while True:
        try:
            size = next(steps)
        except StopIteration as stop:
            return stop.value
        if sizes is not None:
            sizes.append(size)
