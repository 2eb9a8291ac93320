"""What a front door refuses to start with. tests/system/test_lora.py has the catalog at work."""

import pytest

from benchmarks.adapters import write_adapter
from kvrelay.services.tokenizer.adapters.catalog import Catalog
from kvrelay.services.tokenizer.settings import TokenizerSettings
from kvrelay.shared.errors import StartupError
from tests.support.models import tiny_model
from tests.support.scripted_door import cached_model


@pytest.mark.parametrize(
    ("lora", "pin", "reason"),
    [
        (["a={}/missing"], (), "--lora a: .* is not a folder"),
        (["a={}/.."], (), "--lora a: .* has no adapter_config.json"),
        (["a={}", "a={}"], (), "names 'a' twice"),
        (["a={}"], ("b",), "--lora-pin names 'b'"),
    ],
)
def test_bad_flags_stop_the_start(tmp_path, lora, pin, reason):
    folder = write_adapter(tiny_model(), tmp_path / "adapter", 2, 0)
    settings = TokenizerSettings(lora=tuple(flag.format(folder) for flag in lora), lora_pin=pin)
    with pytest.raises(StartupError, match=reason):
        Catalog(settings, cached_model(model=str(tiny_model())), fleet=None)
