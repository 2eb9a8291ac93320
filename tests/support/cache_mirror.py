"""What an outside router makes of the cache's events."""

from collections import Counter


class Mirror:
    def __init__(self):
        self.scheme = None
        self.kinds = Counter()
        self.keys = {}  # by (tier, address, source)

    def apply(self, event):
        self.kinds[event.kind] += 1
        source = (event.tier, event.address, event.source)
        match event.kind:
            case "scheme":
                self.scheme = event.scheme
            case "reset" | "gap":
                assert (source in self.keys) == (event.kind == "gap")
                self.keys[source] = set()
            case "stored":
                self.keys[source].update(event.keys)
            case "evicted":
                self.keys[source].difference_update(event.keys)
            case "gone":
                del self.keys[source]

    def follow(self, events, until):
        while not until():
            self.apply(next(events))

    def holders(self, keys):
        """The tier and address of each source that has all these keys."""
        return sorted(source[:2] for source, held in self.keys.items() if held.issuperset(keys))

    def pages(self):
        return {(source[2], key) for source, held in self.keys.items() for key in held}
