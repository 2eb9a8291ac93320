"""/openapi.json, and /docs, a page made from it that loads nothing from elsewhere."""

import asyncio
import functools
import re
from dataclasses import dataclass
from http import HTTPMethod
from typing import Any

import jinja2
from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kvrelay import __version__
from kvrelay.services.tokenizer.api.http.json_io import json_response
from kvrelay.services.tokenizer.auth import Access, Audience

_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8"><title>kvrelay API</title>
<style>body{font:15px/1.5 system-ui;max-width:64rem;margin:2rem auto;padding:0 1rem}table{border-collapse:collapse}
td,th{text-align:left;padding:.15rem 1.5rem .15rem 0;border-bottom:1px solid #8884;vertical-align:top}</style>
{% macro kind(s) %}{% if "$ref" in s %}{% set name = s["$ref"].split("/")[-1] %}<a href="#{{ name }}">{{ name }}</a>
{%- elif "anyOf" in s %}{% for each in s.anyOf if each.type != "null" %}{{ " | " if not loop.first }}{{ kind(each) }}
{%- endfor %}{% elif "enum" in s or "const" in s %}{{ (s.enum or [s.const]) | map("tojson") | join(" | ") }}
{%- elif s.type == "array" %}[{{ kind(s["items"]) }}]{% else %}{{ s.type }}{% endif %}{% endmacro %}
<h1>kvrelay {{ info.version }}</h1><p>{{ info.description }} <a href="openapi.json">openapi.json</a></p>
<table>{% for path, methods in paths.items() %}{% for method, call in methods.items() %}
<tr><td><code>{{ method | upper }} {{ path }}</code><td>{{ call.summary }}
<td>{% if call.requestBody %}{{ kind(call.requestBody.content["application/json"].schema) }}{% endif %}
{% endfor %}{% endfor %}</table>
{% for name, schema in components.schemas.items() %}<h2 id="{{ name }}">{{ name }}</h2>
<table><tr><th>field<th>type<th>default<th>{% for field, s in schema.properties.items() %}
<tr><td><code>{{ field }}</code><td>{{ kind(s) }}
<td>{{ "required" if field in schema.required else s.default | tojson if s.get("default") is not none }}
<td>{{ s.description }}{% endfor %}</table>{% endfor %}"""


@dataclass(frozen=True)
class Route:
    """One method of one path. The docstring of the body, or else of the handler, describes it."""

    path: str
    audience: Audience
    handler: Handler
    body: type[BaseModel] | None = None
    method: HTTPMethod | None = None  # By default it is a POST of `body`, or without one a GET.
    query: type[BaseModel] | None = None  # Its fields are the parameters in the URL.

    @property
    def verb(self) -> str:
        return self.method or (HTTPMethod.POST if self.body else HTTPMethod.GET)


def add_documented_routes(app: web.Application, access: Access, routes: list[Route]) -> None:
    @functools.cache
    def document() -> dict[str, Any]:
        return _document(routes)

    @functools.cache
    def page() -> str:
        return jinja2.Environment(autoescape=True).from_string(_PAGE).render(document())

    async def serve_document(_: web.Request) -> web.Response:
        return json_response(await asyncio.to_thread(document))

    async def serve_page(_: web.Request) -> web.Response:
        return web.Response(text=await asyncio.to_thread(page), content_type="text/html")

    for route in routes:
        added = app.router.add_route(route.verb, route.path, route.handler)
        access.declare_route(added, route.audience)
    for path, handler in {"/openapi.json": serve_document, "/docs": serve_page}.items():
        for method in ("GET", "HEAD"):
            access.declare_route(app.router.add_route(method, path, handler), Audience.TENANT)


def _document(routes: list[Route]) -> dict[str, Any]:
    references, schemas = models_json_schema(
        [(route.body, "validation") for route in routes if route.body], ref_template="#/components/schemas/{model}"
    )
    paths: dict[str, dict[str, Any]] = {}
    for route in routes:
        path = re.sub(r":[^}]*", "", route.path)
        call: dict[str, Any] = {
            "summary": (route.body or route.handler).__doc__,
            "parameters": [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"\{(\w+)\}", path)
            ],
            "responses": {
                "200": {"description": "JSON, or server-sent events if `stream` is set."},
                "default": {"description": 'An error: {"error": {"message", "type", "param", "code"}}.'},
            },
        }
        if route.body:
            content = {"application/json": {"schema": references[route.body, "validation"]}}
            call["requestBody"] = {"required": True, "content": content}
        if route.query:
            fields = route.query.model_json_schema()["properties"]
            call["parameters"] += [{"name": name, "in": "query", "schema": schema} for name, schema in fields.items()]
        paths.setdefault(path, {})[route.verb.lower()] = call
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": __version__, "description": "An OpenAI-compatible API."},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
        "security": [{"key": []}, {}],
    }
