from kvrelay.v1 import common_pb2 as _common_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class UpdateStage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    UPDATE_STAGE_UNSPECIFIED: _ClassVar[UpdateStage]
    UPDATE_STAGE_CHECKING: _ClassVar[UpdateStage]
    UPDATE_STAGE_DRAINING: _ClassVar[UpdateStage]
    UPDATE_STAGE_LOADING: _ClassVar[UpdateStage]
UPDATE_STAGE_UNSPECIFIED: UpdateStage
UPDATE_STAGE_CHECKING: UpdateStage
UPDATE_STAGE_DRAINING: UpdateStage
UPDATE_STAGE_LOADING: UpdateStage

class WatchRequest(_message.Message):
    __slots__ = ("refusal", "is_misfit", "target_version", "target", "may_update", "released_drain_id", "knows_updates", "is_catching_up")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    IS_MISFIT_FIELD_NUMBER: _ClassVar[int]
    TARGET_VERSION_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    MAY_UPDATE_FIELD_NUMBER: _ClassVar[int]
    RELEASED_DRAIN_ID_FIELD_NUMBER: _ClassVar[int]
    KNOWS_UPDATES_FIELD_NUMBER: _ClassVar[int]
    IS_CATCHING_UP_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    is_misfit: bool
    target_version: int
    target: WeightsTarget
    may_update: bool
    released_drain_id: int
    knows_updates: bool
    is_catching_up: bool
    def __init__(self, refusal: _Optional[str] = ..., is_misfit: bool = ..., target_version: _Optional[int] = ..., target: _Optional[_Union[WeightsTarget, _Mapping]] = ..., may_update: bool = ..., released_drain_id: _Optional[int] = ..., knows_updates: bool = ..., is_catching_up: bool = ...) -> None: ...

class WatchResponse(_message.Message):
    __slots__ = ("info", "load", "target")
    INFO_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    info: WorkerInfo
    load: WorkerLoad
    target: WeightsTarget
    def __init__(self, info: _Optional[_Union[WorkerInfo, _Mapping]] = ..., load: _Optional[_Union[WorkerLoad, _Mapping]] = ..., target: _Optional[_Union[WeightsTarget, _Mapping]] = ...) -> None: ...

class WeightsTarget(_message.Message):
    __slots__ = ("version", "source", "digest", "replaced_digests", "serving_instance_ids", "num_workers")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    REPLACED_DIGESTS_FIELD_NUMBER: _ClassVar[int]
    SERVING_INSTANCE_IDS_FIELD_NUMBER: _ClassVar[int]
    NUM_WORKERS_FIELD_NUMBER: _ClassVar[int]
    version: int
    source: WeightsSource
    digest: bytes
    replaced_digests: _containers.RepeatedScalarFieldContainer[bytes]
    serving_instance_ids: _containers.RepeatedScalarFieldContainer[str]
    num_workers: int
    def __init__(self, version: _Optional[int] = ..., source: _Optional[_Union[WeightsSource, _Mapping]] = ..., digest: _Optional[bytes] = ..., replaced_digests: _Optional[_Iterable[bytes]] = ..., serving_instance_ids: _Optional[_Iterable[str]] = ..., num_workers: _Optional[int] = ...) -> None: ...

class WeightsSource(_message.Message):
    __slots__ = ("location", "allowed_folders")
    LOCATION_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_FOLDERS_FIELD_NUMBER: _ClassVar[int]
    location: str
    allowed_folders: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, location: _Optional[str] = ..., allowed_folders: _Optional[_Iterable[str]] = ...) -> None: ...

class CheckWeightsRequest(_message.Message):
    __slots__ = ("source",)
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    source: WeightsSource
    def __init__(self, source: _Optional[_Union[WeightsSource, _Mapping]] = ...) -> None: ...

class CheckWeightsResponse(_message.Message):
    __slots__ = ("digest",)
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    digest: bytes
    def __init__(self, digest: _Optional[bytes] = ...) -> None: ...

