"""Page keys: `key[i] = SHA-256(key[i-1], tokens of page i)`, from a root that covers all else the KV depends on.

Stored pages are found by these keys, so a change to anything here loses every user's cache.
"""

import struct
from collections.abc import Mapping, Sequence
from hashlib import sha256

from kvrelay.shared.request import Prompt

KEY_BYTES = 32

_MARKER_PREFIX = b"kvrelay tenant: "


def digest_fields(fields: Mapping[str, bytes | str | int]) -> bytes:
    """A digest of tagged, length-prefixed fields, so that no two different sets of them give the same bytes."""
    digest = sha256()
    for name, value in sorted(fields.items()):
        for part in (name.encode(), value if isinstance(value, bytes) else str(value).encode()):
            digest.update(struct.pack("<Q", len(part)) + part)
    return digest.digest()


def key_space(model_digest: bytes, dtype: str, kv_cache_dtype: str, page_size: int) -> bytes:
    """What all of a worker's keys have in common. Workers share pages if and only if this is equal."""
    return digest_fields({"model": model_digest, "dtype": dtype, "kv_dtype": kv_cache_dtype, "page_size": page_size})


def root_key(space: bytes, prompt: Prompt) -> bytes:
    """The key before a prompt's first page."""
    return digest_fields({"space": space, "adapter": prompt.adapter.id if prompt.adapter else "", "salt": prompt.salt})


def chain_keys(previous: bytes, token_ids: Sequence[int], page_size: int) -> list[bytes]:
    """The keys of the full pages in `token_ids`, which follow the page (or root) whose key is `previous`."""
    packed = struct.pack(f"<{len(token_ids)}I", *token_ids)
    stride = 4 * page_size
    keys = []
    for end in range(stride, len(packed) + 1, stride):
        previous = sha256(previous + packed[end - stride : end]).digest()
        keys.append(previous)
    return keys


def prompt_keys(space: bytes, prompt: Prompt, page_size: int) -> list[bytes]:
    """The keys of a prompt's full pages. The choices of one prompt share the list, so it must not be changed."""
    if space not in prompt.page_keys:
        prompt.page_keys[space] = chain_keys(root_key(space, prompt), prompt.token_ids, page_size)
    return prompt.page_keys[space]


def stored_key(key: bytes, tag: bytes) -> bytes:
    """The name in the store of one cache group's page at `key`. A model's only group has no tag."""
    return sha256(key + tag).digest() if tag else key


def tenant_marker(tenant: str) -> bytes:
    """What a store is given as the parent of a chain's first page, so that the tenant's pages can be found again."""
    return (_MARKER_PREFIX + sha256(tenant.encode()).digest())[:KEY_BYTES]


def is_tenant_marker(parent: bytes) -> bool:
    return parent.startswith(_MARKER_PREFIX)


def reusable_pages(num_tokens: int, page_size: int) -> int:
    """How many pages may come from a cache: the last token is always computed, since its logits are needed."""
    return (num_tokens - 1) // page_size
