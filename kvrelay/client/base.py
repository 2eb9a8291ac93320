"""What the blocking client and the asyncio client share: their arguments, their channel and their stubs."""

import abc
from typing import Generic, TypeVar

import grpc

from kvrelay.client.settings import ClientSettings
from kvrelay.shared.rpc.channel import Dialer
from kvrelay.v1.adapters_pb2_grpc import AdapterServiceStub
from kvrelay.v1.admin_pb2_grpc import AdminServiceStub
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub

ChannelT = TypeVar("ChannelT", grpc.Channel, grpc.aio.Channel)


class BaseClient(abc.ABC, Generic[ChannelT]):
    """Owns one channel to a front door. A subclass opens its kind of channel, makes the calls, and closes it."""

    def __init__(
        self,
        address: str = ClientSettings.address,
        *,
        api_key: str | None = None,
        timeout: float | None = None,
        tls: bool = False,
        tls_ca: str | None = None,
        tls_cert: str | None = None,
        tls_key: str | None = None,
    ) -> None:
        """`tls` trusts the system's authorities; `tls_ca`, `tls_cert` and `tls_key` are PEM files, and imply it.

        `timeout` is each call's deadline in seconds, from its start to its last message.
        """
        dialer = ClientSettings(api_key=api_key, tls=tls, tls_ca=tls_ca, tls_cert=tls_cert, tls_key=tls_key).dialer()
        self._address = address
        self._channel: ChannelT = self._open_channel(dialer)
        self._stub = InferenceServiceStub(self._channel)
        self._adapters = AdapterServiceStub(self._channel)
        self._admin = AdminServiceStub(self._channel)
        self._call_options = {"metadata": dialer.metadata, "timeout": timeout}

    @abc.abstractmethod
    def _open_channel(self, dialer: Dialer) -> ChannelT: ...
