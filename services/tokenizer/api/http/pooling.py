"""The routes that embed, rerank and score, and their bodies."""

import base64
import time
from typing import Any, ClassVar, Literal

from aiohttp import web
from pydantic import Field

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.api.http.fields import Body, Items, JsonObject, Prompts, Strings, is_single_prompt
from kvrelay.services.tokenizer.api.http.json_io import body_size, caller_of, convert, read_body, send_json
from kvrelay.services.tokenizer.api.http.long_json import LazyArray
from kvrelay.services.tokenizer.api.http.openapi import Route
from kvrelay.services.tokenizer.auth import Access, Audience
from kvrelay.services.tokenizer.pooling.jobs import (
    EmbedJob,
    Pooled,
    ScoreJob,
    Side,
    Truncation,
    best_first,
    check_top_n,
)
from kvrelay.services.tokenizer.pooling.pooler import Pooler
from kvrelay.services.tokenizer.requests.pipeline import Pipeline
from kvrelay.shared.errors import invalid

_NUMBERS_PER_SIZE = 4  # Writing this many numbers is a step of size 1.
_RESULT_SIZE = 4  # This is the size of a step that writes one score.
_ITEMS_AT_ONCE = 16
# vLLM has had three pairs of names for the two lists of /v1/score.
_SCORE_FIELDS = (("text_1", "text_2"), ("queries", "documents"), ("data_1", "data_2"))


class PoolingBody(Body):
    """Holds the fields that all these bodies have."""

    labels = ("user",)

    model: str = ""
    cache_salt: str = ""
    truncate_prompt_tokens: int | None = Field(None, description="Cut each input to this length. -1 is the limit.")


class EmbeddingBody(PoolingBody):
    """Returns a vector for each input."""

    neutral = {"embed_dtype": ("float32",), "normalize": (), "use_activation": ()}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, description="Keep this many leading dimensions, before normalizing.")
    prompt_name: str | None = Field(None, description="One of the model's prompts, to put ahead of each text.")
    input_type: str = Field("", description="`query` or `document`: takes the model's prompt for it, if it has one.")
    add_special_tokens: bool = True
    truncate: bool | Literal["NONE", "START", "END"] | None = Field(None, description="Whether to cut long inputs.")
    truncation_side: Literal["left", "right"] | None = Field(None, description="The end that is cut off.")

    def to_job(self) -> EmbedJob:
        inputs: Any = self.input
        truncation = Truncation(
            is_allowed=_is_allowed(self.truncate),
            max_tokens=self.truncate_prompt_tokens,
            side=self._side(),
        )
        return EmbedJob(
            inputs=[inputs] if is_single_prompt(inputs) else inputs,
            param="input",
            model=self.model,
            dimensions=self.dimensions,
            prompt_name=self.prompt_name,
            input_type=self.input_type,
            add_special_tokens=self.add_special_tokens,
            cache_salt=self.cache_salt,
            truncation=truncation,
        )

    def _side(self) -> Side | None:
        """The end to cut off. Cohere's clients name it in `truncate`."""
        if self.truncation_side:
            return Side(self.truncation_side)
        if self.truncate == "START":
            return Side.LEFT
        return Side.RIGHT if self.truncate == "END" else None


class PairBody(PoolingBody):
    """Holds the fields that reranking and scoring have in common."""

    neutral: ClassVar[dict[str, tuple[Any, ...]]] = {
        "truncation_side": ("right",),
        "rank_fields": ([], ["text"]),
        "max_chunks_per_doc": (1,),
    }

    instruction: str | None = Field(None, description="The task, for a reranker that takes one.")
    truncate: bool | Literal["NONE", "END"] | None = Field(None, description="Whether to cut long pairs.")
    max_tokens_per_doc: int | None = Field(None, description="Cut each document to this length first.")
    use_activation: bool = Field(True, description="False gives logits, without the model's sigmoid.")

    def _job(self, queries: list[str], documents: list[str], params: tuple[str, str]) -> ScoreJob:
        return ScoreJob(
            queries=queries,
            documents=documents,
            query_param=params[0],
            document_param=params[1],
            model=self.model,
            instruction=self.instruction,
            max_tokens_per_doc=self.max_tokens_per_doc,
            use_activation=self.use_activation,
            cache_salt=self.cache_salt,
            truncation=Truncation(is_allowed=_is_allowed(self.truncate), max_tokens=self.truncate_prompt_tokens),
        )


