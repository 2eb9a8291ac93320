"""`kvrelay`, with a step loop that obeys the file $ORDERS: `hang`, `crash`, or seconds to sleep in each step."""

import os
import sys
import time
from pathlib import Path

from kvrelay.cli import main
from kvrelay.shared.engine.loop import Engine


def obeying(turn, orders):
    def sabotaged_turn(engine):
        while (order := orders.read_text()) == "hang":
            time.sleep(0.05)
        if order == "crash":
            raise RuntimeError("ordered to crash")
        if order and engine.scheduler.running:
            time.sleep(float(order))
        turn(engine)

    return sabotaged_turn


if __name__ == "__main__":
    Engine.turn = obeying(Engine.turn, Path(os.environ["ORDERS"]))
    sys.exit(main())
