"""Reads `quantization_config` as each tool writes it. What could be misread is refused by name."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from kvrelay.shared.errors import StartupError
from kvrelay.shared.models.config_values import ConfigValues, count, settings_of, switch
from kvrelay.shared.models.files import read_json
from kvrelay.shared.models.quantization.formats import (
    FP8_BLOCK,
    Format,
    Fp8Format,
    Int4Format,
    Mxfp4Format,
    Packing,
    Rounding,
    Scaling,
)
from kvrelay.shared.models.quantization.rules import Quantization, Rule, checked_pattern, name_pattern

_EVERY_MODULE = ""
_SETTING_NAMES = ("quantization_config", "compression_config", "quantization")
_SKIP_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")
# Older tools leave config.json as it was, and describe their work in a file of their own.
_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq"}
# Float models that come with ONNX exports have a quantize_config.json too, which describes only those exports.
_ONNX_SETTINGS = {"per_channel", "reduce_range", "per_model_config"}
_MODELOPT_FORMATS = {
    "FP8": Fp8Format(scaling=Scaling.TENSOR, activations=Rounding.STATIC),
    "FP8_PER_CHANNEL_PER_TOKEN": Fp8Format(scaling=Scaling.CHANNEL, activations=Rounding.DYNAMIC),
    "FP8_PB_WO": Fp8Format(scaling=Scaling.BLOCK, activations=Rounding.NONE),
}
_AT_LOAD = Fp8Format(scaling=Scaling.CHANNEL, activations=Rounding.DYNAMIC, at_load=True)


def read_quantization(folder: Path, settings: ConfigValues) -> Quantization:
    """`settings` are those of config.json. Raises KeyError or ValueError for a setting that is missing or malformed."""
    name = find_quantization(folder, settings)
    if name is None:
        return Quantization()
    if name in _SETTING_NAMES:
        return _parse(_object(settings[name], "quantization_config"))
    with settings_of(folder / name):
        return _parse({"quant_method": _SIDE_FILES[name], **read_json(folder / name)})


def find_quantization(folder: Path, settings: ConfigValues) -> str | None:
    """The name of the setting or the file that says how the checkpoint is quantized, if one does."""
    for name in _SETTING_NAMES:
        if settings.get(name):
            return name
    for name in _SIDE_FILES:
        if (folder / name).is_file() and _ONNX_SETTINGS.isdisjoint(read_json(folder / name)):
            return name
    return None


def with_fp8_at_load(stored: Quantization) -> Quantization:
    """What `--quantization fp8` makes of a checkpoint."""
    if others := [each for each in stored.formats if not isinstance(each, Fp8Format)]:
        raise StartupError(f"--quantization fp8 is for float checkpoints, and this one is {others[0]}: leave it out")
    return stored if stored.formats else Quantization((Rule(_EVERY_MODULE, _AT_LOAD),))


def _parse(config: ConfigValues) -> Quantization:
    config = {**config, **_object(config.get("quantization"), "quantization")}  # ModelOpt nests its settings.
    method = str(config.get("quant_method", "modelopt" if "quant_algo" in config else "an unnamed method")).lower()
    if method not in _METHODS:
        _refuse(method)
    rules = _METHODS[method](config)
    if not rules:
        return Quantization()
    entries = [entry for name in _SKIP_LISTS for entry in _entries(config, name)]
    # compressed-tensors also lists modules such as `linear_attn`, whose projections it has quantized.
    skipped = [Rule(name_pattern(entry, with_children=method != "compressed-tensors"), None) for entry in entries]
    return Quantization((*skipped, *rules))


def _refuse(what: str) -> NoReturn:
    raise StartupError(
        f"checkpoints quantized with {what} are not supported; these are: fp8 (plain, compressed-tensors, ModelOpt), "
        "int4 (GPTQ, AWQ, compressed-tensors) and MXFP4 experts"
    )


def _object(value: Any, name: str) -> ConfigValues:
    """Null stands for an empty one."""
    if value and not isinstance(value, dict):
        raise ValueError(f"{name} is {value!r}, not an object")
    return value or {}


def _entries(config: ConfigValues, name: str) -> list[Any]:
    entries = config.get(name) or []
    if not isinstance(entries, list):
        raise ValueError(f"{name} is {entries!r}, not a list")
    return entries


def _one_of(config: ConfigValues, method: str, name: str, *allowed: Any) -> Any:
    """A setting's value. The first of those that are allowed also stands in for null."""
    value = config.get(name)
    if value is None:
        return allowed[0]
    if isinstance(value, str):
        value = value.lower()
    if value not in allowed:
        _refuse(f"{method} and {name} {config[name]!r}")
    return value


def _group_size(config: ConfigValues) -> int:
    return 0 if config.get("group_size") == -1 else count(config, "group_size", 128)


def _plain_fp8(config: ConfigValues) -> list[Rule]:
    _one_of(config, "fp8", "fmt", "e4m3", "float8_e4m3fn")
    block = _one_of(config, "fp8", "weight_block_size", None, [FP8_BLOCK, FP8_BLOCK])
    activations = Rounding(_one_of(config, "fp8", "activation_scheme", "dynamic", "static"))
    return [Rule(_EVERY_MODULE, Fp8Format(scaling=Scaling.BLOCK if block else Scaling.TENSOR, activations=activations))]


