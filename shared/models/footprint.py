"""How much memory a model's weights take, known from its config alone."""

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.quantization.rules import is_gate

_AN_EXPERT = "mlp.experts.0.down_proj"


def weight_bytes(config: ModelConfig, itemsize: int, tp_size: int) -> int:
    """An estimate for rank 0, which has the most. `itemsize` is that of the weights that stay floats."""

    def saved(layer: int, module: str, parameters: int) -> float:
        name = f"layers.{layer}.{module}"
        weight_format = None if is_gate(name) else config.quantization.format_of(name)
        return parameters * (itemsize - weight_format.bits / 8) if weight_format else 0

    savings = 0.0
    for index, layer in enumerate(config.layers):
        for block in (layer.mixer, layer.feed_forward):
            experts = block.num_parameters(config.hidden_size)  # What no projection accounts for.
            for projection in block.projections(config.hidden_size).values():
                experts -= projection.num_parameters
                savings += sum(
                    saved(index, name, projection.inputs * rows) for name, rows in projection.segments.items()
                )
            savings += saved(index, _AN_EXPERT, experts)
    return config.num_parameters(tp_size) * itemsize - int(savings) // tp_size
