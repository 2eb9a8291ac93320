from kvrelay.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class StoreTier(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STORE_TIER_UNSPECIFIED: _ClassVar[StoreTier]
    STORE_TIER_MEMORY: _ClassVar[StoreTier]
    STORE_TIER_BACKEND: _ClassVar[StoreTier]
    STORE_TIER_PEER: _ClassVar[StoreTier]
STORE_TIER_UNSPECIFIED: StoreTier
STORE_TIER_MEMORY: StoreTier
STORE_TIER_BACKEND: StoreTier
STORE_TIER_PEER: StoreTier

class PageName(_message.Message):
    __slots__ = ("key", "parent")
    KEY_FIELD_NUMBER: _ClassVar[int]
    PARENT_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    parent: bytes
    def __init__(self, key: _Optional[bytes] = ..., parent: _Optional[bytes] = ...) -> None: ...

class BatchExistsRequest(_message.Message):
    __slots__ = ("keys", "memory_only", "write_page_bytes", "check_only", "find_first", "backend_seconds", "peers")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_ONLY_FIELD_NUMBER: _ClassVar[int]
    WRITE_PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CHECK_ONLY_FIELD_NUMBER: _ClassVar[int]
    FIND_FIRST_FIELD_NUMBER: _ClassVar[int]
    BACKEND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    memory_only: bool
    write_page_bytes: int
    check_only: bool
    find_first: bool
    backend_seconds: float
    peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., memory_only: bool = ..., write_page_bytes: _Optional[int] = ..., check_only: bool = ..., find_first: bool = ..., backend_seconds: _Optional[float] = ..., peers: _Optional[_Iterable[str]] = ...) -> None: ...

class BatchExistsResponse(_message.Message):
    __slots__ = ("count", "in_memory", "wants_write", "first_found", "backend_is_late")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    IN_MEMORY_FIELD_NUMBER: _ClassVar[int]
    WANTS_WRITE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FOUND_FIELD_NUMBER: _ClassVar[int]
    BACKEND_IS_LATE_FIELD_NUMBER: _ClassVar[int]
    count: int
    in_memory: _containers.RepeatedScalarFieldContainer[bool]
    wants_write: _containers.RepeatedScalarFieldContainer[bool]
    first_found: int
    backend_is_late: bool
    def __init__(self, count: _Optional[int] = ..., in_memory: _Optional[_Iterable[bool]] = ..., wants_write: _Optional[_Iterable[bool]] = ..., first_found: _Optional[int] = ..., backend_is_late: bool = ...) -> None: ...

class BatchSetRequest(_message.Message):
    __slots__ = ("page", "page_bytes", "data")
    PAGE_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    page: PageName
    page_bytes: int
    data: bytes
    def __init__(self, page: _Optional[_Union[PageName, _Mapping]] = ..., page_bytes: _Optional[int] = ..., data: _Optional[bytes] = ...) -> None: ...

class BatchSetResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class BatchGetRequest(_message.Message):
    __slots__ = ("keys", "page_bytes", "peers")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    page_bytes: int
    peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., page_bytes: _Optional[int] = ..., peers: _Optional[_Iterable[str]] = ...) -> None: ...

class BatchGetResponse(_message.Message):
    __slots__ = ("data", "tier")
    DATA_FIELD_NUMBER: _ClassVar[int]
    TIER_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    tier: StoreTier
    def __init__(self, data: _Optional[bytes] = ..., tier: _Optional[_Union[StoreTier, str]] = ...) -> None: ...

class GetPageSizesRequest(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class GetPageSizesResponse(_message.Message):
    __slots__ = ("page_bytes",)
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    page_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, page_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class InspectPagesRequest(_message.Message):
    __slots__ = ("keys", "leading", "damage_only", "peers")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    LEADING_FIELD_NUMBER: _ClassVar[int]
    DAMAGE_ONLY_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    leading: bool
    damage_only: bool
    peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., leading: bool = ..., damage_only: bool = ..., peers: _Optional[_Iterable[str]] = ...) -> None: ...

class InspectPagesResponse(_message.Message):
    __slots__ = ("tiers", "was_damaged")
    TIERS_FIELD_NUMBER: _ClassVar[int]
    WAS_DAMAGED_FIELD_NUMBER: _ClassVar[int]
    tiers: _containers.RepeatedScalarFieldContainer[StoreTier]
    was_damaged: _containers.RepeatedScalarFieldContainer[bool]
    def __init__(self, tiers: _Optional[_Iterable[_Union[StoreTier, str]]] = ..., was_damaged: _Optional[_Iterable[bool]] = ...) -> None: ...

class PersistRequest(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class PersistResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class DropPagesRequest(_message.Message):
    __slots__ = ("key", "header", "following")
    KEY_FIELD_NUMBER: _ClassVar[int]
    HEADER_FIELD_NUMBER: _ClassVar[int]
    FOLLOWING_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    header: bytes
    following: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, key: _Optional[bytes] = ..., header: _Optional[bytes] = ..., following: _Optional[_Iterable[bytes]] = ...) -> None: ...

