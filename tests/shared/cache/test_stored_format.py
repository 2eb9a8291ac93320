"""Keys and pages as docs/cache.md specifies them, worked out here by hand. Users' stored pages depend on these."""

import struct
from hashlib import sha256

import pytest
import torch

from kvrelay.shared.cache.keys import chain_keys, key_space, root_key
from kvrelay.shared.cache.page_format import PageFormat
from kvrelay.shared.kernels.reference import checksum
from kvrelay.shared.offload.copier import PageCopier
from kvrelay.shared.request import Adapter, Prompt
from tests.support.steps import pool_of

DTYPES = {"float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16, "fp8": torch.float8_e4m3fn}


def first_key(model=b"m", dtype="float32", kv_dtype="float32", page_size=4, salt=b"", adapter=None):
    root = root_key(key_space(model, dtype, kv_dtype, page_size), Prompt([], salt, adapter))
    return chain_keys(root, [1, 2, 3, 4], 4)[0]


def test_keys_are_those_of_version_1():
    def fields(*parts):
        return sha256(b"".join(struct.pack("<Q", len(part)) + part for part in parts)).digest()

    space = fields(b"dtype", b"float32", b"kv_dtype", b"float32", b"model", b"m", b"page_size", b"4")
    root = fields(b"adapter", b"", b"salt", b"", b"space", space)
    first = sha256(root + struct.pack("<4I", 1, 2, 3, 4)).digest()
    assert first_key() == first
    assert chain_keys(root, list(range(1, 11)), 4) == [first, sha256(first + struct.pack("<4I", 5, 6, 7, 8)).digest()]


def test_all_that_kv_depends_on_changes_the_key_and_an_adapters_path_does_not():
    changes = [{}, {"model": b"n"}, {"dtype": "float16"}, {"kv_dtype": "fp8"}, {"page_size": 8}, {"salt": b"a"}]
    keys = [first_key(**change) for change in changes] + [first_key(adapter=Adapter("a", "/one"))]
    assert len(set(keys)) == len(keys)
    assert keys[-1] == first_key(adapter=Adapter("a", "/other"))


def weight(position):
    value = (position + 1) * 0x9E3779B97F4A7C15 % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31 | 1


def test_a_saved_page_has_the_bytes_of_version_1():
    kv = torch.randn(3, 2, 3, 2, 4, 8, generator=torch.Generator().manual_seed(0)).bfloat16()
    page_format, key = PageFormat("bfloat16", 2, 3, 4, 8), bytes(range(32))
    page = bytearray(page_format.page_bytes)
    pool = pool_of(kv)
    [sums] = PageCopier(pool).save(pool.layout.chain, [(1,)], [memoryview(page)])
    page[: page_format.header_bytes] = page_format.header(key, sums)

    heads = [head.view(torch.uint8).numpy().tobytes() for head in kv[1]]
    expected = b"KVRP" + struct.pack("<HH5I4x", 1, 3, 256, 2, 3, 4, 8) + key
    for index, head in enumerate(heads):
        total = sum(word * weight(position) for position, (word,) in enumerate(struct.iter_unpack("<i", head)))
        expected += struct.pack("<Q", (total + int.from_bytes(key[:8], "little") * (2 * index + 1)) % 2**64)
    assert page == expected.ljust(256, b"\0") + b"".join(heads)


@pytest.mark.parametrize("name", DTYPES)
def test_a_page_comes_back_whole_and_moved_words_change_its_checksums(name):
    kv = torch.randn(3, 2, 3, 2, 4, 8).to(DTYPES[name])
    page_format = PageFormat(name, 2, 3, 4, 8)
    pool = pool_of(kv)
    kind, kv = pool.layout.chain, pool.slabs
    copier, page = PageCopier(pool), memoryview(bytearray(page_format.page_bytes))
    sums = copier.save(kind, [(0,)], [page])
    assert copier.load(kind, [(2,)], [page]) == sums
    assert torch.equal(kv[2].view(torch.uint8), kv[0].view(torch.uint8))
    page[256:264] = bytes(page[260:264]) + bytes(page[256:260])
    [[first, second]] = copier.load(kind, [(2,)], [page])
    assert first != sums[0][0] and second == sums[0][1]


@pytest.mark.parametrize("name", DTYPES)
def test_the_triton_checksum_equals_the_reference_and_both_find_what_is_not_finite(name):
    pytest.importorskip("triton")
    from kvrelay.shared.kernels.triton import checksum as triton_checksum

    kv = torch.randn(6, 3, 8400)
    for page, value in enumerate(["nan", "nan", "nan", "nan" if name == "fp8" else "-inf"]):
        kv[page, page % 3, 8396 + page] = float(value)
    words = kv.to(DTYPES[name]).view(torch.int32)
    arguments = (words, torch.tensor([5, 0, 1, 2, 3]), checksum.position_weights(words.shape[2]))
    masks = checksum.NON_FINITE_MASKS[DTYPES[name]]
    expected = checksum.page_checksums(*arguments, masks)
    assert expected[:, -1].tolist() == [0, 1, 1, 1, 1]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    assert torch.equal(triton_checksum.page_checksums(*(each.to(device) for each in arguments), masks).cpu(), expected)
