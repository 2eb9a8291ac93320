"""How a model's inputs and hidden states become embeddings."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvrelay.services.tokenizer.job import Chat, Job, Message
from kvrelay.shared.errors import StartupError
from kvrelay.shared.request import Pooling

# sentence-transformers spells a mode as `pooling_mode: NAME`, or in older configs as `pooling_mode_NAME: true`.
_POOLINGS = {"lasttoken": Pooling.LAST, "mean": Pooling.MEAN, "mean_tokens": Pooling.MEAN}


@dataclass(frozen=True)
class EmbeddingRecipe:
    pooling: Pooling = Pooling.LAST
    normalize: bool = True
    unsupported: str = ""  # The model asks for this, and we cannot do it. It can still generate.
    template_kwargs: dict[str, Any] | None = None  # If not None, a text is a user's turn in the chat template.

    def frame(self, job: Job) -> Job:
        """The job with its input as the model was trained to see it."""
        if self.template_kwargs is None or not (job.source and isinstance(job.source, str)):
            return job
        kwargs = dict(self.template_kwargs)
        opens_turn = bool(kwargs.pop("add_generation_prompt", False))
        chat = Chat([Message("user", job.source)], template_kwargs=kwargs, add_generation_prompt=opens_turn)
        return replace(job, source=chat)

    def finish(self, states: list[bytes], dimensions: int | None) -> NDArray[np.float32]:
        """[inputs, dimensions], from workers' pooled states."""
        vectors = np.frombuffer(b"".join(states), "<f4").reshape(len(states), -1)
        vectors = np.ascontiguousarray(vectors[:, :dimensions])
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-12) if self.normalize else vectors


def read_recipe(read_json: Callable[[str], Any]) -> EmbeddingRecipe:
    """From the sentence-transformers config. `read_json` gives a file of the model's folder, or None."""
    try:
        return _read_recipe(read_json)
    except (KeyError, TypeError, AttributeError):
        raise StartupError("the model's sentence-transformers config (modules.json and its like) is invalid") from None


def _read_recipe(read_json: Callable[[str], Any]) -> EmbeddingRecipe:
    listed = read_json("modules.json")
    paths = {module["type"].rpartition(".")[2]: module["path"] for module in listed or ()}
    if others := paths.keys() - {"Transformer", "Pooling", "Normalize"}:
        return EmbeddingRecipe(unsupported=f"a {min(others)} module")
    config = read_json(paths.get("Pooling", "1_Pooling") + "/config.json") or {"pooling_mode": "lasttoken"}
    modes = config.get("pooling_mode") or [
        name.removeprefix("pooling_mode_") for name, on in config.items() if name.startswith("pooling_mode_") and on
    ]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _POOLINGS:
        return EmbeddingRecipe(unsupported=f"{mode} pooling")
    recipe = EmbeddingRecipe(_POOLINGS[mode], normalize=listed is None or "Normalize" in paths)
    backbone = read_json("sentence_bert_config.json") or {}
    if "message" not in (backbone.get("modality_config") or ()):
        return recipe
    return replace(recipe, template_kwargs=(backbone.get("processing_kwargs") or {}).get("chat_template") or {})