class DropPagesResponse(_message.Message):
    __slots__ = ("dropped",)
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    dropped: bool
    def __init__(self, dropped: bool = ...) -> None: ...

class ConfirmPagesRequest(_message.Message):
    __slots__ = ("keys",)
    KEYS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ConfirmPagesResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class LeaseHolder(_message.Message):
    __slots__ = ("epoch", "holder_id", "next_lease", "leases")
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    HOLDER_ID_FIELD_NUMBER: _ClassVar[int]
    NEXT_LEASE_FIELD_NUMBER: _ClassVar[int]
    LEASES_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    holder_id: int
    next_lease: int
    leases: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, epoch: _Optional[int] = ..., holder_id: _Optional[int] = ..., next_lease: _Optional[int] = ..., leases: _Optional[_Iterable[int]] = ...) -> None: ...

class HeartbeatRequest(_message.Message):
    __slots__ = ("holder",)
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    holder: LeaseHolder
    def __init__(self, holder: _Optional[_Union[LeaseHolder, _Mapping]] = ...) -> None: ...

class HeartbeatResponse(_message.Message):
    __slots__ = ("store_id", "epoch", "arena_socket", "backend_id", "backend_read_bytes_per_second", "backend_write_bytes_per_second", "peer_address", "peer_read_bytes_per_second", "arena_bytes", "backend_bytes", "arena_flushes", "backend_flushes")
    class PeerReadBytesPerSecondEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ARENA_SOCKET_FIELD_NUMBER: _ClassVar[int]
    BACKEND_ID_FIELD_NUMBER: _ClassVar[int]
    BACKEND_READ_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BACKEND_WRITE_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_READ_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ARENA_BYTES_FIELD_NUMBER: _ClassVar[int]
    BACKEND_BYTES_FIELD_NUMBER: _ClassVar[int]
    ARENA_FLUSHES_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FLUSHES_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    epoch: int
    arena_socket: str
    backend_id: str
    backend_read_bytes_per_second: float
    backend_write_bytes_per_second: float
    peer_address: str
    peer_read_bytes_per_second: _containers.ScalarMap[str, float]
    arena_bytes: int
    backend_bytes: int
    arena_flushes: int
    backend_flushes: int
    def __init__(self, store_id: _Optional[str] = ..., epoch: _Optional[int] = ..., arena_socket: _Optional[str] = ..., backend_id: _Optional[str] = ..., backend_read_bytes_per_second: _Optional[float] = ..., backend_write_bytes_per_second: _Optional[float] = ..., peer_address: _Optional[str] = ..., peer_read_bytes_per_second: _Optional[_Mapping[str, float]] = ..., arena_bytes: _Optional[int] = ..., backend_bytes: _Optional[int] = ..., arena_flushes: _Optional[int] = ..., backend_flushes: _Optional[int] = ...) -> None: ...

class BackArenaRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class BackArenaResponse(_message.Message):
    __slots__ = ("arena_bytes",)
    ARENA_BYTES_FIELD_NUMBER: _ClassVar[int]
    arena_bytes: int
    def __init__(self, arena_bytes: _Optional[int] = ...) -> None: ...

class LeaseReadRequest(_message.Message):
    __slots__ = ("holder", "lease", "keys", "page_bytes", "peers", "ahead")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    AHEAD_FIELD_NUMBER: _ClassVar[int]
    holder: LeaseHolder
    lease: int
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    page_bytes: int
    peers: _containers.RepeatedScalarFieldContainer[str]
    ahead: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, holder: _Optional[_Union[LeaseHolder, _Mapping]] = ..., lease: _Optional[int] = ..., keys: _Optional[_Iterable[bytes]] = ..., page_bytes: _Optional[int] = ..., peers: _Optional[_Iterable[str]] = ..., ahead: _Optional[_Iterable[bytes]] = ...) -> None: ...

class LeaseReadResponse(_message.Message):
    __slots__ = ("offsets", "tiers")
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    TIERS_FIELD_NUMBER: _ClassVar[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    tiers: _containers.RepeatedScalarFieldContainer[StoreTier]
    def __init__(self, offsets: _Optional[_Iterable[int]] = ..., tiers: _Optional[_Iterable[_Union[StoreTier, str]]] = ...) -> None: ...

class LeaseWriteRequest(_message.Message):
    __slots__ = ("holder", "lease", "pages", "page_bytes")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    holder: LeaseHolder
    lease: int
    pages: _containers.RepeatedCompositeFieldContainer[PageName]
    page_bytes: int
    def __init__(self, holder: _Optional[_Union[LeaseHolder, _Mapping]] = ..., lease: _Optional[int] = ..., pages: _Optional[_Iterable[_Union[PageName, _Mapping]]] = ..., page_bytes: _Optional[int] = ...) -> None: ...

class LeaseWriteResponse(_message.Message):
    __slots__ = ("offsets",)
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    offsets: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, offsets: _Optional[_Iterable[int]] = ...) -> None: ...

