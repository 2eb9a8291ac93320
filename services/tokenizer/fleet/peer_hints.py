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

    def is_fast(self, reader: RemoteWorker, address: str, num_pages: int) -> bool:
        """Whether pulling so many pages from a peer would take at most the slack longer than computing them."""
        cost = transfer_cost(reader, num_pages, reader.links.rate(address))
        return cost <= num_pages + cost_of_seconds(reader, self._slack_seconds)

    def usable(self, reader: RemoteWorker, holdings: Holdings) -> tuple[str, ...]:
        """The peers with fast links. Unlike `choose`, this neither counts a decision nor spends a probe."""
        fast = [each for each in _others(reader, holdings) if self.is_fast(reader, each, len(holdings.keys))]
        return tuple(fast[:MAX_PEERS])

    def choose(self, reader: RemoteWorker, holdings: Holdings) -> tuple[str, ...]:
        """The peers for a request that is about to be sent."""
        named: list[str] = []
        for address in sorted(_others(reader, holdings), key=lambda each: not reader.links.rate(each)):
            decision = HintDecision.TOO_MANY if len(named) == MAX_PEERS else self._decide(reader, address, holdings)
            self._decisions[decision].inc()
            if decision is HintDecision.PROBE:
                held_nearby = max(reader.index.match(holdings.keys), holdings.by_store.get(reader.load.store_id, 0))
                reader.links.note_probe(address, moves_pages=holdings.by_peer[address] > held_nearby)
            if decision not in (HintDecision.SLOW, HintDecision.TOO_MANY):
                named.append(address)
        return tuple(named)

    def _decide(self, reader: RemoteWorker, address: str, holdings: Holdings) -> HintDecision:
        # The peer may hold more than is known of it, so the link must be good for the whole prompt.
        if self.is_fast(reader, address, len(holdings.keys)):
            return HintDecision.LIKELY if holdings.by_peer[address] else HintDecision.BLIND
        if reader.links.is_probe_due(address):
            return HintDecision.PROBE
        return HintDecision.SLOW if reader.links.rate(address) else HintDecision.FAILED


def _others(reader: RemoteWorker, holdings: Holdings) -> list[str]:
    own = reader.load.peer_address
    return [address for address in holdings.by_peer if address != own] if own and holdings.keys else []
