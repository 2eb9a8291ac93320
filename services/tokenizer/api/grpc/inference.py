"""InferenceService: protobuf in, jobs through the pipeline, protobuf out."""

from kvrelay import __version__
from kvrelay.services.tokenizer.api.grpc import pooling
from kvrelay.services.tokenizer.api.grpc.calls import Call, Reply, rpc
from kvrelay.services.tokenizer.api.grpc.replies import delta_message, encode_answer, encode_delta, encode_embeddings
from kvrelay.services.tokenizer.api.grpc.requests import RequestReader, batch_jobs, tokenize_job
from kvrelay.services.tokenizer.auth import Audience
from kvrelay.services.tokenizer.pooling.pooler import Pooler
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.services.tokenizer.requests.prompts import detokenize, tokenize
from kvrelay.services.tokenizer.steps import run_step, run_steps
from kvrelay.shared.errors import invalid
from kvrelay.shared.rpc.wire import sources_to_wire
from kvrelay.v1 import inference_pb2 as pb


class InferenceServicer:
    """Serves the RPCs. Its methods run on the event loop, and hand whatever grows with a request to steps.py."""

    def __init__(self, pipeline: Pipeline, pooler: Pooler) -> None:
        self._pipeline = pipeline
        self._pooler = pooler
        self._model = pipeline.model
        self._token_bytes = pipeline.model.vocabulary.token_bytes

    @rpc(Audience.TENANT)
    async def Generate(self, request: pb.GenerateRequest, call: Call) -> None:
        caller = call.caller(request.request_id)
        async with self._pipeline.admit(caller) as run:
            await run.start([await call.convert(lambda: RequestReader().job(request))], streamed=True)
            await call.announce(caller)
            while run.num_open:
                choice, delta = await run.next()
                if delta.logprobs or delta.prompt_logprobs or delta.hidden_states or delta.prompt_hidden_states:
                    await call.write(await run_steps(encode_delta(choice, delta, self._token_bytes)))
                else:
                    await call.write(delta_message(choice, delta))

    @rpc(Audience.TENANT)
    async def Complete(self, request: pb.CompleteRequest, call: Call) -> Reply:
        caller = call.caller(request.request.request_id)
        async with self._pipeline.admit(caller) as run:
            await run.start([await call.convert(lambda: RequestReader().job(request.request))], streamed=False)
            await call.announce(caller)
            (answer,) = [answer async for answer in run.answers()]
            return await run_steps(encode_answer(pb.CompleteResponse(), answer, self._token_bytes))

    @rpc(Audience.TENANT)
    async def CompleteBatch(self, request: pb.CompleteBatchRequest, call: Call) -> None:
        caller = call.caller(request.request_id)
        async with self._pipeline.admit(caller) as run:
            await run.start(await run_steps(batch_jobs(request, call.size)), streamed=False)
            await call.announce(caller)
            async for answer in run.answers():
                first_choice, _ = answer[0]
                envelope = pb.CompleteBatchResponse(index=first_choice.place)
                await call.write(await run_steps(encode_answer(envelope, answer, self._token_bytes)))

    @rpc(Audience.TENANT)
    async def Abort(self, request: pb.AbortRequest, call: Call) -> Reply:
        if not request.request_id:
            raise invalid("request_id is empty", "request_id")
        return pb.AbortResponse(aborted=self._pipeline.abort(call.caller(request.request_id)))

    @rpc(Audience.TENANT)
    async def Embed(self, request: pb.EmbedRequest, call: Call) -> Reply:
        caller = call.caller(request.request_id)
        async with self._pipeline.admit(caller) as run:
            pooled = await self._pooler.embed(run, await call.convert(lambda: pooling.embed_job(request)))
            await call.announce(caller)
            return await run_steps(encode_embeddings(pooled.values, pooled.num_tokens, pooled.fingerprint))

    @rpc(Audience.TENANT)
    async def Rerank(self, request: pb.RerankRequest, call: Call) -> Reply:
        caller = call.caller(request.options.request_id)
        async with self._pipeline.admit(caller) as run:
            pooled = await self._pooler.score(run, await call.convert(lambda: pooling.rerank_job(request)))
            await call.announce(caller)
            return pooling.rerank_reply(pooled, request.top_n)

    @rpc(Audience.TENANT)
    async def Score(self, request: pb.ScoreRequest, call: Call) -> Reply:
        caller = call.caller(request.options.request_id)
        async with self._pipeline.admit(caller) as run:
            pooled = await self._pooler.score(run, await call.convert(lambda: pooling.score_job(request)))
            await call.announce(caller)
            return pooling.score_reply(pooled)

    @rpc(Audience.TENANT)
    async def LookUpCache(self, request: pb.LookUpCacheRequest, call: Call) -> Reply:
        caller = call.caller(request.request.request_id)
        async with self._pipeline.admit(caller) as run:
            sources = await run.look_up(await call.convert(lambda: RequestReader().job(request.request)))
            await call.announce(caller)
        return pb.LookUpCacheResponse(
            prompt_tokens=sources.cached + sources.computed,
            cached_tokens=sources.cached,
            sources=sources_to_wire(sources),
        )

    @rpc(Audience.TENANT)
    async def Tokenize(self, request: pb.TokenizeRequest, call: Call) -> Reply:
        job = await call.convert(lambda: tokenize_job(request))
        token_ids = await tokenize(self._pipeline.named(job.model).model, job, call.caller("").tenant)
        return await run_step(len(token_ids), lambda: pb.TokenizeResponse(token_ids=token_ids))

    @rpc(Audience.TENANT)
    async def Detokenize(self, request: pb.DetokenizeRequest, call: Call) -> Reply:
        text = await detokenize(
            self._pipeline.named(request.model).model, request.model, request.token_ids, "token_ids"
        )
        return await call.convert(lambda: pb.DetokenizeResponse(text=text))

    @rpc(Audience.TENANT)
    async def GetModelInfo(self, request: pb.GetModelInfoRequest, call: Call) -> Reply:
        return pb.GetModelInfoResponse(
            model=self._model.name,
            max_model_len=self._pipeline.max_len,
            vocab_size=self._model.vocab_size,
            eos_token_ids=sorted(self._model.eos_ids),
            has_chat_template=self._model.template is not None,
            adapters=self._model.names()[1:],
            version=__version__,
            aliases=self._model.aliases,
            models=[
                pb.ServedModel(
                    name=each.model.name, task=each.model.task_name, max_model_len=each.max_len, ready=each.fleet.ready
                )
                for each in self._pipeline.deployments
            ],
            takes_images=self._model.images.is_on,
        )
