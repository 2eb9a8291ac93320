"""Each Triton kernel against the reference, in the interpreter. Its bfloat16 `dot` is broken, so that needs a GPU."""

import pytest
import torch

from kvrelay.shared.engine.execution.graphs import Graph

if torch.cuda.is_available():
    pytest.skip("tests/gpu checks the compiled kernels, and a process cannot have both kinds", allow_module_level=True)
pytest.importorskip("triton")

from kvrelay.shared.kernels import pinned_copy_kernel
from kvrelay.shared.kernels.triton import kernels as cuda
from tests.support import kernels
from tests.support.models import reference_logprobs, tiny_model
from tests.support.steps import Stepper, grouped_steps, load, random_tokens, worst_error

both_dtypes = pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
pytestmark = pytest.mark.usefixtures("interpreted")
SMALLER = {
    "gemma4": {
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "global_head_dim": 16,
        "num_hidden_layers": 3,
        "layer_types": ["full_attention", "sliding_attention", "full_attention"],
        "num_kv_shared_layers": 1,
    },
    "deepseek_v2": {"num_attention_heads": 2, "num_key_value_heads": 2, "first_k_dense_replace": 2},
}


def test_copy_words():
    source, target = torch.arange(300, dtype=torch.int32), torch.full((400,), -1, dtype=torch.int32)
    pinned_copy_kernel.copy_words(target, source)
    assert target.tolist() == [*range(300), *[-1] * 100]


@both_dtypes
def test_embed_and_rotations(dtype):
    kernels.check_embed_and_rotations("cpu", dtype)


@both_dtypes
@pytest.mark.parametrize(("parts", "normed"), [(0, False), (1, False), (4, True)])
def test_add_norm(dtype, parts, normed):
    kernels.check_add_norm("cpu", dtype, parts, normed)


@pytest.mark.parametrize(
    ("tokens", "outputs", "inputs", "activation", "biased"),
    [
        (1, 256, 1024, "silu", False),
        (19, 256, 1024, "gelu_tanh", True),
        (40, 256, 512, "silu", True),
        (100, 2304, 256, "silu", True),
        (2, 256, 320, "silu", True),
        (3, 4200, 40, "silu", True),
    ],
)
def test_projections(tokens, outputs, inputs, activation, biased):
    kernels.check_projections("cpu", torch.float16, tokens, outputs, inputs, activation, biased)


@pytest.mark.parametrize(("tokens", "num_parts"), [(129, 2), (256, 2), (257, 1)])
def test_a_narrow_projection_of_a_few_hundred_tokens_is_split_along_k(tokens, num_parts):
    x, weight = torch.randn(tokens, 4096).bfloat16(), torch.zeros(4096, 4096, dtype=torch.bfloat16)
    weight[:64] = torch.randn(64, 4096)
    parts = cuda.linear(x, weight, None)
    assert parts.shape == (num_parts, tokens, 4096)
    assert parts.is_contiguous()
    kernels.assert_close(parts.float().sum(0)[:, :64], x.float() @ weight[:64].float().T, 5e-3)


@pytest.mark.parametrize(
    ("dtype", "kv_dtype", "head_dim", "normed"),
    [
        (torch.float32, torch.float32, 80, True),
        (torch.float16, torch.float16, 64, False),
        (torch.float32, kernels.FP8, 64, True),
    ],
)
def test_rotate_and_store(dtype, kv_dtype, head_dim, normed):
    kernels.check_rotate_and_store("cpu", dtype, kv_dtype, head_dim, normed)


@pytest.mark.parametrize(("pairs", "gated"), [(0, False), (10, True)])
def test_rotate_and_store_with_dimensions_that_do_not_turn(pairs, gated):
    kernels.check_rotate_and_store("cpu", torch.float32, torch.float32, 80, True, pairs=pairs, gated=gated)


@pytest.mark.parametrize("case", kernels.ATTENTION_CASES)
def test_attention(case):
    kernels.check_attention("cpu", torch.float16, kernels.RAGGED, **kernels.ATTENTION_CASES[case])


@both_dtypes
@pytest.mark.parametrize("window", [0, 300])
def test_attention_with_split_keys(dtype, window):
    assert min(kernels.check_attention("cpu", dtype, [(700, 1), (5, 1), (600, 5)], window=window, sinks=window > 0)) > 1


@pytest.mark.parametrize("case", kernels.SHARING_CASES)
def test_attention_with_shared_prefixes(case):
    options = kernels.ATTENTION_CASES[case]
    kernels.check_attention("cpu", torch.float16, kernels.GROUPED, groups=kernels.GROUPS, **options)


def test_a_group_of_several_tiles_and_a_prefix_too_short_for_a_block():
    spans = [(130 + index, 1) for index in range(6)] + [(70, 1)] * 2
    kernels.check_attention("cpu", torch.float32, spans, groups=[(0, 6, 128), (6, 2, 64)], group=8)


def imitate_graphs(forward):
    """Inputs are bound once, to the staging buffer, and results are reused. Returns a list that each replay adds to."""
    replayed = []
    for (shape, keys), stage in forward.idle_steps(forward._shapes.all).items():
        launch, result = stage(), torch.empty(shape.num_tokens, 96)
        replay = lambda launch=launch, result=result: replayed.append(result.copy_(launch()))  # noqa: E731
        forward._graphs[shape, keys] = Graph(replay, result)
    return replayed


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding computes garbage
def test_steps_with_shared_prefixes_replay_the_mixed_graphs(monkeypatch):
    monkeypatch.setattr("kvrelay.shared.kernels.tiles._SHARED_KEYS_UNIT", 32)  # a block in float32
    folder = tiny_model(num_attention_heads=2, num_key_value_heads=1, num_hidden_layers=1)
    stepper = Stepper(load(folder, kernels=cuda), max_rows=4, max_batch_tokens=32)
    replayed = imitate_graphs(stepper.forward)
    sequences, results = grouped_steps(stepper, [(3, 32)])
    assert worst_error(results, [reference_logprobs(folder, tokens) for tokens in sequences]) < 5e-4
    assert [len(hidden) for hidden in replayed] == [32, 16, 16]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding computes garbage
@pytest.mark.parametrize(
    ("family", "padded"), [("gemma3", False), ("gemma4", True), ("granite_moe", True), ("deepseek_v2", True)]
)
def test_whole_steps_match_transformers(family, padded):
    folder = tiny_model(family, **SMALLER.get(family, {"num_attention_heads": 4, "num_key_value_heads": 1}))
    stepper = Stepper(load(folder, kernels=cuda), page_size=4, max_rows=4, max_batch_tokens=16)
    replayed = imitate_graphs(stepper.forward) if padded else []
    sequences = random_tokens([5, 2, 6])
    results = {
        (row, 0): found for row, found in enumerate(stepper.step([(row, sequences[row][:1], 1) for row in range(3)]))
    }
    results |= stepper.ragged(sequences, chunks=(1, 4))
    assert worst_error(results, [reference_logprobs(folder, tokens) for tokens in sequences]) < 5e-4
    written = stepper.pool.layer(0).slabs[:, 0, 0, 0, :, 0].isfinite().sum()
    assert written == (5 + 2 + 6) * stepper.layout.num_tables
    assert bool(replayed) == padded