class WeightsUpdate(_message.Message):
    __slots__ = ("target_version", "stage", "drain_id", "error")
    TARGET_VERSION_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    DRAIN_ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    target_version: int
    stage: UpdateStage
    drain_id: int
    error: str
    def __init__(self, target_version: _Optional[int] = ..., stage: _Optional[_Union[UpdateStage, str]] = ..., drain_id: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class WorkerInfo(_message.Message):
    __slots__ = ("instance_id", "role", "model_digest", "weights_digest", "first_weights_digest", "weights_location", "deterministic_kind", "quantization", "dtype", "kv_cache_dtype", "page_size", "deterministic", "max_sequence_tokens", "num_pages", "page_bytes", "cache_groups", "snapshot_pages", "device", "prefix_cache", "architecture", "tokenizer_digest")
    class ArchitectureEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    INSTANCE_ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    FIRST_WEIGHTS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_LOCATION_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_KIND_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KV_CACHE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    DETERMINISTIC_FIELD_NUMBER: _ClassVar[int]
    MAX_SEQUENCE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_PAGES_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    CACHE_GROUPS_FIELD_NUMBER: _ClassVar[int]
    SNAPSHOT_PAGES_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    PREFIX_CACHE_FIELD_NUMBER: _ClassVar[int]
    ARCHITECTURE_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_DIGEST_FIELD_NUMBER: _ClassVar[int]
    instance_id: str
    role: str
    model_digest: bytes
    weights_digest: bytes
    first_weights_digest: bytes
    weights_location: str
    deterministic_kind: str
    quantization: str
    dtype: str
    kv_cache_dtype: str
    page_size: int
    deterministic: bool
    max_sequence_tokens: int
    num_pages: int
    page_bytes: int
    cache_groups: _containers.RepeatedCompositeFieldContainer[StoredGroup]
    snapshot_pages: int
    device: str
    prefix_cache: bool
    architecture: _containers.ScalarMap[str, str]
    tokenizer_digest: bytes
    def __init__(self, instance_id: _Optional[str] = ..., role: _Optional[str] = ..., model_digest: _Optional[bytes] = ..., weights_digest: _Optional[bytes] = ..., first_weights_digest: _Optional[bytes] = ..., weights_location: _Optional[str] = ..., deterministic_kind: _Optional[str] = ..., quantization: _Optional[str] = ..., dtype: _Optional[str] = ..., kv_cache_dtype: _Optional[str] = ..., page_size: _Optional[int] = ..., deterministic: bool = ..., max_sequence_tokens: _Optional[int] = ..., num_pages: _Optional[int] = ..., page_bytes: _Optional[int] = ..., cache_groups: _Optional[_Iterable[_Union[StoredGroup, _Mapping]]] = ..., snapshot_pages: _Optional[int] = ..., device: _Optional[str] = ..., prefix_cache: bool = ..., architecture: _Optional[_Mapping[str, str]] = ..., tokenizer_digest: _Optional[bytes] = ...) -> None: ...

class StoredGroup(_message.Message):
    __slots__ = ("tag", "page_bytes", "reach")
    TAG_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    REACH_FIELD_NUMBER: _ClassVar[int]
    tag: bytes
    page_bytes: int
    reach: int
    def __init__(self, tag: _Optional[bytes] = ..., page_bytes: _Optional[int] = ..., reach: _Optional[int] = ...) -> None: ...

class WorkerLoad(_message.Message):
    __slots__ = ("ready", "draining", "num_waiting", "num_running", "backlog_tokens", "tower_progress", "free_pages", "cached_pages", "used_pages", "store_id", "backend_id", "compute_tokens_per_second", "backend_read_tokens_per_second", "backend_write_tokens_per_second", "adapters_digest", "num_front_doors", "store_address", "peer_address", "peer_read_tokens_per_second", "arena_read_tokens_per_second", "arena_tokens", "backend_tokens", "arena_flushes", "backend_flushes", "defers_writes", "update")
    class PeerReadTokensPerSecondEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    READY_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    NUM_WAITING_FIELD_NUMBER: _ClassVar[int]
    NUM_RUNNING_FIELD_NUMBER: _ClassVar[int]
    BACKLOG_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TOWER_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    FREE_PAGES_FIELD_NUMBER: _ClassVar[int]
    CACHED_PAGES_FIELD_NUMBER: _ClassVar[int]
    USED_PAGES_FIELD_NUMBER: _ClassVar[int]
    STORE_ID_FIELD_NUMBER: _ClassVar[int]
    BACKEND_ID_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BACKEND_READ_TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    BACKEND_WRITE_TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ADAPTERS_DIGEST_FIELD_NUMBER: _ClassVar[int]
    NUM_FRONT_DOORS_FIELD_NUMBER: _ClassVar[int]
    STORE_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_READ_TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ARENA_READ_TOKENS_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ARENA_TOKENS_FIELD_NUMBER: _ClassVar[int]
    BACKEND_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ARENA_FLUSHES_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FLUSHES_FIELD_NUMBER: _ClassVar[int]
    DEFERS_WRITES_FIELD_NUMBER: _ClassVar[int]
    UPDATE_FIELD_NUMBER: _ClassVar[int]
    ready: bool
    draining: bool
    num_waiting: int
    num_running: int
    backlog_tokens: int
    tower_progress: int
    free_pages: int
    cached_pages: int
    used_pages: int
    store_id: str
    backend_id: str
    compute_tokens_per_second: float
    backend_read_tokens_per_second: float
    backend_write_tokens_per_second: float
    adapters_digest: bytes
    num_front_doors: int
    store_address: str
    peer_address: str
    peer_read_tokens_per_second: _containers.ScalarMap[str, float]
    arena_read_tokens_per_second: float
    arena_tokens: int
    backend_tokens: int
    arena_flushes: int
    backend_flushes: int
    defers_writes: bool
    update: WeightsUpdate
    def __init__(self, ready: bool = ..., draining: bool = ..., num_waiting: _Optional[int] = ..., num_running: _Optional[int] = ..., backlog_tokens: _Optional[int] = ..., tower_progress: _Optional[int] = ..., free_pages: _Optional[int] = ..., cached_pages: _Optional[int] = ..., used_pages: _Optional[int] = ..., store_id: _Optional[str] = ..., backend_id: _Optional[str] = ..., compute_tokens_per_second: _Optional[float] = ..., backend_read_tokens_per_second: _Optional[float] = ..., backend_write_tokens_per_second: _Optional[float] = ..., adapters_digest: _Optional[bytes] = ..., num_front_doors: _Optional[int] = ..., store_address: _Optional[str] = ..., peer_address: _Optional[str] = ..., peer_read_tokens_per_second: _Optional[_Mapping[str, float]] = ..., arena_read_tokens_per_second: _Optional[float] = ..., arena_tokens: _Optional[int] = ..., backend_tokens: _Optional[int] = ..., arena_flushes: _Optional[int] = ..., backend_flushes: _Optional[int] = ..., defers_writes: bool = ..., update: _Optional[_Union[WeightsUpdate, _Mapping]] = ...) -> None: ...

class RelayToStoreRequest(_message.Message):
    __slots__ = ("method", "request", "seconds")
    METHOD_FIELD_NUMBER: _ClassVar[int]
    REQUEST_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    method: str
    request: bytes
    seconds: float
    def __init__(self, method: _Optional[str] = ..., request: _Optional[bytes] = ..., seconds: _Optional[float] = ...) -> None: ...

class RelayToStoreResponse(_message.Message):
    __slots__ = ("response",)
    RESPONSE_FIELD_NUMBER: _ClassVar[int]
    response: bytes
    def __init__(self, response: _Optional[bytes] = ...) -> None: ...

class FlushDeviceRequest(_message.Message):
    __slots__ = ("tenant",)
    TENANT_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    def __init__(self, tenant: _Optional[str] = ...) -> None: ...

class FlushDeviceResponse(_message.Message):
    __slots__ = ("num_pages", "keys")
    NUM_PAGES_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    num_pages: int
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, num_pages: _Optional[int] = ..., keys: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ReadPoolChangesRequest(_message.Message):
    __slots__ = ("cursor",)
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    cursor: _common_pb2.JournalCursor
    def __init__(self, cursor: _Optional[_Union[_common_pb2.JournalCursor, _Mapping]] = ...) -> None: ...

class ReadPoolChangesResponse(_message.Message):
    __slots__ = ("changes",)
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    changes: _common_pb2.PageChanges
    def __init__(self, changes: _Optional[_Union[_common_pb2.PageChanges, _Mapping]] = ...) -> None: ...

class ReadPageUsesRequest(_message.Message):
    __slots__ = ("cursor",)
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    cursor: _common_pb2.JournalCursor
    def __init__(self, cursor: _Optional[_Union[_common_pb2.JournalCursor, _Mapping]] = ...) -> None: ...

class ReadPageUsesResponse(_message.Message):
    __slots__ = ("uses", "cursor", "has_more")
    USES_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    HAS_MORE_FIELD_NUMBER: _ClassVar[int]
    uses: _containers.RepeatedCompositeFieldContainer[PageUse]
    cursor: _common_pb2.JournalCursor
    has_more: bool
    def __init__(self, uses: _Optional[_Iterable[_Union[PageUse, _Mapping]]] = ..., cursor: _Optional[_Union[_common_pb2.JournalCursor, _Mapping]] = ..., has_more: bool = ...) -> None: ...

class PageUse(_message.Message):
    __slots__ = ("keys", "page_bytes", "page_size", "prompt_tokens", "num_reusable", "leaves")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NUM_REUSABLE_FIELD_NUMBER: _ClassVar[int]
    LEAVES_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    page_bytes: int
    page_size: int
    prompt_tokens: int
    num_reusable: int
    leaves: _containers.RepeatedCompositeFieldContainer[LeafPages]
    def __init__(self, keys: _Optional[bytes] = ..., page_bytes: _Optional[int] = ..., page_size: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., num_reusable: _Optional[int] = ..., leaves: _Optional[_Iterable[_Union[LeafPages, _Mapping]]] = ...) -> None: ...

class LeafPages(_message.Message):
    __slots__ = ("keys", "page_bytes")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    page_bytes: int
    def __init__(self, keys: _Optional[bytes] = ..., page_bytes: _Optional[int] = ...) -> None: ...

class ForecastHitRequest(_message.Message):
    __slots__ = ("keys", "peers")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    keys: _containers.RepeatedScalarFieldContainer[bytes]
    peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[_Iterable[bytes]] = ..., peers: _Optional[_Iterable[str]] = ...) -> None: ...

