"""The routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response

from branchfit.inference.page.widget import SCRIPT, STYLE
from branchfit.serving.http import responses
from branchfit.serving.http.access import access_checks, is_local
from branchfit.serving.http.docs import add_docs
from branchfit.serving.http.pages import sealed_page
from branchfit.serving.http.requests import PredictRequest
from branchfit.serving.http.service import Service

_REFUSALS = {404: "An unknown head", 413: "Past a limit", 422: "A malformed request", 503: "The queue is full"}
_TAKES_A_QUESTION: dict[str, Any] = {
    "responses": {code: {"model": responses.Refusal, "description": meaning} for code, meaning in _REFUSALS.items()},
    "openapi_extra": {
        "requestBody": {
            "required": True,
            "content": {"application/json": {"schema": PredictRequest.model_json_schema()}},
        }
    },
}


def create_app(service: Service, token: str | None, loopback: bool) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.folder.watched(), service.batcher.running():
            yield

    app = FastAPI(title="BranchFiT", version=version("branchfit"), openapi_url=None, lifespan=lifespan)
    guarded = APIRouter(dependencies=access_checks(token, loopback))

    @guarded.post("/predict", response_model=responses.Predictions, **_TAKES_A_QUESTION)
    async def predict(request: Request) -> Response:
        """Classify texts with one head or several."""
        return await service.respond(request, explain=False)

    @guarded.post("/explain", response_model=responses.Explanations, **_TAKES_A_QUESTION)
    async def explain(request: Request) -> Response:
        """Classify texts, and give each token's weight and its share of each logit, or of a regression's value."""
        return await service.respond(request, explain=True)

    @guarded.get("/heads", response_model=responses.HeadList)
    def heads() -> Response:
        """The heads that are loaded, and the files that were refused."""
        loaded, refused = service.folder.heads
        described = {name: head.description for name, head in loaded.items()}
        summaries = {
            name: {"task": head.task.kind, "labels": head.task.labels, "fields": head.text}
            for name, head in described.items()
        }
        return responses.json_response({"heads": summaries, "refused": refused})

    @app.get("/health")
    async def health() -> responses.Health:
        """Answers once the model is loaded. Needs no token."""
        return responses.Health()

    app.include_router(guarded)
    demo = sealed_page("branchfit.serving.http.page", "demo.html", ["demo.css"], ["demo.js"], STYLE, SCRIPT)
    app.add_api_route("/", demo, include_in_schema=False)
    add_docs(app, service.folder, lambda request: not token and (not loopback or is_local(request)))
    return app
