"""The routes of a service that learns."""

import asyncio
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from branchfit.console import log
from branchfit.data.labelled import as_model_spells
from branchfit.errors import BranchFitError, listing
from branchfit.inference.updating import MOST_CORRECTIONS
from branchfit.serving.http import responses
from branchfit.serving.http.access import RightsCheck, same_site_check
from branchfit.serving.http.limits import Rate, refuse_over
from branchfit.serving.http.requests import Texts, body_of, documents_for, parsed
from branchfit.serving.http.service import Service, failures_told
from branchfit.serving.learning.heads import ConflictError, LearnedHeads, NotFoundError, TokenNeededError
from branchfit.serving.learning.store import OWNER_TOKEN, Correction, StorageError
from branchfit.serving.tokens import Rights
from branchfit.store.head import check_head_name
from branchfit.tasks.base import Task
from branchfit.tasks.cell import Cell, as_value

_STATUSES = {NotFoundError: 404, ConflictError: 409, StorageError: 507}
_REFUSALS = {403: "Not this client's to change", 404: "An unknown head or version", 422: "A malformed request"}
_SEND_TOKEN = f"send the header Authorization: Bearer TOKEN, with the token in the learn folder's {OWNER_TOKEN}"


class Feedback(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head: str = Field(min_length=1, description="The head that is to learn.")
    texts: Texts = Field(min_length=1)
    labels: list[Any] = Field(description="For each text: a label, a list of labels or a number, as the head gives.")
    base: str | None = Field(None, min_length=1, description="If the head is new, the one that it starts from.")
    redefine: list[str] = Field([], description="Classes that now mean something else, as these texts show.")


class Restoration(BaseModel):
    model_config = ConfigDict(extra="forbid")

    head: str
    version: int = Field(strict=True, description="From GET /feedback. 0 is the base.")


def feedback_routes(service: Service, heads: LearnedHeads, rights_check: RightsCheck, loopback: bool) -> APIRouter:
    router = APIRouter(dependencies=[Depends(same_site_check)], responses=responses.refusals(_REFUSALS))
    limits, rate = service.limits, Rate(service.limits.feedback_a_minute)
    given = Depends(rights_check)

    async def in_thread(work: Callable[..., Any], *arguments: object) -> Any:
        try:
            return await asyncio.to_thread(work, *arguments)
        except TokenNeededError as error:
            raise HTTPException(403, f"{error}, or {_SEND_TOKEN}") from None
        except (NotFoundError, ConflictError, StorageError) as error:
            if isinstance(error, StorageError):
                log.error(str(error))
            raise HTTPException(_STATUSES[type(error)], heads.without_paths(error)) from None

    @router.post(
        "/feedback",
        response_model=responses.Learning,
        responses=responses.refusals({409: "At odds with the head", 413: "Past a limit", 429: "Past the rate"}),
        openapi_extra=body_of(Feedback),
    )
    async def teach(request: Request, rights: Annotated[Rights, given]) -> Response:
        """Store corrections. The head learns them in the background."""
        if not loopback:
            _require_token(rights, "teaching a service that other machines can reach")
        with failures_told():
            body = await service.body(request)
            with service.place_in_queue(len(body)):
                form = '{"head": "…", "texts": ["…"], "labels": ["…"]}'
                feedback = await asyncio.to_thread(parsed, body, Feedback, form)
                _check(feedback, rights, min(limits.feedback_texts, MOST_CORRECTIONS))
                start = await in_thread(heads.start, feedback.head, feedback.base, rights)
                cells = await asyncio.to_thread(_cells, feedback.labels, start.description.task)
                redefine = await asyncio.to_thread(_redefined, feedback.redefine, start.description.task)
                documents = documents_for(feedback.texts, [start])
                longest = max(sum(map(len, document)) for document in documents)
                refuse_over(limits.feedback_text_characters, longest, "characters in one text of feedback")
                if blank := [at for at, document in enumerate(documents) if not "".join(document).strip()]:
                    raise HTTPException(422, f"text {blank[0]} is blank, and can teach nothing: leave it out")
                tokens = await service.tokenising(service.tokenizer.encode, documents)
                refuse_over(limits.feedback_text_tokens, max(map(len, tokens)), "tokens in one text of feedback")
                corrections = list(map(Correction, documents, tokens, cells))
                # Not by head, since a client can make up new names.
                with rate.spending((rights.has_token, rights.user), len(corrections)):
                    status = await in_thread(heads.teach, feedback.head, feedback.base, rights, corrections, redefine)
            return responses.json_response(status)

    @router.get("/feedback", response_model=responses.Learning)
    async def status(head: str, rights: Annotated[Rights, given]) -> Response:
        """How far a head has learned, and the versions that are kept."""
        _require_own(head, rights)
        return responses.json_response(await in_thread(heads.status, head))

    @router.delete("/feedback")
    async def delete(head: str, rights: Annotated[Rights, given]) -> responses.Deleted:
        """Delete a head's feedback and all its versions. A head that was started from another is then gone."""
        _require_token(rights, "deleting a head")
        _require_own(head, rights)
        await in_thread(heads.delete, head)
        service.metrics.forget(head)
        return responses.Deleted(deleted=head)

    @router.post("/restore", response_model=responses.Learning, openapi_extra=body_of(Restoration))
    async def restore(request: Request, rights: Annotated[Rights, given]) -> Response:
        """Put a kept version in service, and set aside the feedback that came after it."""
        _require_token(rights, "restoring a version")
        with failures_told():
            asked = parsed(await service.body(request), Restoration, '{"head": "…", "version": 1}')
            _require_own(asked.head, rights)
            return responses.json_response(await in_thread(heads.restore, asked.head, asked.version))

    return router


def routes_turned_off() -> APIRouter:
    def refuse() -> None:
        raise HTTPException(404, "this service does not learn: start it with --learn DIR")

    router = APIRouter(include_in_schema=False)
    router.add_api_route("/feedback", refuse, methods=["GET", "POST", "DELETE"])
    router.add_api_route("/restore", refuse, methods=["POST"])
    return router


def _require_token(rights: Rights, action: str) -> None:
    if not rights.has_token:
        raise HTTPException(403, f"{action} takes a token: {_SEND_TOKEN}")


def _require_own(name: str, rights: Rights) -> None:
    """The same whether the head exists or not."""
    if not rights.owns(name):
        fix = f"use {listing(rights.heads)}" if rights.heads else "ask for a token with heads of its own"
        raise HTTPException(403, f"the head {name[:300]!r} is not this token's own: {fix}")


def _check(feedback: Feedback, rights: Rights, most_texts: int) -> None:
    _require_own(feedback.head, rights)
    if feedback.base and not rights.may_use(feedback.base):
        raise HTTPException(403, f"this token may not start from {feedback.base[:300]!r}: see GET /heads")
    try:
        for name in filter(None, (feedback.head, feedback.base)):
            check_head_name(name)
    except BranchFitError as error:
        raise HTTPException(422, str(error)) from None
    refuse_over(most_texts, len(feedback.texts), "texts of feedback")
    if (texts := len(feedback.texts)) != (labels := len(feedback.labels)):
        raise HTTPException(422, f"there are {texts:,} texts and {labels:,} labels: give one label for each text")


def _redefined(names: list[str], task: Task) -> set[str]:
    if names and not task.has_classes:
        raise HTTPException(422, 'a regression has no classes: leave "redefine" out')
    if unknown := set(names) - set(task.labels):
        raise HTTPException(
            422, f"redefine names {min(unknown)[:60]!r}, which is unknown: use {listing(task.labels, 20)}"
        )
    return set(names)


def _cells(labels: list[Any], task: Task) -> list[Cell]:
    cells, known = [], {*task.labels}
    for index, label in enumerate(labels):
        try:
            cell = None if label is None else task.cell({"label": as_model_spells([as_value(label)], task)[0]})
        except BranchFitError as error:
            raise HTTPException(422, f"label {index}: {error}") from None
        except RecursionError:
            cell = None
        if cell is None:
            raise HTTPException(422, f"label {index} is empty or no label: give one, or leave its text out")
        if unknown := [name for name in task.classes(cell) if name not in known]:
            raise HTTPException(422, f"label {index}, {unknown[0][:60]!r}, is unknown: use {listing(task.labels, 20)}")
        if isinstance(cell, list) and len({*cell}) < len(cell) and {*cell} <= {"0", "1"}:
            raise HTTPException(422, f"label {index} holds a 0 or 1 for each class: list the classes that apply")
        cells.append(sorted({*cell}) if isinstance(cell, list) else cell)
    return cells