class ForecastHitResponse(_message.Message):
    __slots__ = ("sources",)
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    sources: _common_pb2.TokenSources
    def __init__(self, sources: _Optional[_Union[_common_pb2.TokenSources, _Mapping]] = ...) -> None: ...

class TokenPrompt(_message.Message):
    __slots__ = ("token_ids", "salt", "adapter_id", "adapter_path", "images")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    SALT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_ID_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_PATH_FIELD_NUMBER: _ClassVar[int]
    IMAGES_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    salt: bytes
    adapter_id: str
    adapter_path: str
    images: _containers.RepeatedCompositeFieldContainer[PromptImage]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., salt: _Optional[bytes] = ..., adapter_id: _Optional[str] = ..., adapter_path: _Optional[str] = ..., images: _Optional[_Iterable[_Union[PromptImage, _Mapping]]] = ...) -> None: ...

class PromptImage(_message.Message):
    __slots__ = ("run_starts", "run_stops", "digest", "data", "is_embeddings", "width", "height")
    RUN_STARTS_FIELD_NUMBER: _ClassVar[int]
    RUN_STOPS_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    IS_EMBEDDINGS_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    HEIGHT_FIELD_NUMBER: _ClassVar[int]
    run_starts: _containers.RepeatedScalarFieldContainer[int]
    run_stops: _containers.RepeatedScalarFieldContainer[int]
    digest: bytes
    data: bytes
    is_embeddings: bool
    width: int
    height: int
    def __init__(self, run_starts: _Optional[_Iterable[int]] = ..., run_stops: _Optional[_Iterable[int]] = ..., digest: _Optional[bytes] = ..., data: _Optional[bytes] = ..., is_embeddings: bool = ..., width: _Optional[int] = ..., height: _Optional[int] = ...) -> None: ...

