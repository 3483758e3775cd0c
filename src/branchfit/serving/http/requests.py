"""The body of a request, checked and turned into a job."""

import json
from typing import Any

from fastapi import HTTPException
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from branchfit.errors import BranchFitError
from branchfit.inference.texts import as_document
from branchfit.serving.engine.heads import Heads
from branchfit.serving.engine.jobs import Job
from branchfit.serving.http.limits import Limits, refuse_over
from branchfit.spec import first_problem
from branchfit.store.head import SavedHead
from branchfit.text.tokenizer import Document, Tokenizer

_FORM = 'send {"texts": ["…"], "heads": ["…"]} as UTF-8 JSON'


class PredictRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    # `as_document` checks the texts, since only it knows the heads' fields.
    texts: list[Any] = Field(
        description="Strings or, for heads trained on several text columns, objects of those fields.",
        json_schema_extra={"items": {"anyOf": [{"type": "string"}, {"type": "object"}]}},
    )
    heads: list[str] | None = Field(
        None, min_length=1, fail_fast=True, description="Names from /heads. May be left out when only one is loaded."
    )


def job_for(body: bytes, explain: bool, available: Heads, tokenizer: Tokenizer, limits: Limits) -> Job:
    request = _parsed(body)
    refuse_over(limits.texts, len(request.texts), "texts")
    heads = _chosen(request.heads, available)
    documents = _documents(request.texts, heads)
    encoded = tokenizer.encode(documents) if documents else []
    tokens, labels = sum(map(len, encoded)), sum(len(head.description.task.labels) for head in heads.values())
    refuse_over(limits.text_tokens, max(map(len, encoded), default=0), "tokens in one text")
    refuse_over(limits.head_tokens, tokens * len(heads), "tokens × heads")
    if not explain:
        refuse_over(limits.scores, len(documents) * labels, "texts × labels")
        return Job(heads, documents, encoded)
    refuse_over(limits.scores, tokens * labels, "tokens × labels to explain")
    return Job(heads, documents, encoded, [tokenizer.spans(document) for document in documents])


def _parsed(body: bytes) -> PredictRequest:
    try:
        # Pydantic's own parser refuses half an emoji, which JavaScript leaves when it cuts a text short.
        value = json.loads(body)
    except (ValueError, RecursionError) as error:
        raise HTTPException(422, f"the body is not JSON ({str(error)[:100]}): {_FORM}") from None
    if not isinstance(value, dict):
        raise HTTPException(422, f"the body is not a JSON object: {_FORM}")
    try:
        return PredictRequest.model_validate(value)
    except ValidationError as error:
        raise HTTPException(422, f"{first_problem(error)[:200]}: {_FORM}") from None


def _chosen(names: list[str] | None, available: Heads) -> dict[str, SavedHead]:
    loaded, refused = available
    if names is None:
        if len(loaded) > 1:
            raise HTTPException(422, f'{len(loaded):,} heads are loaded: name some from GET /heads in "heads"')
        if not loaded:
            raise HTTPException(404, "no head is loaded: copy one into the model's heads/, and see GET /heads")
        return dict(loaded)
    for name in names:
        if name not in loaded:
            raise HTTPException(404, f"no head {name[:300]!r} is loaded: {refused.get(name, 'see GET /heads')}")
    return {name: loaded[name] for name in names}


def _documents(texts: list[Any], heads: dict[str, SavedHead]) -> list[Document]:
    try:
        first, *others = (
            [as_document(text, fields, f"text {index}") for index, text in enumerate(texts)]
            for fields in {head.description.text for head in heads.values()}
        )
    except BranchFitError as error:
        raise HTTPException(422, str(error)) from None
    if any(other != first for other in others):
        raise HTTPException(422, "these heads read different fields of a text: ask for them in separate requests")
    return first
