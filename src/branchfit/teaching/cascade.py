"""`predict --teacher`: the model answers every text, and the teacher then those that the model is least sure of."""

import heapq
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from pydantic import ValidationError

from branchfit.cache import usual_cache_folder
from branchfit.console import log, progress
from branchfit.data.readers.rows import Row, repeat_key
from branchfit.errors import BranchFitError
from branchfit.inference.answers import Prediction, keep_highest
from branchfit.labelling.embedding import Embedder
from branchfit.run.resuming import stored_settings
from branchfit.store.head import SavedHead
from branchfit.store.tensors import DamagedFileError
from branchfit.tasks.cell import Cell
from branchfit.tasks.multi_label import MultiLabel
from branchfit.teaching.prompt import PROMPT_FILE, Prompt
from branchfit.teaching.teacher import Request, Teacher
from branchfit.text.tokenizer import Document

DEFAULT_SHARE = 0.1
# A text whose decision leads by this much probability is not worth a request, whatever the budget.
SURE_MARGIN = 0.9

Predicted = Iterable[tuple[Row, Prediction]]


def cascade(
    request: Request, model: str, heads: Mapping[str, SavedHead], predicted: Predicted, top: int | None, device: str
) -> Predicted:
    """The predictions, each with its `source`. They wait in a temporary file, so memory holds only their margins."""
    prompt = _prompt_of(model, heads, request.instructions)
    with Teacher.open(request, usual_cache_folder()) as teacher, TemporaryFile() as spool:
        margins: dict[int, float] = {}
        rows = 0
        for row, prediction in predicted:
            pickle.dump((row, prediction), spool)
            rows += 1
            if _is_unsure(row, prediction):
                margins[repeat_key(row.document)] = margin_of(prediction)
        budget = request.budget or math.ceil(DEFAULT_SHARE * rows)
        chosen = set(heapq.nsmallest(budget, margins, key=margins.__getitem__))
        documents: dict[int, Document] = {}
        for row, _ in _replayed(spool, rows):
            if repeat_key(row.document) in chosen:
                documents.setdefault(repeat_key(row.document), row.document)
        answers = _ask(teacher, prompt, documents, device)
        answered = 0
        for row, prediction in _replayed(spool, rows):
            cell = answers.get(repeat_key(row.document)) if _is_unsure(row, prediction) else None
            answered += cell is not None
            if top is not None:
                keep_highest(prediction, top)
            if cell is not None:
                prediction[prompt.answer_key] = cell
            yield row, prediction | {"source": "model" if cell is None else "teacher"}
    log.info(f"The teacher answered {answered:,} of {rows:,} rows, which are model-labelled")


def _prompt_of(model: str, heads: Mapping[str, SavedHead], instructions: str | None) -> Prompt:
    """That of the run's own teacher, if it had one. The classes are the head's, which an update may have added to."""
    if len(heads) > 1:
        raise BranchFitError("--teacher answers for one head: name it with --head")
    [description] = [head.description for head in heads.values()]
    if not description.task.has_classes:
        raise BranchFitError("--teacher chooses among classes, and this model predicts a number: leave it out")
    run = Path(model).expanduser()
    run = run.parent if run.name == "model" and not (run / "model").is_dir() else run
    settings = stored_settings(run)
    descriptions = (settings.data.classes if settings else None) or {}
    classes = {name: descriptions.get(name, "") for name in sorted(description.task.labels)}
    prompt = Prompt(classes=classes, fields=description.text, is_multi_label=isinstance(description.task, MultiLabel))
    if settings and settings.data.labelled_by and (run / PROMPT_FILE).is_file():
        try:
            prompt = Prompt.model_validate_json((run / PROMPT_FILE).read_bytes())
        except ValidationError:
            raise DamagedFileError(run / PROMPT_FILE) from None
    instructions = prompt.instructions if instructions is None else instructions
    return prompt.model_copy(update={"classes": classes, "instructions": instructions})


def _is_unsure(row: Row, prediction: Prediction) -> bool:
    """Under `--min-accuracy`, the rows that need no review are promised as the model answers them."""
    has_text = any(map(str.strip, row.document))
    return has_text and bool(prediction.get("review", margin_of(prediction) < SURE_MARGIN))


def margin_of(prediction: Prediction) -> float:
    """From 0 to 1: how far the model is from another decision."""
    if prediction.get("unread"):
        return 0
    probabilities: dict[str, float] = prediction["probabilities"]
    if "labels" in prediction:
        return min(2 * p - 1 if name in prediction["labels"] else 1 - 2 * p for name, p in probabilities.items())
    rival = max((p for name, p in probabilities.items() if name != prediction["label"]), default=0)
    return probabilities.get(prediction["label"], 0) - rival


def _ask(teacher: Teacher, prompt: Prompt, documents: Mapping[int, Document], device: str) -> dict[int, Cell]:
    if not documents:
        return {}
    embedder = Embedder(prompt.encoder, [], device) if prompt.examples else None
    questions = prompt.questions(list(documents.values()), embedder)
    new = teacher.count_new(questions)
    teacher.announce(f"{new:,} texts{prompt.remark_on_examples}", new, questions)
    with progress("Asking the teacher", new) as advance:
        answers = teacher.ask(questions, prompt.parse, advance)
    teacher.report_failures(answers, is_needed=False)
    return {key: answer.value for key, answer in zip(documents, answers, strict=True) if not answer.failure}


def _replayed(spool: IO[bytes], rows: int) -> Iterator[tuple[Row, Prediction]]:
    spool.seek(0)
    return (pickle.load(spool) for _ in range(rows))