class Owner(_message.Message):
    __slots__ = ("tenant", "weight", "job")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    weight: float
    job: int
    def __init__(self, tenant: _Optional[str] = ..., weight: _Optional[float] = ..., job: _Optional[int] = ...) -> None: ...

class PoolRequest(_message.Message):
    __slots__ = ("model_digest", "request_id", "prompts", "mean", "owner", "token_types", "num_unpooled_tokens", "score", "answer_tokens")
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    TOKEN_TYPES_FIELD_NUMBER: _ClassVar[int]
    NUM_UNPOOLED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    ANSWER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    model_digest: bytes
    request_id: str
    prompts: _containers.RepeatedCompositeFieldContainer[TokenPrompt]
    mean: bool
    owner: Owner
    token_types: _containers.RepeatedScalarFieldContainer[bytes]
    num_unpooled_tokens: int
    score: bool
    answer_tokens: AnswerTokens
    def __init__(self, model_digest: _Optional[bytes] = ..., request_id: _Optional[str] = ..., prompts: _Optional[_Iterable[_Union[TokenPrompt, _Mapping]]] = ..., mean: bool = ..., owner: _Optional[_Union[Owner, _Mapping]] = ..., token_types: _Optional[_Iterable[bytes]] = ..., num_unpooled_tokens: _Optional[int] = ..., score: bool = ..., answer_tokens: _Optional[_Union[AnswerTokens, _Mapping]] = ...) -> None: ...

