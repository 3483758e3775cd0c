"""The OpenAPI description and its page. Every address in them is relative, so they work under a proxy's prefix."""

from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

from branchfit.serving.engine.heads import Heads
from branchfit.serving.http.responses import json_response

_ASSETS = "static-offline-docs"
_TEXT, _NEW_HEAD = "A wonderful film.", "example"


def add_docs(app: FastAPI, listable: Callable[[Request], Heads | None]) -> None:
    """The description needs no token, so its example names a head only to those who could list them."""
    app.servers = [{"url": "."}]
    app.mount(f"/{_ASSETS}", StaticFiles(packages=[("fastapi_offline", "static")]))

    @app.get("/openapi.json", include_in_schema=False)
    def description(request: Request) -> Response:
        described = deepcopy(app.openapi())
        for path, example in _examples(listable(request)).items():
            if path in described["paths"]:
                described["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"] = example
        return json_response(described)

    @app.get("/docs", include_in_schema=False)
    def page() -> Response:
        return get_swagger_ui_html(
            openapi_url="openapi.json",
            title=f"{app.title} API",
            swagger_js_url=f"{_ASSETS}/swagger-ui-bundle.js",
            swagger_css_url=f"{_ASSETS}/swagger-ui.css",
            swagger_favicon_url=f"{_ASSETS}/favicon.png",
        )


def _examples(heads: Heads | None) -> dict[str, dict[str, Any]]:
    """Requests that the heads now loaded will answer. Feedback goes to a new head, so that trying it harms none."""
    name, texts, labels = "a name from GET /heads", list[Any]([_TEXT]), list[Any](["a label from GET /heads"])
    if heads and heads.loaded:
        name = heads.default if heads.default and heads.default in heads.loaded else next(iter(heads.loaded))
        fields, task = heads.loaded[name].description.text, heads.loaded[name].description.task
        texts = [dict.fromkeys(fields, _TEXT) if len(fields) > 1 else _TEXT]
        labels = task.decide(torch.zeros(1, len(task.labels)))
    question = {"texts": texts, "heads": [name]}
    return {
        "/predict": question,
        "/explain": question,
        "/feedback": {"head": _NEW_HEAD, "base": name, "texts": texts, "labels": labels},
        "/restore": {"head": _NEW_HEAD, "version": 0},
    }
