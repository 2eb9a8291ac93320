from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class FinishReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_REASON_UNSPECIFIED: _ClassVar[FinishReason]
    FINISH_REASON_STOP: _ClassVar[FinishReason]
    FINISH_REASON_LENGTH: _ClassVar[FinishReason]
    FINISH_REASON_TOOL_CALLS: _ClassVar[FinishReason]

class MissReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    MISS_REASON_UNSPECIFIED: _ClassVar[MissReason]
    MISS_REASON_NEW: _ClassVar[MissReason]
    MISS_REASON_EVICTED: _ClassVar[MissReason]
    MISS_REASON_TOO_SLOW: _ClassVar[MissReason]
    MISS_REASON_DAMAGED: _ClassVar[MissReason]
    MISS_REASON_STATE: _ClassVar[MissReason]
FINISH_REASON_UNSPECIFIED: FinishReason
FINISH_REASON_STOP: FinishReason
FINISH_REASON_LENGTH: FinishReason
FINISH_REASON_TOOL_CALLS: FinishReason
MISS_REASON_UNSPECIFIED: MissReason
MISS_REASON_NEW: MissReason
MISS_REASON_EVICTED: MissReason
MISS_REASON_TOO_SLOW: MissReason
MISS_REASON_DAMAGED: MissReason
MISS_REASON_STATE: MissReason

class TokenSources(_message.Message):
    __slots__ = ("device", "memory", "backend", "handoff", "computed")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    HANDOFF_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_FIELD_NUMBER: _ClassVar[int]
    device: int
    memory: int
    backend: int
    handoff: int
    computed: int
    def __init__(self, device: _Optional[int] = ..., memory: _Optional[int] = ..., backend: _Optional[int] = ..., handoff: _Optional[int] = ..., computed: _Optional[int] = ...) -> None: ...

class Timing(_message.Message):
    __slots__ = ("queue_seconds", "prefill_seconds", "pull_seconds", "decode_seconds")
    QUEUE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PULL_SECONDS_FIELD_NUMBER: _ClassVar[int]
    DECODE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    queue_seconds: float
    prefill_seconds: float
    pull_seconds: float
    decode_seconds: float
    def __init__(self, queue_seconds: _Optional[float] = ..., prefill_seconds: _Optional[float] = ..., pull_seconds: _Optional[float] = ..., decode_seconds: _Optional[float] = ...) -> None: ...

class JournalCursor(_message.Message):
    __slots__ = ("journal_id", "position")
    JOURNAL_ID_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    journal_id: int
    position: int
    def __init__(self, journal_id: _Optional[int] = ..., position: _Optional[int] = ...) -> None: ...

class PageChanges(_message.Message):
    __slots__ = ("stored", "evicted", "is_snapshot", "cursor")
    STORED_FIELD_NUMBER: _ClassVar[int]
    EVICTED_FIELD_NUMBER: _ClassVar[int]
    IS_SNAPSHOT_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    stored: bytes
    evicted: bytes
    is_snapshot: bool
    cursor: JournalCursor
    def __init__(self, stored: _Optional[bytes] = ..., evicted: _Optional[bytes] = ..., is_snapshot: bool = ..., cursor: _Optional[_Union[JournalCursor, _Mapping]] = ...) -> None: ...
