"""Requests to kvrelay's gRPC front door."""

import json
import time

import grpc

from kvrelay.bench.sampling import ENDLESS_SCHEMA
from kvrelay.bench.settings import BenchSettings
from kvrelay.bench.target import TIERS, ReportedUsage, Result, ServedModel, TargetError
from kvrelay.bench.workloads import Request
from kvrelay.v1 import inference_pb2 as pb
from kvrelay.v1.inference_pb2_grpc import InferenceServiceStub


class GrpcTarget:
    """A `Target` that owns one channel. Create and use it on one event loop."""

    def __init__(self, settings: BenchSettings) -> None:
        dialer = settings.dialer()
        self._metadata = dialer.metadata
        self._channel = dialer.aio_channel(settings.address)
        # The generated stub would serialize each request while it is being timed, so this call takes bytes.
        self._generate = self._channel.unary_stream(
            "/kvrelay.v1.InferenceService/Generate", response_deserializer=pb.GenerateResponse.FromString
        )

    async def describe(self) -> ServedModel:
        stub = InferenceServiceStub(self._channel)
        try:
            info = await stub.GetModelInfo(pb.GetModelInfoRequest(), metadata=self._metadata, timeout=30)
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        return ServedModel(info.model, info.vocab_size, info.max_model_len, tuple(info.adapters))

    def encode(self, request: Request) -> bytes:
        options = request.options
        sampling = pb.Sampling(
            max_tokens=request.output_tokens,
            temperature=request.temperature,
            top_p=options.top_p,
            top_k=0,
            ignore_eos=True,
            repetition_penalty=options.repetition_penalty,
            logprobs=options.logprobs,
            constraint=pb.Constraint(json_schema=json.dumps(ENDLESS_SCHEMA)) if options.json_schema else None,
        )
        message = pb.GenerateRequest(token_ids=request.prompt.tolist(), sampling=sampling, model=request.model)
        return message.SerializeToString()

    async def stream(self, payload: bytes, result: Result) -> ReportedUsage | None:
        call = self._generate(payload, metadata=self._metadata)
        message = pb.GenerateResponse()
        try:
            async for message in call:
                if count := len(message.token_ids):
                    result.times.append(time.monotonic())
                    result.counts.append(count)
        except grpc.aio.AioRpcError as error:
            raise _failure(error) from None
        finally:
            call.cancel()
        if not message.HasField("usage"):
            raise TargetError("the stream ended without its last message")
        result.cached_tokens = message.usage.cached_tokens
        result.sources = {tier: getattr(message.usage.sources, tier) for tier in TIERS}
        return ReportedUsage(message.usage.prompt_tokens, message.usage.completion_tokens)

    async def aclose(self) -> None:
        await self._channel.close()


def _failure(error: grpc.aio.AioRpcError) -> TargetError:
    return TargetError(f"{error.code().name}: {error.details()}")
