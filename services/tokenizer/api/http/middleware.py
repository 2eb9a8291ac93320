"""What every HTTP response goes through: it gets its request's id, and an error becomes a status and a JSON body."""

import copy

from aiohttp import web
from aiohttp.typedefs import Handler

from kvrelay.services.tokenizer.api.http.anthropic_clients import anthropic_error_body, is_from_anthropic_client
from kvrelay.services.tokenizer.api.http.json_io import (
    error_body,
    ignored_of,
    internal_error,
    json_response,
    request_id,
    status_of,
)
from kvrelay.services.tokenizer.ignored import HEADER
from kvrelay.services.tokenizer.limits import MAX_BODY_BYTES
from kvrelay.services.tokenizer.requests.pipeline import checked_request_id
from kvrelay.shared.errors import Code, RequestError, invalid


@web.middleware
async def render_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    headers = {}
    try:
        request_id.set(checked_request_id(request.headers.get("X-Request-Id")))
        return await handler(request)
    except RequestError as error:
        # The copy has no traceback, which would make a cycle with this frame.
        failure, status = copy.copy(error), status_of(error)
    except web.HTTPRequestEntityTooLarge:
        failure, status = invalid(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB"), 413
    except web.HTTPClientError as error:
        code = Code.NOT_FOUND if error.status == 404 else Code.INVALID_ARGUMENT
        failure, status = RequestError(code, f"{request.method} {request.path[:200]}: {error.reason}"), error.status
        headers = {"Allow": error.headers["Allow"]} if "Allow" in error.headers else {}
    except ConnectionError:
        failure, status = RequestError(Code.CANCELLED, "the connection was lost"), 499
    except Exception:
        failure, status = internal_error(request), 500
    if is_from_anthropic_client(request):
        response = json_response(anthropic_error_body(failure, status, request_id.get()), status)
    else:
        response = json_response(error_body(failure), status)
    response.headers.update(headers)
    if status == 401:
        response.headers["WWW-Authenticate"] = "Bearer"
    elif status in (429, 503):
        response.headers["Retry-After"] = str(failure.retry_after or 1)
    return response


async def add_headers(request: web.Request, response: web.StreamResponse) -> None:
    if request_id.get():
        response.headers["X-Request-Id"] = request_id.get()
        if is_from_anthropic_client(request):
            response.headers["Request-Id"] = request_id.get()
    if names := ignored_of(request).header():
        response.headers[HEADER] = names
