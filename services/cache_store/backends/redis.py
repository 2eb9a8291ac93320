"""One string a page, under `kvrelay:page:<key>`, in one Redis server or a Redis Cluster.

Commands name one key each and are pipelined, since a cluster refuses commands that span its slots. The store bounds
each call's keys and bytes, which bounds Redis's reply buffers. Eviction is left to Redis's own `maxmemory-policy`.

One call's pages travel over several connections, so a page may arrive a moment before its parent. A page whose parent
never arrives is only wasted room, since readers stop at the first gap.
"""

import itertools
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, TypeVar

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvrelay.services.cache_store.backends.base import (
    ENVELOPE,
    BackendStatus,
    Miss,
    Record,
    page_size_in,
    parent_in,
    seal,
    unseal,
)
from kvrelay.services.cache_store.backends.parallel import READ_THREADS, WRITE_THREADS, in_parallel
from kvrelay.services.cache_store.backends.redis_wire import PAGE_PREFIX, Read, get_pages, page_name, set_pages
from kvrelay.shared.cache.keys import KEY_BYTES
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

Page = TypeVar("Page", Read, Record)

_ID_KEY = "kvrelay:id"
# A command fails after this long without a byte moving.
_TIMEOUT_SECONDS = 2.0
_CLEAR_BATCH = 1000