class AnswerTokens(_message.Message):
    __slots__ = ("yes", "no")
    YES_FIELD_NUMBER: _ClassVar[int]
    NO_FIELD_NUMBER: _ClassVar[int]
    yes: int
    no: int
    def __init__(self, yes: _Optional[int] = ..., no: _Optional[int] = ...) -> None: ...

class PoolResponse(_message.Message):
    __slots__ = ("vectors", "scores", "cached_tokens")
    VECTORS_FIELD_NUMBER: _ClassVar[int]
    SCORES_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    vectors: _containers.RepeatedScalarFieldContainer[bytes]
    scores: _containers.RepeatedScalarFieldContainer[float]
    cached_tokens: int
    def __init__(self, vectors: _Optional[_Iterable[bytes]] = ..., scores: _Optional[_Iterable[float]] = ..., cached_tokens: _Optional[int] = ...) -> None: ...

class RecordProfileRequest(_message.Message):
    __slots__ = ("seconds",)
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    seconds: float
    def __init__(self, seconds: _Optional[float] = ...) -> None: ...

class RecordProfileResponse(_message.Message):
    __slots__ = ("trace",)
    TRACE_FIELD_NUMBER: _ClassVar[int]
    trace: bytes
    def __init__(self, trace: _Optional[bytes] = ...) -> None: ...

