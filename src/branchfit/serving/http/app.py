"""The routes."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Annotated

from fastapi import Depends, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, PlainTextResponse

from branchfit.inference.page.widget import SCRIPT, STYLE
from branchfit.serving.http import responses
from branchfit.serving.http.access import is_local, rights_check
from branchfit.serving.http.docs import add_docs
from branchfit.serving.http.feedback import feedback_routes, routes_turned_off
from branchfit.serving.http.pages import sealed_page
from branchfit.serving.http.requests import ExplainRequest, PredictRequest, body_of, default_for
from branchfit.serving.http.service import Service
from branchfit.serving.tokens import Rights, TokenFile

_REFUSALS = responses.refusals(
    {404: "An unknown head", 413: "Past a limit", 422: "A malformed request", 503: "The queue is full"}
)
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"


def create_app(service: Service, token: str | None, loopback: bool, users: TokenFile | None = None) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with service.running():
            yield

    app = FastAPI(title="BranchFiT", version=version("branchfit"), openapi_url=None, lifespan=lifespan)
    app.add_middleware(service.metrics.timing)
    is_open = not token and not users
    owner_token = service.learned.store.owner_token() if service.learned and is_open else None
    check = rights_check(token, users, loopback, owner_token)
    given = Depends(check)

    @app.exception_handler(RequestValidationError)
    async def no_head_named(request: Request, error: RequestValidationError) -> Response:
        return JSONResponse({"detail": "the address names no head: add ?head=NAME"}, 422)

    @app.post(
        "/predict", response_model=responses.Predictions, responses=_REFUSALS, openapi_extra=body_of(PredictRequest)
    )
    async def predict(request: Request, rights: Annotated[Rights, given]) -> Response:
        """Classify texts with one head or several."""
        return await service.respond(request, rights, explain=False)

    @app.post(
        "/explain", response_model=responses.Explanations, responses=_REFUSALS, openapi_extra=body_of(ExplainRequest)
    )
    async def explain(request: Request, rights: Annotated[Rights, given]) -> Response:
        """Classify texts, and give each token's weight and its share of each logit, or of a regression's value."""
        return await service.respond(request, rights, explain=True)

    @app.get("/heads", response_model=responses.HeadList)
    def heads(rights: Annotated[Rights, given]) -> Response:
        """The heads that are loaded, and the files that were refused."""
        found = service.heads
        described = {name: head.description for name, head in found.loaded.items() if rights.may_use(name)}
        summaries = {
            name: {"task": head.task.kind, "labels": head.task.labels, "fields": head.text}
            for name, head in described.items()
        }
        refused = {name: reason for name, reason in found.refused.items() if rights.may_use(name)}
        return responses.json_response({"heads": summaries, "refused": refused, "default": default_for(rights, found)})

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics(rights: Annotated[Rights, given]) -> Response:
        """Requests, latency, the queue and what the heads answer, in Prometheus's format."""
        return Response(service.metrics.text(rights, service.heads.loaded), media_type=_PROMETHEUS)

    @app.get("/health")
    async def health() -> responses.Health:
        """Answers once the model is loaded. Needs no token."""
        return responses.Health()

    if service.learned:
        app.include_router(feedback_routes(service, service.learned, check, loopback))
    else:
        app.include_router(routes_turned_off())
    demo = sealed_page("branchfit.serving.http.page", "demo.html", ["demo.css"], ["demo.js"], STYLE, SCRIPT)
    app.add_api_route("/", demo, include_in_schema=False)
    add_docs(app, lambda request: service.heads if is_open and (not loopback or is_local(request)) else None)
    return app
