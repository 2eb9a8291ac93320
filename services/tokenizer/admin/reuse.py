"""Predicts the hit rate of a cache of any size, from the reuse distances of a sample of pages.

A page's *reuse distance* is the size of all pages used since its own last use, itself included. An LRU cache has the
page if it is at least that large. The tiers evict tails before heads, which is LRU if a request's head counts as used
last. Distances then grow along a prompt, so the pages that hit are a leading run, as they must be.

The sampling is that of SHARDS (Waldspurger et al., FAST 2015): a page is followed if its key, a hash, is below a
threshold, and the threshold falls whenever too many are followed. Only misses are estimated, and hits are the rest.
A system prompt's few pages can make up most hits, so an estimate of hits would depend on whether the sample has them.
"""

import math
import struct
from collections.abc import Iterator
from typing import NamedTuple

from kvrelay.shared.cache.keys import KEY_BYTES
from kvrelay.v1.worker_pb2 import PageUse

ROOM_FACTORS = (0.5, 1, 2, 4)
MAX_SAMPLES = 1 << 15

_KEY_HASH = struct.Struct(f"<Q{KEY_BYTES - 8}x")
_NUM_HASHES = 1 << 64
_BUCKETS_PER_DOUBLING = 32
# The bounded sampler remembers pages up to this many times the room, so that its past stays valid if the room doubles.
_HORIZON_FACTOR = 2 * max(ROOM_FACTORS)
_SHRINK_SHARE = 7 / 8


class _Sample(NamedTuple):
    use: int  # The number of the last use that had the page.
    page_bytes: int


class ReuseSampler:
    """Owns at most `max_samples` pages' last uses, and the histogram of their distances. Not thread-safe."""

    def __init__(self, max_samples: int) -> None:
        # Pages that are further back than this may be forgotten, and then miss at any size.
        self.horizon_bytes = math.inf
        self._max_samples = max_samples
        self._threshold = _NUM_HASHES
        self._samples: dict[int, _Sample] = {}
        # For each use, oldest first, the size of its sampled pages that no later use has had.
        self._use_bytes: list[int] = []
        # Estimates of all looked-up tokens, sampled or not: by the logarithm of their distance, and those without one.
        self._tokens_by_distance = [0.0] * (64 * _BUCKETS_PER_DOUBLING)
        self._unseen_tokens = 0.0

    def __len__(self) -> int:
        return len(self._samples)

    @property
    def rate(self) -> float:
        """The share of pages that is followed."""
        return self._threshold / _NUM_HASHES

    def observe(self, use: PageUse) -> None:
        keys = use.keys
        self._look_up(self._sampled(keys[: use.num_reusable * KEY_BYTES]), use.page_size)
        # The pages of windows and snapshots are evicted before the chain that they hang on.
        for leaves in use.leaves:
            self._touch(self._sampled(leaves.keys), leaves.page_bytes)
        self._touch(self._sampled(keys), use.page_bytes)
        if len(self._samples) > self._max_samples or len(self._use_bytes) > 2 * self._max_samples:
            self._shrink()

    def missed_tokens(self, room_bytes: float) -> float:
        if room_bytes == math.inf:
            return self._unseen_tokens
        edge = _bucket(room_bytes)
        split_share = 1 - edge % 1  # Of the bucket in which the room lies.
        beyond = sum(self._tokens_by_distance[int(edge) + 1 :]) + split_share * self._tokens_by_distance[int(edge)]
        return self._unseen_tokens + beyond

    def _sampled(self, keys: bytes) -> list[int]:
        threshold = self._threshold
        return [key_hash for (key_hash,) in _KEY_HASH.iter_unpack(keys) if key_hash < threshold]

    def _look_up(self, hashes: list[int], page_size: int) -> None:
        scale = 1 / self.rate
        num_found = 0
        for distance in self._distances(hashes):
            self._tokens_by_distance[int(_bucket(distance * scale))] += page_size * scale
            num_found += 1
        self._unseen_tokens += (len(hashes) - num_found) * page_size * scale

    def _distances(self, hashes: list[int]) -> Iterator[int]:
        """In sampled bytes, for a chain's pages up to the first that is not known."""
        use, later_bytes, distance = len(self._use_bytes) - 1, 0, 0
        for key_hash in hashes:
            if (sample := self._samples.get(key_hash)) is None:
                return
            if sample.use < use:
                later_bytes += sum(self._use_bytes[sample.use + 1 : use + 1])
                use, distance = sample.use, later_bytes
            # Of its own last use, only the pages before it in the chain are more recent.
            distance += sample.page_bytes
            yield distance

    def _touch(self, hashes: list[int], page_bytes: int) -> None:
        if not hashes:
            return
        sample = _Sample(len(self._use_bytes), page_bytes)
        self._use_bytes.append(len(hashes) * page_bytes)
        for key_hash in hashes:
            if earlier := self._samples.get(key_hash):
                self._use_bytes[earlier.use] -= earlier.page_bytes
            self._samples[key_hash] = sample

    def _shrink(self) -> None:
        """Forgets what is beyond the horizon, then samples fewer pages if it must, and numbers the uses anew."""
        oldest, distance, horizon = len(self._use_bytes), 0, self.horizon_bytes * self.rate
        while oldest and distance <= horizon:
            oldest -= 1
            distance += self._use_bytes[oldest]
        hashes = [key_hash for key_hash, sample in self._samples.items() if sample.use >= oldest]
        if len(hashes) > (num_kept := int(self._max_samples * _SHRINK_SHARE)):
            hashes.sort()
            self._threshold = hashes[num_kept]
            del hashes[num_kept:]
        kept = sorted({self._samples[key_hash] for key_hash in hashes})
        renumbered = {sample: _Sample(use, sample.page_bytes) for use, sample in enumerate(kept)}
        self._samples = {key_hash: renumbered[self._samples[key_hash]] for key_hash in hashes}
        self._use_bytes = [0] * len(kept)
        for use, page_bytes in self._samples.values():
            self._use_bytes[use] += page_bytes


