"""`fit --teacher`: the rounds, then an ordinary fit on the teacher's answers, a person's labels and the other texts."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

from branchfit.cache import usual_cache_folder
from branchfit.data.inputs import Inputs
from branchfit.data.labelled import MODEL_LABELLED, ORIGIN, labelled
from branchfit.distributed.placement import launched_ranks
from branchfit.errors import BranchFitError
from branchfit.files import digest, write_json, write_text
from branchfit.labelling.embedding import Embedder
from branchfit.labelling.encoded import EncodedPool
from branchfit.labelling.pool import Pool, TextFile
from branchfit.reports.teaching import FIGURES_FILE
from branchfit.run.folder import OUTPUTS, RunFolder
from branchfit.run.identity import identity
from branchfit.run.predictions import FILE_NAME as PREDICTIONS
from branchfit.run.resuming import stored_settings
from branchfit.settings.refusals import checked_settings
from branchfit.settings.run import Settings
from branchfit.tasks.cell import Cell
from branchfit.tasks.multi_label import MultiLabel
from branchfit.teaching.agreement import compare
from branchfit.teaching.prompt import PROMPT_FILE
from branchfit.teaching.rounds import TEXTS_TO_CHOOSE_FROM, Lesson, Rounds, named_classes
from branchfit.teaching.teacher import Request, Teacher
from branchfit.text.tokenizer import Document
from branchfit.training.fit_run import fit_in_folder

LABELS_FILE = Path("teacher", "labels.jsonl")
TEST_FILE = Path("teacher", "test.jsonl")
COMMAND_FILE = Path("teacher", "command.sha256")


def fit_with_teacher(request: Request, device: str, settings: Settings) -> RunFolder | None:
    """`data.labelled_by` names the teacher. Whatever can be refused is refused before the first request."""
    _refuse_other_settings(settings)
    data = settings.data
    inputs = Inputs(data, ["train", "unlabelled", "exclude", "test"])
    test = labelled(inputs.table("test", settings.task)[0] if inputs.has("test") else [])
    file = TextFile(str(data.train), data.read_options, data.text, data.label, settings.task.kind)
    pool = _read_pool(file, inputs)
    classes = named_classes(pool, data.classes or {})
    command = digest(identity(settings), settings.pretrained, inputs.fingerprints, request.budget, request.instructions)
    folder = _free_folder(settings, command)

    with Teacher.open(request, usual_cache_folder()) as teacher:
        texts = EncodedPool(pool, Embedder(str(settings.pretrained), pool.documents, device), file.task)
        rounds = Rounds(texts, classes, data.text, request.instructions or "", request.budget)
        lesson = rounds.ask(teacher)
    _refuse_one_answer(lesson)

    student = _student_settings(settings, folder, classes, has_test=bool(test))
    columns = (*data.text, *student.data.label)
    rows = sorted({*lesson.given, *lesson.answers, *range(min(texts.encoded, TEXTS_TO_CHOOSE_FROM))})
    write_text(folder / COMMAND_FILE, command)
    write_text(folder / PROMPT_FILE, rounds.prompt.model_dump_json(indent=2))
    _write_lines(folder / LABELS_FILE, (_training_line(pool, lesson, row, columns) for row in rows))
    if test:
        _write_lines(folder / TEST_FILE, map(partial(_line, columns), test.documents, test.cells))
    run = fit_in_folder(student)
    if run:
        write_json(folder / FIGURES_FILE, compare(lesson, _held_out_guesses(folder, rows)))
    return run


def _student_settings(settings: Settings, folder: Path, classes: dict[str, str], has_test: bool) -> Settings:
    """For the files that are written here, which need none of the options by which the user's were read."""
    # The folder is free, or holds this command's own run, which may have had fewer answers.
    values: dict[str, Any] = settings.model_dump(mode="json") | {"out": str(folder), "overwrite": True}
    values["data"] |= dict.fromkeys(["unlabelled", "exclude", "sheet", "format", "columns"])
    values["data"] |= {
        "train": str(folder / LABELS_FILE),
        "test": str(folder / TEST_FILE) if has_test else None,
        "label": ["label"] if settings.data.label[1:] else settings.data.label,
        "classes": classes,
        "encoding": "utf-8",
    }
    if isinstance(settings.task, MultiLabel):
        values["task"]["blank"] = "unlabelled"
    return checked_settings(values)


