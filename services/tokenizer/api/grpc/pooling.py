"""The messages of Embed, Rerank and Score, to jobs and from their results."""

from collections.abc import Sequence

from kvrelay.services.tokenizer import limits
from kvrelay.services.tokenizer.api.grpc.requests import optional
from kvrelay.services.tokenizer.pooling.jobs import (
    EmbedJob,
    Pooled,
    ScoreJob,
    Side,
    Truncation,
    best_first,
    check_top_n,
)
from kvrelay.shared.errors import invalid
from kvrelay.v1 import inference_pb2 as pb


def embed_job(request: pb.EmbedRequest) -> EmbedJob:
    limits.check_batch(request.inputs, "inputs")
    inputs: list[str | Sequence[int]] = []
    for item in request.inputs:
        if (text := item.text) and item.token_ids:  # Each read of a string field makes a copy of it.
            raise invalid("an input has both text and token_ids", "inputs")
        inputs.append(item.token_ids or text)
    if (side := request.truncation_side) not in ("", *Side):
        raise invalid("truncation_side must be left or right", "truncation_side")
    return EmbedJob(
        inputs=inputs,
        param="inputs",
        model=request.model,
        dimensions=optional(request, "dimensions"),
        prompt_name=optional(request, "prompt_name"),
        input_type=request.input_type,
        cache_salt=request.cache_salt,
        truncation=Truncation(
            is_allowed=optional(request, "truncate"),
            max_tokens=optional(request, "truncate_prompt_tokens"),
            side=Side(side) if side else None,
        ),
    )


def rerank_job(request: pb.RerankRequest) -> ScoreJob:
    check_top_n(request.top_n)
    return _pair_job(request, [request.query], "query")


def score_job(request: pb.ScoreRequest) -> ScoreJob:
    limits.check_batch(request.queries, "queries")
    return _pair_job(request, request.queries[:], "queries")


def rerank_reply(pooled: Pooled, top_n: int) -> pb.RerankResponse:
    results = [pb.RerankResult(index=index, relevance_score=score) for index, score in best_first(pooled.values, top_n)]
    return pb.RerankResponse(results=results, prompt_tokens=pooled.num_tokens, system_fingerprint=pooled.fingerprint)


def score_reply(pooled: Pooled) -> pb.ScoreResponse:
    return pb.ScoreResponse(
        scores=pooled.values.tolist(), prompt_tokens=pooled.num_tokens, system_fingerprint=pooled.fingerprint
    )


def _pair_job(request: pb.RerankRequest | pb.ScoreRequest, queries: list[str], query_param: str) -> ScoreJob:
    limits.check_batch(request.documents, "documents")
    options = request.options
    return ScoreJob(
        queries=queries,
        documents=request.documents[:],
        query_param=query_param,
        document_param="documents",
        model=options.model,
        instruction=optional(options, "instruction"),
        max_tokens_per_doc=optional(options, "max_tokens_per_doc"),
        use_activation=optional(options, "use_activation", True),
        cache_salt=options.cache_salt,
        truncation=Truncation(
            is_allowed=optional(options, "truncate"), max_tokens=optional(options, "truncate_prompt_tokens")
        ),
    )