def _modelopt(config: ConfigValues) -> list[Rule]:
    if (algorithm := config["quant_algo"]) is None:  # Only the KV cache has scales.
        return []
    if str(algorithm).upper() not in _MODELOPT_FORMATS:
        _refuse(f"ModelOpt's {algorithm}")
    return [Rule(_EVERY_MODULE, _MODELOPT_FORMATS[algorithm.upper()])]


def _gptq(config: ConfigValues) -> list[Rule]:
    """`dynamic` skips the modules that match `-:PATTERN`, and gives other settings to those that match the rest."""
    rules = []
    for pattern, changes in _object(config.get("dynamic"), "dynamic").items():
        if pattern.startswith("-:"):
            rules.append(Rule(checked_pattern(pattern.removeprefix("-:")), None))
        elif isinstance(changes, dict):
            rules.append(Rule(checked_pattern(pattern.removeprefix("+:")), _gptq_format({**config, **changes})))
    weight_format = _gptq_format(config)
    if groups := _entries(config, "modules_in_block_to_quantize"):
        return [*rules, *(Rule(name_pattern(module), weight_format) for group in groups for module in group)]
    return [*rules, Rule(_EVERY_MODULE, weight_format)]


def _gptq_format(config: ConfigValues) -> Int4Format:
    if count(config, "bits") != 4:
        _refuse(f"gptq in {config['bits']} bits")
    _one_of(config, "gptq", "is_marlin_format", False)
    _one_of(config, "gptq", "lm_head", False)
    _one_of(config, "gptq", "pack_dtype", "int32", "torch.int32")
    layout = "checkpoint_format" if config.get("checkpoint_format") else "format"
    return Int4Format(
        packing=Packing(_one_of(config, "gptq", layout, "gptq", "gptq_v2")),
        group_size=_group_size(config),
        symmetric=switch(config, "sym", True),
        act_order=switch(config, "desc_act") and _group_size(config) > 0,
    )


def _awq(config: ConfigValues) -> list[Rule]:
    if count(config, "bits", 4) != 4:
        _refuse(f"awq in {config['bits']} bits")
    _one_of(config, "awq", "version", "gemm")
    _one_of(config, "awq", "format", "gemm")
    symmetric = not switch(config, "zero_point", True)
    return [Rule(_EVERY_MODULE, Int4Format(packing=Packing.AWQ, group_size=_group_size(config), symmetric=symmetric))]


def _compressed_tensors(config: ConfigValues) -> list[Rule]:
    """A target that names modules goes before one that names their class."""
    if (sparsity := _object(config.get("sparsity_config"), "sparsity_config").get("format", "dense")) != "dense":
        _refuse(f"compressed-tensors and the sparse format {sparsity!r}")
    if config.get("transform_config"):
        _refuse("compressed-tensors and transform_config (rotated weights)")
    by_name, by_class = [], []
    for group in _object(config.get("config_groups"), "config_groups").values():
        weight_format = _compressed_format({**group, "format": group.get("format") or config.get("format")})
        for target in _entries(group, "targets"):
            if target == "Linear":
                by_class.append(Rule(_EVERY_MODULE, weight_format))
            else:
                by_name.append(Rule(name_pattern(target), weight_format))
    return by_name + by_class


def _compressed_format(group: ConfigValues) -> Format:
    method = "compressed-tensors"
    weights, inputs = (_object(group.get(name), name) for name in ("weights", "input_activations"))
    kind = _number_kind(weights) + (f" weights and {_number_kind(inputs)} activations" if inputs else " weights")
    if kind == "int4 weights":
        _one_of(group, method, "format", "pack-quantized")
        strategy = _one_of(weights, method, "strategy", "group", "channel")
        order = _one_of(weights, method, "actorder", False, "weight", "static", True, "group", "dynamic")
        return Int4Format(
            packing=Packing.COMPRESSED_TENSORS,
            group_size=_group_size(weights) if strategy == "group" else 0,
            symmetric=switch(weights, "symmetric", True),
            act_order=order in (True, "group", "dynamic"),
        )
    if kind not in ("float8 weights", "float8 weights and float8 activations"):
        _refuse(f"{method} in {kind}")
    _one_of(group, method, "format", "float-quantized", "naive-quantized")
    _one_of(weights, method, "symmetric", True)
    scaling = Scaling(_one_of(weights, method, "strategy", *Scaling))
    if scaling is Scaling.BLOCK:
        _one_of(weights, method, "block_structure", [FP8_BLOCK, FP8_BLOCK], f"{FP8_BLOCK}x{FP8_BLOCK}")
    if not inputs:
        return Fp8Format(scaling=scaling, activations=Rounding.NONE)
    _one_of(inputs, method, "symmetric", True)
    return Fp8Format(scaling=scaling, activations=Rounding.DYNAMIC if switch(inputs, "dynamic") else Rounding.STATIC)


def _number_kind(arguments: ConfigValues) -> str:
    return f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}" if arguments else "unquantized"


def _mxfp4(config: ConfigValues) -> list[Rule]:
    return [Rule(name_pattern("experts"), Mxfp4Format())]


_METHODS: dict[str, Callable[[ConfigValues], list[Rule]]] = {
    "awq": _awq,
    "compressed-tensors": _compressed_tensors,
    "fp8": _plain_fp8,
    "gptq": _gptq,
    "modelopt": _modelopt,
    "mxfp4": _mxfp4,
}
