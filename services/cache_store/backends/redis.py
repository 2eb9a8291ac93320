"""One string a page, under `kvrelay:page:<key>`, in one Redis server or a Redis Cluster.

Commands name one key each and are pipelined, since a cluster refuses commands that span its slots. The store bounds
each call's keys and bytes, which bounds Redis's reply buffers. Eviction is left to Redis's own `maxmemory-policy`.
"""

import itertools
import secrets
from collections.abc import Iterable, Sequence
from typing import Any

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from kvrelay.services.cache_store.backends.base import ENVELOPE, BackendStatus, Miss, Record, page_size_in, seal, unseal
from kvrelay.shared.runtime.logs import Logger

log = Logger(__name__)

_PAGE_PREFIX = "kvrelay:page:"
_ID_KEY = "kvrelay:id"
# A command fails after this long without a byte moving.
_TIMEOUT_SECONDS = 2.0
_CLEAR_BATCH = 1000


def _name(key: bytes) -> str:
    return _PAGE_PREFIX + key.hex()


class RedisBackend:
    """A `Backend` that owns a pool of connections, which the store's threads share."""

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
        return [reply == 1 for reply in self._run(("TOUCH", _name(key)) for key in keys)]

    def contains(self, keys: Sequence[bytes]) -> list[bool]:
        return [reply == 1 for reply in self._run(("EXISTS", _name(key)) for key in keys)]

    def get(self, keys: Sequence[bytes], buffers: Sequence[memoryview]) -> list[Record | Miss]:
        values = self._run(("GET", _name(key)) for key in keys)
        return [_fill(key, value, buffer) for key, value, buffer in zip(keys, values, buffers, strict=True)]

    def peek(self, key: bytes, num_bytes: int) -> bytes | None:
        (start,) = self._run([("GETRANGE", _name(key), 0, ENVELOPE.size + num_bytes - 1)])
        return start[ENVELOPE.size :] if start and isinstance(start, bytes) else None

    def stored_page_size(self, key: bytes) -> int | Miss:
        envelope, stored_bytes = self._run([("GETRANGE", _name(key), 0, ENVELOPE.size - 1), ("STRLEN", _name(key))])
        if isinstance(envelope, Exception) or isinstance(stored_bytes, Exception):
            return Miss.DAMAGED
        if not stored_bytes and not self.exists([key])[0]:
            return Miss.ABSENT
        return page_size_in(envelope, stored_bytes, key)

    def set(self, records: Sequence[Record]) -> int:
        replies = self._run(("SET", _name(record.key), seal(record) + record.data) for record in records)
        count = next((index for index, reply in enumerate(replies) if isinstance(reply, Exception)), len(replies))
        if count < len(replies) and self._took_writes:
            log.warning("Redis refuses writes; still reading from it", reason=str(replies[count]))
        self._took_writes = count == len(replies)
        return count

    def delete(self, keys: Sequence[bytes]) -> None:
        self._run(("UNLINK", _name(key)) for key in keys)

    def clear(self) -> int:
        names = self._connect().scan_iter(match=_PAGE_PREFIX + "*", count=_CLEAR_BATCH)
        count = 0
        while batch := list(itertools.islice(names, _CLEAR_BATCH)):
            for reply in self._run(("UNLINK", name) for name in batch):
                if isinstance(reply, Exception):
                    raise reply
                count += reply
        return count

    def _connect(self) -> Any:
        """The server itself says whether it is part of a cluster. No lock, or a stuck probe would hold up the next."""
        if self._client is None:
            is_cluster = self._server.info("cluster").get("cluster_enabled")  # type: ignore[union-attr, unused-ignore]
            self._client = redis.RedisCluster.from_url(self._url, **_options()) if is_cluster else self._server
        return self._client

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