class PrefillRequest(_message.Message):
    __slots__ = ("request_id", "prompt", "priority", "durable", "whole", "traceparent", "owner", "peers")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    DURABLE_FIELD_NUMBER: _ClassVar[int]
    WHOLE_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt: TokenPrompt
    priority: int
    durable: bool
    whole: bool
    traceparent: str
    owner: Owner
    peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, request_id: _Optional[str] = ..., prompt: _Optional[_Union[TokenPrompt, _Mapping]] = ..., priority: _Optional[int] = ..., durable: bool = ..., whole: bool = ..., traceparent: _Optional[str] = ..., owner: _Optional[_Union[Owner, _Mapping]] = ..., peers: _Optional[_Iterable[str]] = ...) -> None: ...

class PrefillResponse(_message.Message):
    __slots__ = ("stored_tokens", "cached_tokens", "miss_reason")
    STORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MISS_REASON_FIELD_NUMBER: _ClassVar[int]
    stored_tokens: int
    cached_tokens: int
    miss_reason: _common_pb2.MissReason
    def __init__(self, stored_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., miss_reason: _Optional[_Union[_common_pb2.MissReason, str]] = ...) -> None: ...

class DecodeRequest(_message.Message):
    __slots__ = ("prompts", "rules", "submissions", "hints", "aborts", "released_ids", "model_digest")
    PROMPTS_FIELD_NUMBER: _ClassVar[int]
    RULES_FIELD_NUMBER: _ClassVar[int]
    SUBMISSIONS_FIELD_NUMBER: _ClassVar[int]
    HINTS_FIELD_NUMBER: _ClassVar[int]
    ABORTS_FIELD_NUMBER: _ClassVar[int]
    RELEASED_IDS_FIELD_NUMBER: _ClassVar[int]
    MODEL_DIGEST_FIELD_NUMBER: _ClassVar[int]
    prompts: _containers.RepeatedCompositeFieldContainer[SharedPrompt]
    rules: _containers.RepeatedCompositeFieldContainer[TokenRules]
    submissions: _containers.RepeatedCompositeFieldContainer[Submission]
    hints: _containers.RepeatedCompositeFieldContainer[PrefillHint]
    aborts: _containers.RepeatedScalarFieldContainer[int]
    released_ids: _containers.RepeatedScalarFieldContainer[int]
    model_digest: bytes
    def __init__(self, prompts: _Optional[_Iterable[_Union[SharedPrompt, _Mapping]]] = ..., rules: _Optional[_Iterable[_Union[TokenRules, _Mapping]]] = ..., submissions: _Optional[_Iterable[_Union[Submission, _Mapping]]] = ..., hints: _Optional[_Iterable[_Union[PrefillHint, _Mapping]]] = ..., aborts: _Optional[_Iterable[int]] = ..., released_ids: _Optional[_Iterable[int]] = ..., model_digest: _Optional[bytes] = ...) -> None: ...

class SharedPrompt(_message.Message):
    __slots__ = ("id", "prompt")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    id: int
    prompt: TokenPrompt
    def __init__(self, id: _Optional[int] = ..., prompt: _Optional[_Union[TokenPrompt, _Mapping]] = ...) -> None: ...

