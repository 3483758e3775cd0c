"""A request's way from its body to its response."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

from fastapi import HTTPException, Request, Response
from starlette.requests import ClientDisconnect

from branchfit.console import log
from branchfit.errors import BranchFitError
from branchfit.inference.model import Model
from branchfit.serving.engine.batcher import Batcher
from branchfit.serving.engine.heads import HeadFolder
from branchfit.serving.engine.jobs import Rows
from branchfit.serving.engine.readers import reader_for
from branchfit.serving.http import responses
from branchfit.serving.http.limits import Limits, refuse_over
from branchfit.serving.http.requests import job_for


class Service:
    """A model, its heads, and the requests that are under way."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.folder, self.batcher = HeadFolder(model), Batcher(reader_for(model))
        self._tokenizer, self._limits = model.tokenizer, limits
        # One thread, since not every tokenizer can be shared.
        self._tokenising = ThreadPoolExecutor(1)
        self.queued_requests = self._queued_bytes = 0

    async def respond(self, request: Request, explain: bool) -> Response:
        try:
            body = await self._body(request)
            with self._place_in_queue(len(body)):
                arguments = (body, explain, self.folder.heads, self._tokenizer, self._limits)
                job = await asyncio.wrap_future(self._tokenising.submit(job_for, *arguments))
                self.batcher.submit(job)
                rows = await _unless_client_leaves(request, asyncio.wrap_future(job.result))
            if not explain:
                return responses.as_json("predictions", rows)
            if request.headers.get("accept") == "text/html":
                return await asyncio.to_thread(responses.as_html, rows)
            return await asyncio.to_thread(responses.as_json, "explanations", rows)
        except ClientDisconnect:
            return Response(status_code=499)
        except HTTPException:
            raise
        except Exception as error:
            log.error(f"a request failed: {error!r}")
            detail = "the model failed on this request: see the service's log"
            raise HTTPException(500, str(error) if isinstance(error, BranchFitError) else detail) from None

    async def _body(self, request: Request) -> bytes:
        body, most = bytearray(), self._limits.body_bytes
        refuse_over(most, int(request.headers.get("content-length", 0)), "bytes")
        try:
            async with asyncio.timeout(self._limits.body_seconds):
                async for chunk in request.stream():
                    body += chunk
                    refuse_over(most, len(body), "bytes")
        except TimeoutError:
            detail = f"the body did not arrive within {self._limits.body_seconds:g} s: send it again"
            raise HTTPException(408, detail, {"Connection": "close"}) from None
        return bytes(body)

    @contextmanager
    def _place_in_queue(self, size: int) -> Iterator[None]:
        limits = self._limits
        if self.queued_requests >= limits.queued_requests or self._queued_bytes + size > limits.queued_bytes:
            raise HTTPException(503, "the queue is full: try again shortly", {"Retry-After": "1"})
        self.queued_requests += 1
        self._queued_bytes += size
        try:
            yield
        finally:
            self.queued_requests -= 1
            self._queued_bytes -= size


async def _unless_client_leaves(request: Request, result: asyncio.Future[Rows]) -> Rows:
    """Work for a client that has given up would only lengthen the queue that it gave up on."""
    # With the body read, the only message still to come is the disconnection.
    leaving: asyncio.Future[Any] = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([result, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not result.done():
            raise ClientDisconnect
        return result.result()
    finally:
        leaving.cancel()
        result.cancel()
