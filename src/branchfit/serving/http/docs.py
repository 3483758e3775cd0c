"""The OpenAPI description and its page. Every address in them is relative, so they work under a proxy's prefix."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.staticfiles import StaticFiles

from branchfit.serving.engine.heads import HeadFolder
from branchfit.serving.http.responses import json_response
from branchfit.store.head import SavedHead

_ASSETS = "static-offline-docs"
_TEXT = "A wonderful film."


def add_docs(app: FastAPI, folder: HeadFolder, may_list_heads: Callable[[Request], bool]) -> None:
    """The description needs no token, so its example names a head only to those who could list them."""
    app.servers = [{"url": "."}]
    app.mount(f"/{_ASSETS}", StaticFiles(packages=[("fastapi_offline", "static")]))

    @app.get("/openapi.json", include_in_schema=False)
    def description(request: Request) -> Response:
        described = deepcopy(app.openapi())
        example = _example(folder.heads.loaded, may_list_heads(request))
        for path in ("/predict", "/explain"):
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


def _example(heads: Mapping[str, SavedHead], named: bool) -> dict[str, Any]:
    """A request that the heads now loaded will answer."""
    if not (heads and named):
        return {"texts": [_TEXT]} | ({"heads": ["a name from GET /heads"]} if len(heads) > 1 else {})
    name, head = next(iter(heads.items()))
    fields = head.description.text
    return {"texts": [dict.fromkeys(fields, _TEXT) if len(fields) > 1 else _TEXT], "heads": [name]}