class RedisBackend:
    """A `Backend` that owns a pool of connections, which the store's threads share."""

    takes_slots = True

    def __init__(self, url: str, capacity_bytes: int) -> None:
        self._url = url
        self._id = secrets.token_hex(16).encode()
        self._server = redis.Redis.from_url(url, **_options())
        self._server.connection_pool.make_connection()  # This refuses unknown options, without connecting.
        self._client: Any = None
        self._took_writes = True
        self._was_healthy = True

    def status(self) -> BackendStatus:
        client = self._connect()
        is_cluster = isinstance(client, redis.RedisCluster)
        if is_cluster and not self._was_healthy:  # A replica may have taken over from its primary.
            client.nodes_manager.initialize()
        self._was_healthy = False
        stored_id = client.get(_ID_KEY)
        if stored_id is None:  # The server is new, has restarted or has evicted its id, so this store names it.
            self._run([("SET", _ID_KEY, self._id, "NX")])
            stored_id = client.get(_ID_KEY)
        self._id = stored_id or self._id
        servers = [client.get_redis_connection(node) for node in client.get_primaries()] if is_cluster else [client]
        infos = [server.info() for server in servers]
        self._was_healthy = True
        database = f"db{self._server.get_connection_kwargs().get('db', 0)}"
        num_keys = sum(info.get(database, {}).get("keys", 0) for info in infos)
        return BackendStatus(
            id=self._id.decode(errors="replace"),
            pages=max(0, num_keys - 1),  # One key holds the id.
            used_bytes=sum(info.get("used_memory", 0) for info in infos),
            capacity_bytes=sum(info.get("maxmemory", 0) for info in infos),
            evictions=sum(info.get("evicted_keys", 0) for info in infos),
        )

    def exists(self, keys: Sequence[bytes]) -> list[bool]:
        return [reply == 1 for reply in self._run(("TOUCH", page_name(key)) for key in keys)]

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [reply == 1 for reply in self._run(("EXISTS", page_name(key)) for key in keys)]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[Record | Miss]:
        reads = [Read(key, buffer) for key, buffer in zip(keys, buffers, strict=True)]
        results = in_parallel(partial(self._on_their_servers, get_pages), reads, sum(map(len, buffers)), READ_THREADS)
        # redis-py follows a cluster's redirections, and knows what other errors mean.
        failed = [index for index, result in enumerate(results) if isinstance(result, Exception)]
        for index, value in zip(failed, self._run(("GET", page_name(keys[index])) for index in failed), strict=True):
            results[index] = _fill(keys[index], value, buffers[index])
        return results

    def peek(self, key: bytes, num_bytes: int) -> bytes | None:
        (start,) = self._run([("GETRANGE", page_name(key), 0, ENVELOPE.size + num_bytes - 1)])
        return start[ENVELOPE.size :] if start and isinstance(start, bytes) else None

    def stored_page_size(self, key: bytes) -> int | Miss:
        envelope, stored_bytes = self._run(
            [("GETRANGE", page_name(key), 0, ENVELOPE.size - 1), ("STRLEN", page_name(key))]
        )
        if isinstance(envelope, Exception) or isinstance(stored_bytes, Exception):
            return Miss.DAMAGED
        if not stored_bytes and not self.exists([key])[0]:
            return Miss.ABSENT
        return page_size_in(envelope, stored_bytes, key)

    def set(self, records: Sequence[Record]) -> int:
        num_bytes = sum(len(record.data) for record in records)
        replies = in_parallel(partial(self._on_their_servers, set_pages), records, num_bytes, WRITE_THREADS)
        # redis-py follows a cluster's redirections, and raises other errors.
        failed = [index for index, error in enumerate(replies) if error and not _leaves_reads_working(error)]
        again = (records[index] for index in failed)
        commands = (("SET", page_name(record.key), seal(record) + record.data) for record in again)
        for index, reply in zip(failed, self._run(commands), strict=True):
            replies[index] = reply
        count = next((index for index, reply in enumerate(replies) if isinstance(reply, Exception)), len(replies))
        if count < len(replies) and self._took_writes:
            log.warning("Redis refuses writes; still reading from it", reason=str(replies[count]))
        self._took_writes = count == len(replies)
        return count

    def delete(self, keys: Sequence[bytes]) -> None:
        self._run(("UNLINK", page_name(key)) for key in keys)

    def clear(self) -> int:
        names = self._connect().scan_iter(match=PAGE_PREFIX + "*", count=_CLEAR_BATCH)
        count = 0
        while batch := list(itertools.islice(names, _CLEAR_BATCH)):
            for reply in self._run(("UNLINK", name) for name in batch):
                if isinstance(reply, Exception):
                    raise reply
                count += reply
        return count

    def list_parents(self) -> dict[bytes, bytes | None]:
        """Redis counts this as a use of every page, so its eviction order starts afresh."""
        pattern = PAGE_PREFIX + "[0-9a-f]" * (2 * KEY_BYTES)
        names = self._connect().scan_iter(match=pattern, count=_CLEAR_BATCH)
        parents = {}
        while batch := list(itertools.islice(names, _CLEAR_BATCH)):
            envelopes = self._run(("GETRANGE", name, 0, ENVELOPE.size - 1) for name in batch)
            for name, envelope in zip(batch, envelopes, strict=True):
                key = bytes.fromhex(name.decode().removeprefix(PAGE_PREFIX))
                parents[key] = parent_in(envelope) if isinstance(envelope, bytes) else None
        return parents

    def _connect(self) -> Any:
        """The server itself says whether it is part of a cluster. No lock, or a stuck probe would hold up the next."""
        if self._client is None:
            is_cluster = self._server.info("cluster").get("cluster_enabled")  # type: ignore[union-attr, unused-ignore]
            self._client = redis.RedisCluster.from_url(self._url, **_options()) if is_cluster else self._server
        return self._client

    def _on_their_servers(
        self, transfer: Callable[[redis.ConnectionPool, Sequence[Page]], list[Any]], pages: Sequence[Page]
    ) -> list[Any]:
        """Runs `transfer` once for each server that has some of the pages. Returns the results in the pages' order."""
        client = self._connect()
        if not isinstance(client, redis.RedisCluster):
            return transfer(client.connection_pool, pages)
        indices_by_pool = defaultdict(list)
        for index, page in enumerate(pages):
            server = client.get_redis_connection(client.get_node_from_key(page_name(page.key)))
            indices_by_pool[server.connection_pool].append(index)
        results: dict[int, Any] = {}
        for pool, indices in indices_by_pool.items():
            results.update(zip(indices, transfer(pool, [pages[index] for index in indices]), strict=True))
        return [results[index] for index in range(len(pages))]

    def _run(self, commands: Iterable[tuple[Any, ...]]) -> list[Any]:
        """A refused write, or a value of another type, is a reply. Other errors are raised."""
        pipeline = self._connect().pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        replies = pipeline.execute(raise_on_error=False)
        for reply in replies:
            if isinstance(reply, Exception) and not _leaves_reads_working(reply):
                raise reply
        return replies


def _options() -> dict[str, Any]:
    # The store's breaker does the retrying.
    timeouts = {"socket_timeout": _TIMEOUT_SECONDS, "socket_connect_timeout": _TIMEOUT_SECONDS}
    return timeouts | {"retry": Retry(NoBackoff(), 0), "protocol": 2}


def _leaves_reads_working(error: Exception) -> bool:
    is_named = isinstance(error, redis.OutOfMemoryError | redis.ReadOnlyError)
    return is_named or any(code in str(error) for code in ("MISCONF", "NOREPLICAS", "WRONGTYPE"))


def _fill(key: bytes, value: bytes | Exception | None, buffer: memoryview) -> Record | Miss:
    if not isinstance(value, bytes):
        return Miss.ABSENT if value is None else Miss.DAMAGED
    found = unseal(value[: ENVELOPE.size], len(value), key, buffer)
    if isinstance(found, Record):
        buffer[:] = memoryview(value)[ENVELOPE.size :]
    return found