class TokenRules(_message.Message):
    __slots__ = ("id", "biased_token_ids", "biases", "stop_token_ids", "grammar", "token_filter", "logits_processors")
    ID_FIELD_NUMBER: _ClassVar[int]
    BIASED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BIASES_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FILTER_FIELD_NUMBER: _ClassVar[int]
    LOGITS_PROCESSORS_FIELD_NUMBER: _ClassVar[int]
    id: int
    biased_token_ids: _containers.RepeatedScalarFieldContainer[int]
    biases: _containers.RepeatedScalarFieldContainer[float]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    grammar: str
    token_filter: TokenFilter
    logits_processors: str
    def __init__(self, id: _Optional[int] = ..., biased_token_ids: _Optional[_Iterable[int]] = ..., biases: _Optional[_Iterable[float]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., grammar: _Optional[str] = ..., token_filter: _Optional[_Union[TokenFilter, _Mapping]] = ..., logits_processors: _Optional[str] = ...) -> None: ...

class TokenFilter(_message.Message):
    __slots__ = ("allowed", "bad_words", "thinking")
    ALLOWED_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    THINKING_FIELD_NUMBER: _ClassVar[int]
    allowed: bytes
    bad_words: _containers.RepeatedCompositeFieldContainer[BadWord]
    thinking: ThinkingLimit
    def __init__(self, allowed: _Optional[bytes] = ..., bad_words: _Optional[_Iterable[_Union[BadWord, _Mapping]]] = ..., thinking: _Optional[_Union[ThinkingLimit, _Mapping]] = ...) -> None: ...

class BadWord(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class ThinkingLimit(_message.Message):
    __slots__ = ("max_tokens", "opener", "closer", "ending")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    OPENER_FIELD_NUMBER: _ClassVar[int]
    CLOSER_FIELD_NUMBER: _ClassVar[int]
    ENDING_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    opener: bytes
    closer: bytes
    ending: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, max_tokens: _Optional[int] = ..., opener: _Optional[bytes] = ..., closer: _Optional[bytes] = ..., ending: _Optional[_Iterable[int]] = ...) -> None: ...

class Submission(_message.Message):
    __slots__ = ("handle", "request_id", "prompt_id", "rules_id", "sampling", "priority", "output_token_ids", "hold", "traceparent", "owner", "peers")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_ID_FIELD_NUMBER: _ClassVar[int]
    RULES_ID_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    HOLD_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PEERS_FIELD_NUMBER: _ClassVar[int]
    handle: int
    request_id: str
    prompt_id: int
    rules_id: int
    sampling: ResolvedSampling
    priority: int
    output_token_ids: _containers.RepeatedScalarFieldContainer[int]
    hold: bool
    traceparent: str
    owner: Owner
    peers: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, handle: _Optional[int] = ..., request_id: _Optional[str] = ..., prompt_id: _Optional[int] = ..., rules_id: _Optional[int] = ..., sampling: _Optional[_Union[ResolvedSampling, _Mapping]] = ..., priority: _Optional[int] = ..., output_token_ids: _Optional[_Iterable[int]] = ..., hold: bool = ..., traceparent: _Optional[str] = ..., owner: _Optional[_Union[Owner, _Mapping]] = ..., peers: _Optional[_Iterable[str]] = ...) -> None: ...

class ResolvedSampling(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed", "choice", "min_tokens", "return_hidden_states", "return_prompt_hidden_states", "logprobs", "prompt_logprobs")
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    RETURN_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    RETURN_PROMPT_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repetition_penalty: float
    seed: int
    choice: int
    min_tokens: int
    return_hidden_states: bool
    return_prompt_hidden_states: bool
    logprobs: int
    prompt_logprobs: int
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., repetition_penalty: _Optional[float] = ..., seed: _Optional[int] = ..., choice: _Optional[int] = ..., min_tokens: _Optional[int] = ..., return_hidden_states: bool = ..., return_prompt_hidden_states: bool = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ...) -> None: ...

class PrefillHint(_message.Message):
    __slots__ = ("handle", "stored_tokens", "cached_tokens", "ended")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    STORED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    handle: int
    stored_tokens: int
    cached_tokens: int
    ended: bool
    def __init__(self, handle: _Optional[int] = ..., stored_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., ended: bool = ...) -> None: ...

class DecodeResponse(_message.Message):
    __slots__ = ("handles", "token_ids", "outputs", "prompt_logprobs", "prompt_hidden_states")
    HANDLES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    OUTPUTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    handles: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    outputs: _containers.RepeatedCompositeFieldContainer[SequenceOutput]
    prompt_logprobs: PromptLogprobsPiece
    prompt_hidden_states: PromptStatesPiece
    def __init__(self, handles: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., outputs: _Optional[_Iterable[_Union[SequenceOutput, _Mapping]]] = ..., prompt_logprobs: _Optional[_Union[PromptLogprobsPiece, _Mapping]] = ..., prompt_hidden_states: _Optional[_Union[PromptStatesPiece, _Mapping]] = ...) -> None: ...

