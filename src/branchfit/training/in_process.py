"""Train a classifier for a caller in Python: one process, and no run folder."""

import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from branchfit.cache import cache_folder, using
from branchfit.core.context import Context
from branchfit.distributed.ranks import Ranks
from branchfit.distributed.stop_signal import StopSignal
from branchfit.features.compute import Compute
from branchfit.nn.randomness import global_generators_kept
from branchfit.run.folder import RunFolder
from branchfit.run.stop import Stop, Stopped
from branchfit.settings.values import settings_from
from branchfit.tasks.base import Metrics
from branchfit.text.tokenizer import Document
from branchfit.tracking.tracker import Tracker
from branchfit.training.engine.loop import fit
from branchfit.training.modules import module_of
from branchfit.training.setup import set_up

LABEL = "label"


def _train_model(values: Mapping[str, Any], device: str, folder: Path) -> Metrics:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        settings = settings_from({"trainer.validations": 1, **values, "out": scratch})
        stack.enter_context(using(cache_folder(settings.cache), settings.cache_limit_gb))
        context = Context(settings, Ranks(), Compute.choose(device, settings.trainer.precision))
        stack.enter_context(global_generators_kept(context.compute.device))
        stage, run, stop_signal = set_up(context).stage(), RunFolder(settings, {}), StopSignal(context.ranks, None)
        try:
            history = fit(module_of(stage), run, stop_signal, Tracker())
        except Stopped as stopped:
            raise (
                KeyboardInterrupt if stopped.reason is Stop.INTERRUPT else SystemExit(stopped.reason.exit_code)
            ) from None
        stage.calibrate()
        stage.save(folder)
        return stage.score(folder, history).metrics


def train_on_rows(
    fields: Sequence[str],
    rows: Iterable[tuple[Document, object]],
    values: Mapping[str, Any],
    device: str,
    folder: Path,
) -> Metrics:
    """Each row is a document and its label, as a file would hold it, and `values` are settings by their dotted keys.

    The model is written into `folder`. Gives its scores.
    """
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch) / "rows.jsonl"
        with path.open("w", encoding="utf-8") as file:
            for document, cell in rows:
                print(json.dumps({**dict(zip(fields, document, strict=True)), LABEL: cell}), file=file)
        return _train_model({**values, "data.train": path, "data.text": fields}, device, folder)
