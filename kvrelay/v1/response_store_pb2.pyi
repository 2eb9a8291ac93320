from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ResponseStatus(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RESPONSE_STATUS_UNSPECIFIED: _ClassVar[ResponseStatus]
    RESPONSE_STATUS_QUEUED: _ClassVar[ResponseStatus]
    RESPONSE_STATUS_IN_PROGRESS: _ClassVar[ResponseStatus]
    RESPONSE_STATUS_COMPLETED: _ClassVar[ResponseStatus]
    RESPONSE_STATUS_INCOMPLETE: _ClassVar[ResponseStatus]
    RESPONSE_STATUS_FAILED: _ClassVar[ResponseStatus]
    RESPONSE_STATUS_CANCELLED: _ClassVar[ResponseStatus]
    RESPONSE_STATUS_ABANDONED: _ClassVar[ResponseStatus]
RESPONSE_STATUS_UNSPECIFIED: ResponseStatus
RESPONSE_STATUS_QUEUED: ResponseStatus
RESPONSE_STATUS_IN_PROGRESS: ResponseStatus
RESPONSE_STATUS_COMPLETED: ResponseStatus
RESPONSE_STATUS_INCOMPLETE: ResponseStatus
RESPONSE_STATUS_FAILED: ResponseStatus
RESPONSE_STATUS_CANCELLED: ResponseStatus
RESPONSE_STATUS_ABANDONED: ResponseStatus

class ResponseName(_message.Message):
    __slots__ = ("tenant", "id")
    TENANT_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    tenant: str
    id: str
    def __init__(self, tenant: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class ResponseContent(_message.Message):
    __slots__ = ("settings", "outcome", "input", "output", "events")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    INPUT_FIELD_NUMBER: _ClassVar[int]
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    settings: bytes
    outcome: bytes
    input: _containers.RepeatedScalarFieldContainer[bytes]
    output: _containers.RepeatedScalarFieldContainer[bytes]
    events: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, settings: _Optional[bytes] = ..., outcome: _Optional[bytes] = ..., input: _Optional[_Iterable[bytes]] = ..., output: _Optional[_Iterable[bytes]] = ..., events: _Optional[_Iterable[bytes]] = ...) -> None: ...

class PutResponseRequest(_message.Message):
    __slots__ = ("name", "status", "content", "lease_seconds")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    name: ResponseName
    status: ResponseStatus
    content: ResponseContent
    lease_seconds: float
    def __init__(self, name: _Optional[_Union[ResponseName, _Mapping]] = ..., status: _Optional[_Union[ResponseStatus, str]] = ..., content: _Optional[_Union[ResponseContent, _Mapping]] = ..., lease_seconds: _Optional[float] = ...) -> None: ...

class PutResponseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class UpdateResponseRequest(_message.Message):
    __slots__ = ("name", "status", "content", "lease_seconds", "first_event")
    NAME_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    FIRST_EVENT_FIELD_NUMBER: _ClassVar[int]
    name: ResponseName
    status: ResponseStatus
    content: ResponseContent
    lease_seconds: float
    first_event: int
    def __init__(self, name: _Optional[_Union[ResponseName, _Mapping]] = ..., status: _Optional[_Union[ResponseStatus, str]] = ..., content: _Optional[_Union[ResponseContent, _Mapping]] = ..., lease_seconds: _Optional[float] = ..., first_event: _Optional[int] = ...) -> None: ...

class UpdateResponseResponse(_message.Message):
    __slots__ = ("status",)
    STATUS_FIELD_NUMBER: _ClassVar[int]
    status: ResponseStatus
    def __init__(self, status: _Optional[_Union[ResponseStatus, str]] = ...) -> None: ...

class GetResponseRequest(_message.Message):
    __slots__ = ("name", "with_fields", "with_input", "with_output", "first_event")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WITH_FIELDS_FIELD_NUMBER: _ClassVar[int]
    WITH_INPUT_FIELD_NUMBER: _ClassVar[int]
    WITH_OUTPUT_FIELD_NUMBER: _ClassVar[int]
    FIRST_EVENT_FIELD_NUMBER: _ClassVar[int]
    name: ResponseName
    with_fields: bool
    with_input: bool
    with_output: bool
    first_event: int
    def __init__(self, name: _Optional[_Union[ResponseName, _Mapping]] = ..., with_fields: bool = ..., with_input: bool = ..., with_output: bool = ..., first_event: _Optional[int] = ...) -> None: ...

class GetResponseResponse(_message.Message):
    __slots__ = ("status", "content", "is_background", "num_events")
    STATUS_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    IS_BACKGROUND_FIELD_NUMBER: _ClassVar[int]
    NUM_EVENTS_FIELD_NUMBER: _ClassVar[int]
    status: ResponseStatus
    content: ResponseContent
    is_background: bool
    num_events: int
    def __init__(self, status: _Optional[_Union[ResponseStatus, str]] = ..., content: _Optional[_Union[ResponseContent, _Mapping]] = ..., is_background: bool = ..., num_events: _Optional[int] = ...) -> None: ...

class CancelResponseRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: ResponseName
    def __init__(self, name: _Optional[_Union[ResponseName, _Mapping]] = ...) -> None: ...

class CancelResponseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DeleteResponseRequest(_message.Message):
    __slots__ = ("name",)
    NAME_FIELD_NUMBER: _ClassVar[int]
    name: ResponseName
    def __init__(self, name: _Optional[_Union[ResponseName, _Mapping]] = ...) -> None: ...

class DeleteResponseResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
