"""How much memory a model's weights take, known from its config alone."""

from kvrelay.shared.models.architecture import ModelConfig
from kvrelay.shared.models.layers.experts import ExpertsConfig
from kvrelay.shared.models.quantization.rules import is_gate


def weight_bytes(config: ModelConfig, itemsize: int, tp_size: int) -> int:
    """An estimate for rank 0, which has the most. `itemsize` is that of the weights that stay floats."""

    def saved(layer: int, module: str, parameters: int) -> float:
        name = f"layers.{layer}.{module}"
        weight_format = None if is_gate(name) else config.quantization.format_of(name)
        return parameters * (itemsize - weight_format.bits / 8) if weight_format else 0

    savings = 0.0
    for index, layer in enumerate(config.layers):
        for block in layer.blocks:
            for projection in block.projections(config.hidden_size).values():
                for module, outputs in projection.segments.items():
                    savings += saved(index, module, projection.inputs * outputs)
            if isinstance(block, ExpertsConfig):
                gate_up, down = block.layouts[0].modules()
                parameters = block.num_experts * block.inner_size * config.hidden_size
                savings += saved(index, gate_up, 2 * parameters) + saved(index, down, parameters)
    return config.num_parameters(tp_size) * itemsize - int(savings) // tp_size
