"""What the GPU rows are judged against, on an H100 80GB. docs/benchmarking.md says where the figures come from."""

from typing import NamedTuple

CARD = "H100 80GB HBM3"  # The PCIe and NVL cards of that name are other cards.
HANDOFF_TARGET = 1.14
DETERMINISTIC_SHARE = 0.85  # `--deterministic` should keep this share of a row's tokens/s.


class Reference(NamedTuple):
    floor: float | None  # The best that the card allows.
    target: float | None = None
    mini_sglang: float | None = None
    vllm: float | None = None


# By the shape, with the server's --quantization if it has one, and then by the row. A row's further figures
# have their unit after its name.
REFERENCES = {
    "llama-3.1-8b": {
        "single": Reference(201, 182, mini_sglang=158, vllm=154),
        "mixed": Reference(10419, 9000, mini_sglang=8245, vllm=8150),
        "prefill": Reference(49546, 40000, mini_sglang=34574, vllm=38000),
        "reuse": Reference(1.9, 2.0, mini_sglang=12.6),
        "shared": Reference(3, 4.9, vllm=9.8),
        "agent": Reference(33, 37.5, vllm=45.4),
        "poisson": Reference(None, 80, vllm=86),
        "poisson ms between tokens, p99": Reference(None, 22, vllm=26),
    },
    "llama-3.1-8b fp8": {
        "single": Reference(374, 300, vllm=230),
        "mixed": Reference(13748, 10800, vllm=9870),
        "prefill": Reference(66949, 55000, vllm=54600),
    },
    "llama-3.1-8b-int4": {"single": Reference(638, 380), "mixed": Reference(14315, 8600)},
    "qwen3-0.6b": {
        "single": Reference(2446, 750, mini_sglang=605),
        "mixed": Reference(25948, 19500, mini_sglang=18673),
    },
    "qwen3-30b-a3b": {
        "single": Reference(494, 320, vllm=221),
        "mixed": Reference(5502, 3700, vllm=3330),
        "prefill": Reference(91880, 53000, vllm=48300),
    },
    "gpt-oss-20b": {
        "single": Reference(813, 400),
        "mixed": Reference(21004, 12000),
        "prefill": Reference(116304, 60000),
    },
    "qwen3.5-35b-a3b-fp8": {
        "single": Reference(842, 300),
        "mixed": Reference(7608, 5500),
        "prefill": Reference(195490, 55000),
    },
    "gemma-4-26b-a4b": {"single": Reference(391), "mixed": Reference(5251)},
    "glm-4.7-flash": {"single": Reference(421), "mixed": Reference(5974)},
}