class HitRatePredictor:
    """The hit rates of all the traffic that it has observed. One thread observes, and any may ask.

    It has two samplers. The one for unlimited room can forget nothing, so its rate falls for as long as new pages
    come. The other forgets old pages, and so always has thousands of samples within the sizes that matter.
    """

    def __init__(self, max_samples: int = MAX_SAMPLES) -> None:
        self.prompt_tokens = 0
        self.bounded = ReuseSampler(max_samples)
        self.unlimited = ReuseSampler(max_samples)
        self._reusable_tokens = 0
        self._room_bytes = 0

    @property
    def room_bytes(self) -> int:
        return self._room_bytes

    def set_room(self, room_bytes: int) -> None:
        """Sizes up to a few times this one can be predicted. Zero says that it is not known."""
        self._room_bytes = room_bytes
        self.bounded.horizon_bytes = _HORIZON_FACTOR * room_bytes or math.inf

    def observe(self, use: PageUse) -> None:
        self.prompt_tokens += use.prompt_tokens
        self._reusable_tokens += use.num_reusable * use.page_size
        self.bounded.observe(use)
        self.unlimited.observe(use)

    def hit_ratio(self, factor: float) -> float:
        """The share of prompt tokens that would have hit with `factor` times the room. It may be infinite."""
        if factor == math.inf:
            # The samplers err independently, and more room must never seem worse.
            return max(self._ratio(self.unlimited.missed_tokens(math.inf)), self.hit_ratio(max(ROOM_FACTORS)))
        return self._ratio(self.bounded.missed_tokens(factor * self._room_bytes)) if self._room_bytes else 0.0

    def _ratio(self, missed_tokens: float) -> float:
        return max(0.0, self._reusable_tokens - missed_tokens) / max(1, self.prompt_tokens)


def _bucket(num_bytes: float) -> float:
    return math.log2(max(1, num_bytes)) * _BUCKETS_PER_DOUBLING