class PromptStatesPiece(_message.Message):
    __slots__ = ("handle", "rows")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    handle: int
    rows: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, handle: _Optional[int] = ..., rows: _Optional[_Iterable[bytes]] = ...) -> None: ...

class PromptLogprobsPiece(_message.Message):
    __slots__ = ("handle", "width", "token_ids", "logprobs")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    handle: int
    width: int
    token_ids: bytes
    logprobs: bytes
    def __init__(self, handle: _Optional[int] = ..., width: _Optional[int] = ..., token_ids: _Optional[bytes] = ..., logprobs: _Optional[bytes] = ...) -> None: ...

class SequenceOutput(_message.Message):
    __slots__ = ("handle", "token_ids", "logprobs", "sources", "timing", "finish_reason", "error_code", "error_message", "miss_reason", "hidden_states")
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    TIMING_FIELD_NUMBER: _ClassVar[int]
    FINISH_REASON_FIELD_NUMBER: _ClassVar[int]
    ERROR_CODE_FIELD_NUMBER: _ClassVar[int]
    ERROR_MESSAGE_FIELD_NUMBER: _ClassVar[int]
    MISS_REASON_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_STATES_FIELD_NUMBER: _ClassVar[int]
    handle: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logprobs: _containers.RepeatedCompositeFieldContainer[ScoredToken]
    sources: _common_pb2.TokenSources
    timing: _common_pb2.Timing
    finish_reason: _common_pb2.FinishReason
    error_code: int
    error_message: str
    miss_reason: _common_pb2.MissReason
    hidden_states: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, handle: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., logprobs: _Optional[_Iterable[_Union[ScoredToken, _Mapping]]] = ..., sources: _Optional[_Union[_common_pb2.TokenSources, _Mapping]] = ..., timing: _Optional[_Union[_common_pb2.Timing, _Mapping]] = ..., finish_reason: _Optional[_Union[_common_pb2.FinishReason, str]] = ..., error_code: _Optional[int] = ..., error_message: _Optional[str] = ..., miss_reason: _Optional[_Union[_common_pb2.MissReason, str]] = ..., hidden_states: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ScoredToken(_message.Message):
    __slots__ = ("token_id", "logprob", "top_token_ids", "top_logprobs")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    logprob: float
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class ReadAdapterRequest(_message.Message):
    __slots__ = ("id", "path")
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    id: str
    path: str
    def __init__(self, id: _Optional[str] = ..., path: _Optional[str] = ...) -> None: ...

class ReadAdapterResponse(_message.Message):
    __slots__ = ("num_slots",)
    NUM_SLOTS_FIELD_NUMBER: _ClassVar[int]
    num_slots: int
    def __init__(self, num_slots: _Optional[int] = ...) -> None: ...

class AdapterEntry(_message.Message):
    __slots__ = ("version", "name", "id", "path", "pinned", "flag")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    version: int
    name: str
    id: str
    path: str
    pinned: bool
    flag: str
    def __init__(self, version: _Optional[int] = ..., name: _Optional[str] = ..., id: _Optional[str] = ..., path: _Optional[str] = ..., pinned: bool = ..., flag: _Optional[str] = ...) -> None: ...

class SyncAdaptersRequest(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[AdapterEntry]
    def __init__(self, entries: _Optional[_Iterable[_Union[AdapterEntry, _Mapping]]] = ...) -> None: ...

class SyncAdaptersResponse(_message.Message):
    __slots__ = ("entries",)
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[AdapterEntry]
    def __init__(self, entries: _Optional[_Iterable[_Union[AdapterEntry, _Mapping]]] = ...) -> None: ...
