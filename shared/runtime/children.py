"""What a Python process that we start must know."""

import os
import sys


def same_imports() -> dict[str, str]:
    """Variables that make `python -m` import what this process does, and not what lies in the current folder."""
    return {"PYTHONSAFEPATH": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
