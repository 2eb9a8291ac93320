"""Adapters made by peft, what peft computes with them, and checks of the kernels that run on the CPU and on a GPU."""

import numpy as np
import torch

from kvrelay.shared.kernels.reference import lora
from kvrelay.shared.lora.device import add_slots
from kvrelay.shared.lora.files import read_adapter
from kvrelay.shared.lora.settings import NO_SLOT, LoraSettings
from tests.support.steps import Stepper

RECIPES = {
    "everywhere": {"r": 8, "lora_alpha": 4, "target_modules": "all-linear"},
    "attention": {"r": 20, "lora_alpha": 3, "use_rslora": True, "target_modules": ["q_proj", "v_proj"]},
    "patterns": {
        "r": 3,
        "lora_alpha": 2,
        "target_modules": ["k_proj", "o_proj", "up_proj", "1.mlp.down_proj"],
        "rank_pattern": {"up_proj": 33, r"^model\.layers\.0\.self_attn\.k_proj": 1},
        "alpha_pattern": {r"layers\.1\..*": 7},
    },
}


class Peft:
    """The model with one adapter for each of `recipes`, saved under `folder`. The name None is the base model."""

    def __init__(self, model, folder, recipes=RECIPES):
        from peft import LoraConfig, PeftModel
        from transformers import AutoModelForCausalLM

        torch.manual_seed(0)
        configs = {name: LoraConfig(init_lora_weights=False, **recipe) for name, recipe in recipes.items()}
        first, *others = configs
        self._model = PeftModel(AutoModelForCausalLM.from_pretrained(model), configs[first], first)
        for name in others:
            self._model.add_adapter(name, configs[name])
        self._model.eval().save_pretrained(folder, save_embedding_layers=False)
        self.folders = {name: folder / name for name in recipes}

    def run(self, name, token_ids):
        with torch.no_grad():
            ids, names = torch.tensor([token_ids]), [name or "__base__"]
            return self._model(input_ids=ids, adapter_names=names, output_hidden_states=True)

    def merged(self, folder):
        """Saves the model with the first adapter in its weights, which is the last use of this object."""
        self._model.merge_and_unload().save_pretrained(folder)
        return folder

    def logprobs(self, name, token_ids):
        return self.run(name, token_ids).logits[0].log_softmax(-1)

    def assert_greedy(self, name, prompt, output):
        assert output
        logprobs = self.logprobs(name, prompt + output)[len(prompt) - 1 : -1]
        assert (logprobs.max(-1).values - logprobs[range(len(output)), output]).max() < 1e-3  # rounding may break a tie


def adapted_stepper(decoder, folders, max_rank=48, max_rows=16, **options):
    """Row i uses the adapter in `folders[i % len(folders)]`, or none if that is None. Slot i holds it."""
    slots = add_slots(decoder, LoraSettings(max_loras=len(folders), max_lora_rank=max_rank), max_rows)
    for slot, folder in enumerate(folders):
        if folder:
            slots.load(slot, read_adapter(folder, decoder.config).id, str(folder))
    for row in range(max_rows):
        slots.assign(row, row % len(folders) if folders[row % len(folders)] else NO_SLOT)
    return Stepper(decoder, slots=slots, max_rows=max_rows, **options)


def check_kernels(device, dtype, num_tokens, inputs, widths, parts_dtype):
    """Against the reference: four slots of unlike ranks, in memory that is NaN wherever no adapter lies."""
    from kvrelay.shared.kernels.triton import lora as triton_lora
    from tests.support.kernels import TOLERANCE, assert_close, randn

    torch.manual_seed(0)
    values = torch.full((4, 48 * (len(widths) * inputs + sum(widths)) + 16), torch.nan, dtype=dtype, device=device)
    locators = torch.zeros(4, 1 + len(widths), 2, dtype=torch.int64)
    for slot, ranks in enumerate([(16, 16, 16), (48, 0, 32), (0, 16, 0), (32, 48, 16)]):
        offset = 16
        for segment, (rank, width) in enumerate(zip(ranks, widths, strict=False)):
            size = rank * (inputs + width)
            values[slot, offset : offset + size] = randn(device, dtype, size) * (rank * inputs or 1) ** -0.25
            locators[slot, 1 + segment] = torch.tensor([rank, offset])
            offset += size
    slots = np.random.default_rng(0).choice([-1, 0, 1, 2, 3], num_tokens, p=[0.2, 0.1, 0.5, 0.1, 0.1])
    x, parts = randn(device, dtype, num_tokens, inputs), randn(device, parts_dtype, 2, num_tokens, sum(widths))
    x[torch.from_numpy(slots < 0)] = torch.nan
    groups = [
        (torch.from_numpy(np.flatnonzero(slots == slot)).to(device), values[slot].float(), locators[slot].tolist())
        for slot in range(4)
    ]
    expected = lora.add_adapters(parts.float().clone(), x.float(), groups, 1, widths)
    tiles = np.full(lora.tiles_shape(num_tokens, 4), -1, np.int32)
    lora.fill_tiles(tiles, slots)
    tiles, locators = torch.from_numpy(tiles).to(device), locators.to(device)
    found = triton_lora.add_adapters(parts, x, tiles, 1, widths, values=values, locators=locators, max_rank=48)
    assert_close(found.flatten(0, 1), expected.flatten(0, 1), TOLERANCE[dtype])
