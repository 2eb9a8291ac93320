"""Loads a model that transformers runs, and holds it to transformers' own attention before it serves.

Two short prompts run side by side, most of their tokens one at a time, as streams do. A model that keeps other state,
mixes tokens outside attention or ignores the positions that it is given then answers differently.
"""

import random
from pathlib import Path

import torch
from torch import Tensor

from kvrelay.shared.engine.execution.forward import Forward
from kvrelay.shared.engine.execution.pool import Pool
from kvrelay.shared.engine.scheduling.plan import StepPlan
from kvrelay.shared.errors import StartupError
from kvrelay.shared.kernels.choice import kernels_for
from kvrelay.shared.models.long_tail.config import LongTailConfig, refusal
from kvrelay.shared.models.long_tail.inspection import inspect_attention
from kvrelay.shared.models.long_tail.loading import dummy_module, load_module
from kvrelay.shared.models.long_tail.model import LongTailModel
from kvrelay.shared.models.mesh import Mesh
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

_NUM_PROMPTS, _STEP_TOKENS, _PAGE_SIZE = 2, (3, 1, 1, 1, 1, 1), 16
# The median token's error, as a share of the spread of its logits. A single token may go to another expert.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}


def load_checked(
    folder: Path | None, config: LongTailConfig, device: torch.device, dtype: torch.dtype, mesh: Mesh
) -> LongTailModel:
    """Without a folder, the weights are dummies."""
    config.check_ranks(mesh.size)
    log.warning(
        "this model has no family of kvrelay's own, so transformers' class runs it, which is slower",
        model_type=config.model_type,
    )
    try:
        module = load_module(folder, config, device, dtype) if folder else dummy_module(config, device, dtype)
    except torch.OutOfMemoryError as error:
        raise StartupError(f"the model's weights do not fit in the free memory of {device}") from error
    model = LongTailModel(config, module, inspect_attention(module, config), kernels_for(device), mesh)
    _check(model)
    return model


@torch.inference_mode()
def _check(model: LongTailModel) -> None:
    config, rng = model.config, random.Random(0)
    prompts = [rng.choices(range(config.vocab_size), k=sum(_STEP_TOKENS)) for _ in range(_NUM_PROMPTS)]
    expected = torch.stack([model.own_logits(prompt) for prompt in prompts]).float()
    try:
        found = _paged_logits(model.alone(), prompts).float()
    except Exception as error:  # It is transformers' code, which may fail in any way.
        raise refusal(config.model_type, f"it cannot be run on paged attention ({error!r})") from error
    error_share = ((found - expected).std(-1) / expected.std(-1)).median().item()
    if not error_share <= _TOLERANCE[model.dtype]:
        raise refusal(
            config.model_type,
            f"on a short prompt in {_name(model.dtype)}, its logits on paged attention differ from transformers' own "
            f"by {error_share:.1%}, so it keeps other state, or needs what the kernels do not compute",
        )


def _paged_logits(model: LongTailModel, prompts: list[list[int]]) -> Tensor:
    """[prompts, tokens, vocabulary]"""
    layout = model.config.cache_layout(_name(model.dtype), _PAGE_SIZE)
    num_rows, num_slabs = len(prompts), len(prompts) * layout.num_tables
    pool = Pool(layout, model.mesh, model.device, num_slabs=num_slabs, max_rows=num_rows, max_tokens=_PAGE_SIZE)
    forward, logits, start = Forward(model, pool, _PAGE_SIZE), [], 0
    mapping = StepPlan()
    for slab in range(num_slabs):
        mapping.map_page(slab // num_rows, slab % num_rows, 0, slab)
    forward.run(mapping)
    for count in _STEP_TOKENS:
        plan = StepPlan()
        for row, prompt in enumerate(prompts):
            plan.add_span(row, start, prompt[start : start + count], count)
        logits.append(model.logits(forward.run(plan)).unflatten(0, (num_rows, count)))
        start += count
    return torch.cat(logits, dim=1)


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
