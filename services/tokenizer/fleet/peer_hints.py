"""Which other stores a worker is told to ask for a prompt's pages."""

from collections.abc import Mapping
from enum import StrEnum

from prometheus_client import Counter

from kvrelay.services.tokenizer.fleet.costs import cost_of_seconds, transfer_cost
from kvrelay.services.tokenizer.fleet.remote_worker import RemoteWorker
from kvrelay.services.tokenizer.fleet.store_map import Holdings
from kvrelay.shared.request import MAX_PEERS


class HintDecision(StrEnum):
    """Why a store is named to a worker, or why not."""

    LIKELY = "likely"  # It is thought to hold some of the prompt.
    BLIND = "blind"  # It may, for all that this front door knows.
    PROBE = "probe"  # Its link is slow, and is due to be tried again.
    FAILED = "failed"  # It is named, but last. A store waits for no such peer, and retries it while it is named.
    SLOW = "slow"
    TOO_MANY = "too_many"  # MAX_PEERS likelier stores have been named.


class PeerHints:
    """Names every store whose link beats computing, the likeliest first. It keeps no state of its own."""

    def __init__(self, slack_seconds: float, decisions: Mapping[str, Counter]) -> None:
        self._slack_seconds = slack_seconds
        self._decisions = decisions

    def slow_rate(self, reader: RemoteWorker, num_pages: int) -> float:
        """The rate at which pulling so many pages takes the slack longer than computing them. Any more is fast."""
        allowed_cost = max(1, num_pages) + cost_of_seconds(reader, self._slack_seconds)
        return transfer_cost(reader, num_pages, tokens_per_second=1.0) / allowed_cost

    def usable(self, reader: RemoteWorker, holdings: Holdings) -> tuple[str, ...]:
        """The peers with fast links. Unlike `choose`, this neither counts a decision nor spends a probe."""
        slow_rate = self.slow_rate(reader, len(holdings.keys))
        fast = [address for address in _others(reader, holdings) if reader.links.rate(address) > slow_rate]
        return tuple(fast[:MAX_PEERS])

    def choose(self, reader: RemoteWorker, holdings: Holdings) -> tuple[str, ...]:
        """The peers for a request that is about to be sent."""
        named: list[str] = []
        # A peer may hold more than is known of it, so its link must be good for the whole prompt.
        slow_rate = self.slow_rate(reader, len(holdings.keys))
        for address in sorted(_others(reader, holdings), key=lambda each: not reader.links.rate(each)):
            is_full = len(named) == MAX_PEERS
            decision = HintDecision.TOO_MANY if is_full else _decide(reader, address, holdings, slow_rate)
            self._decisions[decision].inc()
            if decision is HintDecision.PROBE:
                held_nearby = max(reader.index.match(holdings.keys), holdings.by_store.get(reader.load.store_id, 0))
                reader.links.note_probe(address, moves_pages=holdings.by_peer[address] > held_nearby)
            if decision not in (HintDecision.SLOW, HintDecision.TOO_MANY):
                named.append(address)
        return tuple(named)


def _decide(reader: RemoteWorker, address: str, holdings: Holdings, slow_rate: float) -> HintDecision:
    if (rate := reader.links.rate(address)) > slow_rate:
        return HintDecision.LIKELY if holdings.by_peer[address] else HintDecision.BLIND
    if reader.links.is_probe_due(address):
        return HintDecision.PROBE
    return HintDecision.SLOW if rate else HintDecision.FAILED


def _others(reader: RemoteWorker, holdings: Holdings) -> list[str]:
    own = reader.load.peer_address
    return [address for address in holdings.by_peer if address != own] if own and holdings.keys else []
