"""The prefix cache: a radix tree whose edges are page keys, with locks and constant-time eviction."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator


class Node:
    """One full, immutable page."""

    __slots__ = ("children", "depth", "key", "locks", "page", "parent", "stored_in")

    def __init__(self, key: bytes, page: int, parent: "Node | None") -> None:
        self.key = key
        self.page = page
        self.parent = parent or self
        self.depth: int = parent.depth + 1 if parent else 0  # the number of pages up to and including this one
        self.children: dict[bytes, Node] = {}
        self.locks = 0  # holders of this node, plus its locked children
        self.stored_in: str | None = None  # the id of the store that has this page, or is being sent it

    def path(self, start: int = 0) -> list["Node"]:
        """The nodes of pages `start` onward of the prefix that ends here, head first."""
        nodes = []
        node = self
        while node.depth > start:
            nodes.append(node)
            node = node.parent
        return nodes[::-1]


class RadixTree:
    """Locking a node locks its whole prefix. Unlocked nodes queue for eviction, least recently used first.

    A node always joins that queue after its children, so the queue's front is a leaf: tails go before heads.
    """

    def __init__(self) -> None:
        self.root = Node(b"", -1, None)
        self.root.locks = 1
        self._evictable: OrderedDict[Node, None] = OrderedDict()

    @property
    def num_evictable(self) -> int:
        return len(self._evictable)

    def match(self, keys: Iterable[bytes]) -> Node:
        """The end of the longest cached prefix of `keys`; the root if there is none."""
        node = self.root
        for key in keys:
            if (child := node.children.get(key)) is None:
                break
            node = child
        return node

    def extend(self, node: Node, key: bytes, page: int) -> Node:
        """Moves the caller's lock from `node` to its child for `key`, which is made from `page` if there is none."""
        if (child := node.children.get(key)) is None:
            child = node.children[key] = Node(key, page, node)
        self.lock(child)
        self.unlock(node)
        return child

    def lock(self, node: Node) -> None:
        node.locks += 1
        while node.locks == 1:
            self._evictable.pop(node, None)
            node = node.parent
            node.locks += 1

    def unlock(self, node: Node, *, cold: bool = False) -> None:
        """`cold` says that the lock was no use of the pages, so that they keep their turn to be evicted."""
        released = []
        node.locks -= 1
        while node.locks == 0:
            released.append(node)
            self._evictable[node] = None
            node = node.parent
            node.locks -= 1
        if cold:
            previous = None
            for count, node in enumerate(released):
                if any(child is not previous for child in node.children.values()):
                    del released[count:]  # a fork stays behind its other branches
                    break
                previous = node
            for node in reversed(released):
                self._evictable.move_to_end(node, last=False)

    def coldest(self) -> Iterator[Node]:
        """The evictable nodes, in the order in which they would go."""
        return iter(self._evictable)

    def evict(self) -> int:
        """Removes the coldest node and returns its page."""
        node, _ = self._evictable.popitem(last=False)
        self.detach(node)
        return node.page

    def detach(self, node: Node) -> None:
        """Hides a node and all below it from later matches. They stay valid for their holders until evicted."""
        if node.parent.children.get(node.key) is node:
            del node.parent.children[node.key]