class RerankBody(PairBody):
    """Orders documents by their relevance to a query, the best first."""

    query: str
    documents: Items[str | JsonObject] = Field(description='Texts, or objects such as {"text": "..."}.')
    top_n: int = Field(0, description="Return only this many. 0 is all.")
    return_documents: bool = True

    def to_job(self) -> ScoreJob:
        check_top_n(self.top_n)
        limits.check_batch(self.documents, "documents")
        texts = []
        for place, document in enumerate(self.documents):
            text = document if isinstance(document, str) else document.get("text")
            if not isinstance(text, str):
                raise invalid(f"documents[{place}].text is required, as a string", f"documents[{place}].text")
            texts.append(text)
        return self._job([self.query], texts, ("query", "documents"))


class ScoreBody(PairBody):
    """Scores one query with each document, or each query with the document at its place."""

    text_1: str | Strings | None = Field(None, description="The query, or one for each document.")
    text_2: str | Strings | None = Field(None, description="The documents.")
    queries: str | Strings | None = Field(None, description="With documents, in place of text_1 and text_2.")
    documents: str | Strings | None = None
    data_1: str | Strings | None = Field(None, description="With data_2, in place of text_1 and text_2.")
    data_2: str | Strings | None = None

    def to_job(self) -> ScoreJob:
        given = tuple(name for names in _SCORE_FIELDS for name in names if name in self.model_fields_set)
        for names in _SCORE_FIELDS:
            if names == given:
                queries, documents = (_as_list(getattr(self, name)) for name in names)
                return self._job(queries, documents, names)
        raise invalid("give text_1 and text_2, or queries and documents, or data_1 and data_2", "text_1")


def _is_allowed(truncate: bool | str | None) -> bool | None:
    return None if truncate is None else truncate not in (False, "NONE")


def _as_list(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts


class PoolingApi:
    """Serves these routes. Its handlers run on the event loop, and hand whatever grows with a request to steps.py."""

    def __init__(self, pipeline: Pipeline, pooler: Pooler, access: Access) -> None:
        self._pipeline = pipeline
        self._pooler = pooler
        self._access = access

    def routes(self) -> list[Route]:
        """The further paths are those that clients of Cohere, Jina and vLLM call."""
        return [
            Route("/v1/embeddings", Audience.TENANT, self.embeddings, EmbeddingBody),
            Route("/v1/rerank", Audience.TENANT, self.rerank, RerankBody),
            Route("/v2/rerank", Audience.TENANT, self.rerank, RerankBody),
            Route("/rerank", Audience.TENANT, self.rerank, RerankBody),
            Route("/v1/score", Audience.TENANT, self.score, ScoreBody),
            Route("/score", Audience.TENANT, self.score, ScoreBody),
        ]

    async def embeddings(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, EmbeddingBody)
        async with self._pipeline.admit(caller_of(request, self._access)) as run:
            pooled = await self._pooler.embed(run, body.to_job())
        vectors = pooled.values
        rows = (base64.b64encode(row).decode() for row in vectors) if body.encoding_format == "base64" else vectors
        data = ({"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows))
        content = {"object": "list", **_common_fields(body, pooled), "data": LazyArray(data, batch=_ITEMS_AT_ONCE)}
        return await send_json(request, content, vectors.size // _NUMBERS_PER_SIZE)

    async def rerank(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, RerankBody)
        caller = caller_of(request, self._access)
        async with self._pipeline.admit(caller) as run:
            job = await convert(request, body.to_job)
            pooled = await self._pooler.score(run, job)
        best = best_first(pooled.values, body.top_n)
        results = (
            {"index": index, "relevance_score": score}
            | ({"document": {"text": job.documents[index]}} if body.return_documents else {})
            for index, score in best
        )
        content = {"id": f"rerank-{caller.request_id}", **_common_fields(body, pooled)}
        content["results"] = LazyArray(results, batch=_ITEMS_AT_ONCE)
        size = len(best) * _RESULT_SIZE + (body_size(request) if body.return_documents else 0)
        return await send_json(request, content, size)

    async def score(self, request: web.Request) -> web.StreamResponse:
        body = await read_body(request, ScoreBody)
        caller = caller_of(request, self._access)
        async with self._pipeline.admit(caller) as run:
            pooled = await self._pooler.score(run, body.to_job())
        data = [{"object": "score", "index": place, "score": each} for place, each in enumerate(pooled.values.tolist())]
        content = {"id": f"score-{caller.request_id}", "object": "list", "created": int(time.time())}
        return await send_json(
            request, content | _common_fields(body, pooled) | {"data": data}, len(data) * _RESULT_SIZE
        )


def _common_fields(body: PoolingBody, pooled: Pooled) -> dict[str, Any]:
    usage = {"prompt_tokens": pooled.num_tokens, "total_tokens": pooled.num_tokens}
    return {"model": body.model or pooled.model, "system_fingerprint": pooled.fingerprint, "usage": usage}