class CommitWriteRequest(_message.Message):
    __slots__ = ("holder", "lease", "count")
    HOLDER_FIELD_NUMBER: _ClassVar[int]
    LEASE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    holder: LeaseHolder
    lease: int
    count: int
    def __init__(self, holder: _Optional[_Union[LeaseHolder, _Mapping]] = ..., lease: _Optional[int] = ..., count: _Optional[int] = ...) -> None: ...

class CommitWriteResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class GetStoreStatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StoreTierStats(_message.Message):
    __slots__ = ("pages", "used_bytes", "capacity_bytes", "hits", "misses", "evictions")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    EVICTIONS_FIELD_NUMBER: _ClassVar[int]
    pages: int
    used_bytes: int
    capacity_bytes: int
    hits: int
    misses: int
    evictions: int
    def __init__(self, pages: _Optional[int] = ..., used_bytes: _Optional[int] = ..., capacity_bytes: _Optional[int] = ..., hits: _Optional[int] = ..., misses: _Optional[int] = ..., evictions: _Optional[int] = ...) -> None: ...

class GetStoreStatsResponse(_message.Message):
    __slots__ = ("store_id", "memory", "backend", "backend_url", "backend_available", "hit_ratio", "backing_up_pages", "leased_pages", "pinned_pages", "damaged_pages", "dropped_writes")
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    BACKEND_URL_FIELD_NUMBER: _ClassVar[int]
    BACKEND_AVAILABLE_FIELD_NUMBER: _ClassVar[int]
    HIT_RATIO_FIELD_NUMBER: _ClassVar[int]
    BACKING_UP_PAGES_FIELD_NUMBER: _ClassVar[int]
    LEASED_PAGES_FIELD_NUMBER: _ClassVar[int]
    PINNED_PAGES_FIELD_NUMBER: _ClassVar[int]
    DAMAGED_PAGES_FIELD_NUMBER: _ClassVar[int]
    DROPPED_WRITES_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    memory: StoreTierStats
    backend: StoreTierStats
    backend_url: str
    backend_available: bool
    hit_ratio: float
    backing_up_pages: int
    leased_pages: int
    pinned_pages: int
    damaged_pages: int
    dropped_writes: int
    def __init__(self, store_id: _Optional[str] = ..., memory: _Optional[_Union[StoreTierStats, _Mapping]] = ..., backend: _Optional[_Union[StoreTierStats, _Mapping]] = ..., backend_url: _Optional[str] = ..., backend_available: bool = ..., hit_ratio: _Optional[float] = ..., backing_up_pages: _Optional[int] = ..., leased_pages: _Optional[int] = ..., pinned_pages: _Optional[int] = ..., damaged_pages: _Optional[int] = ..., dropped_writes: _Optional[int] = ...) -> None: ...

class ReadArenaChangesRequest(_message.Message):
    __slots__ = ("cursor",)
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    cursor: _common_pb2.JournalCursor
    def __init__(self, cursor: _Optional[_Union[_common_pb2.JournalCursor, _Mapping]] = ...) -> None: ...

class ReadArenaChangesResponse(_message.Message):
    __slots__ = ("store_id", "changes")
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    store_id: str
    changes: _common_pb2.PageChanges
    def __init__(self, store_id: _Optional[str] = ..., changes: _Optional[_Union[_common_pb2.PageChanges, _Mapping]] = ...) -> None: ...

class FlushTierRequest(_message.Message):
    __slots__ = ("tier", "tenant")
    TIER_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    tier: StoreTier
    tenant: str
    def __init__(self, tier: _Optional[_Union[StoreTier, str]] = ..., tenant: _Optional[str] = ...) -> None: ...

class FlushTierResponse(_message.Message):
    __slots__ = ("pages", "unattributed_pages")
    PAGES_FIELD_NUMBER: _ClassVar[int]
    UNATTRIBUTED_PAGES_FIELD_NUMBER: _ClassVar[int]
    pages: int
    unattributed_pages: int
    def __init__(self, pages: _Optional[int] = ..., unattributed_pages: _Optional[int] = ...) -> None: ...

class PinPagesRequest(_message.Message):
    __slots__ = ("keys", "seconds", "page_bytes")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    seconds: float
    page_bytes: int
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., seconds: _Optional[float] = ..., page_bytes: _Optional[int] = ...) -> None: ...

class PinPagesResponse(_message.Message):
    __slots__ = ("count",)
    COUNT_FIELD_NUMBER: _ClassVar[int]
    count: int
    def __init__(self, count: _Optional[int] = ...) -> None: ...

class LocalCall(_message.Message):
    __slots__ = ("method", "request", "metadata")
    class MetadataEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    METADATA_FIELD_NUMBER: _ClassVar[int]
    method: str
    request: bytes
    metadata: _containers.ScalarMap[str, bytes]
    def __init__(self, method: _Optional[str] = ..., request: _Optional[bytes] = ..., metadata: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class LocalReply(_message.Message):
    __slots__ = ("response", "refusal")
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    response: bytes
    refusal: str
    def __init__(self, response: _Optional[bytes] = ..., refusal: _Optional[str] = ...) -> None: ...
