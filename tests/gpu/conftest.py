import gc

import pytest


@pytest.fixture(scope="module", autouse=True)
def no_earlier_garbage():
    """Frees earlier modules' engines now, since freeing them later could fail a capture or skew a count of memory."""
    gc.collect()
