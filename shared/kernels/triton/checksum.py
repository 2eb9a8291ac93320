"""`reference.checksum.page_checksums` in Triton."""

import torch
import triton
import triton.language as tl

_BLOCK = 2048


@triton.jit
def _page_checksums(  # type: ignore[no-untyped-def]
    words,
    pages,
    weights,
    checksums,
    WORDS: tl.constexpr,
    HEADS: tl.constexpr,
    MASK: tl.constexpr,
    LANES: tl.constexpr,
    BLOCK: tl.constexpr,
):
    page = words + tl.load(pages + tl.program_id(1)).to(tl.int64) * (HEADS * WORDS)
    row = checksums + tl.program_id(1) * (HEADS + 1)
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    weight = tl.load(weights + offsets, mask=offsets < WORDS, other=0)
    bad = tl.zeros([BLOCK], tl.int32)
    for head in range(HEADS):
        word = tl.load(page + head * WORDS + offsets, mask=offsets < WORDS, other=0)
        tl.atomic_add(row + head, tl.sum(word.to(tl.int64) * weight), sem="relaxed")
        for lane in tl.static_range(LANES):
            bad |= (((word >> (lane * 32 // LANES)) & MASK) == MASK).to(tl.int32)
    if tl.max(bad) > 0:
        tl.store(row + HEADS, 1)


def page_checksums(
    words: torch.Tensor, pages: torch.Tensor, weights: torch.Tensor, masks: tuple[int, ...]
) -> torch.Tensor:
    _, num_heads, num_words = words.shape
    checksums = torch.zeros(len(pages), num_heads + 1, dtype=torch.int64, device=words.device)
    grid = (triton.cdiv(num_words, _BLOCK), len(pages))
    _page_checksums[grid](words, pages, weights, checksums, num_words, num_heads, masks[0], len(masks), _BLOCK)
    return checksums
