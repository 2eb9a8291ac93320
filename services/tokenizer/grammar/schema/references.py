"""Finds what a `$ref` points to inside its own document. Nothing is ever fetched."""

import contextlib
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from kvrelay.services.tokenizer.grammar.schema.budget import Budget, SchemaError

_DEFAULT_BASE = "http://schema.invalid/"  # urljoin resolves relative ids only against a scheme that it knows.
_CHARS_PER_UNIT = 16


class References:
    """Indexes the document's ids and anchors when the first reference is followed."""

    def __init__(self, root: Any, budget: Budget) -> None:
        self._root = root
        self._budget = budget
        self._is_draft_4 = isinstance(root, dict) and "draft-04" in str(root.get("$schema"))
        self._by_uri: dict[str, Any] = {}
        self._bases: dict[int, str] = {}  # The base URI of each object that has a `$ref`, by the object's id.

    def target(self, schema: dict[str, Any]) -> Any:
        """What the schema's `$ref` points to, or None if that is in another document."""
        reference = schema["$ref"]
        if not isinstance(reference, str):
            raise SchemaError("$ref must be a string")
        if not self._by_uri:
            self._index()
        uri = self._join(self._bases.get(id(schema), _DEFAULT_BASE), reference)
        if uri in self._by_uri:
            return self._by_uri[uri]
        address, _, fragment = uri.partition("#")
        if address not in self._by_uri and not reference.startswith("#"):
            return None
        # Many schemas give their parts ids, and still mean their pointers to start at the root.
        for document in (self._by_uri.get(address), self._root):
            with contextlib.suppress(LookupError, ValueError, TypeError):
                return _follow_pointer(document, unquote(fragment))
        raise SchemaError(f"$ref {reference[:200]!r} points to nothing")

    def _index(self) -> None:
        self._by_uri[_DEFAULT_BASE] = self._root
        pending = [(self._root, _DEFAULT_BASE)]
        while pending:
            node, base = pending.pop()
            self._budget.spend(1 + len(node) // _CHARS_PER_UNIT if isinstance(node, dict | list) else 1)
            if isinstance(node, dict):
                base = self._note(node, base)
                node = list(node.values())
            if isinstance(node, list):
                pending += [(child, base) for child in node if isinstance(child, dict | list)]

    def _note(self, node: dict[str, Any], base: str) -> str:
        """Returns the base URI inside the node."""
        if isinstance(own_id := node.get("$id", node.get("id")), str):
            uri = self._join(base, own_id)
            self._by_uri.setdefault(uri, node)
            # After draft 4, `id` is no keyword. zod copies it from its metadata, and still means `#` to be the root.
            if "$id" in node or node is self._root or self._is_draft_4:
                base = uri.partition("#")[0]
        if isinstance(anchor := node.get("$anchor"), str):
            self._by_uri.setdefault(self._join(base, f"#{anchor}"), node)
        if "$ref" in node:
            self._bases[id(node)] = base
        return base

    def _join(self, base: str, reference: str) -> str:
        self._budget.spend(1 + (len(base) + len(reference)) // _CHARS_PER_UNIT)
        if reference.startswith("#"):
            return (base + reference).removesuffix("#")
        try:
            address, fragment = urldefrag(urljoin(base, reference))
        except ValueError:
            return reference
        return f"{address}#{fragment}" if fragment else address


def _follow_pointer(node: Any, pointer: str) -> Any:
    first, *steps = pointer.split("/")
    if first:
        raise LookupError
    for step in steps:
        node = node[int(step)] if isinstance(node, list) else node[step.replace("~1", "/").replace("~0", "~")]
    if not isinstance(node, dict | bool):
        raise LookupError
    return node
