import ctypes.util
import os
import shutil

import pytest

# Tests run side by side, on tiny models: threads would only fight.
os.environ.setdefault("OMP_NUM_THREADS", "1")
for name in [name for name in os.environ if name.startswith("KVRELAY_")]:
    del os.environ[name]

# Asking torch would cost every test run its import.
HAS_GPU = bool(shutil.which("nvidia-smi") or ctypes.util.find_library("cuda"))
if not HAS_GPU:
    os.environ.setdefault("TRITON_INTERPRET", "1")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")