def _refuse_other_settings(settings: Settings) -> None:
    if settings.trains_language_model or not settings.task.has_classes or not settings.pretrained:
        raise BranchFitError("--teacher gives classes to a classifier: use --task single_label or multi_label")
    for key in ("group", "validation", "sample"):
        if getattr(settings.data, key):
            raise BranchFitError(f"--teacher chooses the rows of one head by itself: leave out data.{key}")
    if isinstance(settings.task, MultiLabel) and settings.task.blank == "no_label":
        raise BranchFitError(
            "--teacher asks about the rows with a blank label: write [] where no class applies, and leave out --blank"
        )
    if launched_ranks(settings.trainer):
        raise BranchFitError("every rank would ask the teacher: start this command once, without srun or torchrun")


def _read_pool(file: TextFile, inputs: Inputs) -> Pool:
    """With the texts of `--unlabelled`, and without those of `data.exclude`."""
    pool = Pool.read(file)
    pool.given = pool.given_as(inputs.settings.classes or ())
    if not inputs.has("unlabelled") and not inputs.has("exclude"):
        return pool
    kept = (document for document in pool.documents if not inputs.excludes(document))
    return Pool.of(enumerate(chain(kept, inputs.documents("unlabelled"))), pool.given)


def _free_folder(settings: Settings, command: str) -> Path:
    """The run's. Its identity depends on the answers, so it is known here by the command that asks for them."""
    folder = Path(settings.out or f"runs/classifier-{command[:10]}").expanduser()
    if folder.is_file():
        raise BranchFitError(f"--out {folder} is a file: name a folder")
    is_ours = False
    with suppress(OSError):
        is_ours = (folder / COMMAND_FILE).read_bytes() == command.encode()
    stored = stored_settings(folder)
    if stored and stored.data.labelled_by != settings.data.labelled_by:
        is_ours = False
    is_taken = any((folder / name).exists() for name in (*OUTPUTS, "run.json", LABELS_FILE))
    if is_taken and not is_ours and not settings.overwrite:
        raise BranchFitError(
            f"{folder} holds a run with other settings or data: choose another --out, or add overwrite=true. "
            "The teacher's answers are kept either way"
        )
    return folder


def _refuse_one_answer(lesson: Lesson) -> None:
    cells = [*lesson.taught.values(), *lesson.given.values()]
    if len(set(map(str, cells))) == 1:
        raise BranchFitError(
            f"the teacher answered {cells[0]!r} for all {len(lesson.answers):,} texts, which teaches nothing: "
            "describe the classes in a file for --classes, raise --budget, or use a stronger model"
        )


def _training_line(pool: Pool, lesson: Lesson, row: int, columns: Sequence[str]) -> dict[str, Any]:
    """A doubted answer stands only under `teacher_answer`, so that `fit` takes its text as unlabelled."""
    origin = "file" if row in lesson.given else MODEL_LABELLED if row in lesson.taught else None
    marks = {ORIGIN: origin, "teacher_answer": lesson.answers.get(row)}
    return marks | _line(columns, pool.documents[row], lesson.given.get(row, lesson.taught.get(row)))


def _line(columns: Sequence[str], document: Document, cell: Cell | None) -> dict[str, Any]:
    return dict(zip(columns, [*document, cell], strict=True))


def _write_lines(path: Path, lines: Iterator[dict[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines))


def _held_out_guesses(folder: Path, rows: list[int]) -> dict[int, Cell]:
    """The student's, each by a fold that did not learn the row."""
    path = folder / PREDICTIONS
    lines = map(json.loads, path.read_bytes().splitlines()) if path.is_file() else ()
    return {rows[line["row"]]: line["predicted"] for line in lines}
