"""Write the files that every later release must open. Rewrite it for what a new format adds, and run it once:

PYTHONPATH=tests python tests/released/make.py
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

from support.encoder_zoo import pretrained
from support.runs import sample_rows, train, write_csv

import branchfit
from branchfit.cli.app import app
from branchfit.data.labelled import Labelled
from branchfit.inference.updating import Update
from branchfit.run.stop import Stop, Stopped
from branchfit.store.head import head_path, save_head
from branchfit.store.tensors import FORMAT
from branchfit.training.engine.callback import RunCallback

TEXTS = ["A warm and funny film.", "I never want to see it again!", "", "映画 🎬"]
SMALL = [
    "experiment=auto",
    "schedule=adapter",
    "data.train=rows.csv",
    "head.att=[4]",
    "head.agg=[4,3]",
    "head.ngrams=40",
]
HEADS = {
    "label": ["schedule.adapter.lr=0.05"],
    "tags": ["task=multi_label", "schedule=head_only", "layers=mix"],
    "length": ["task=regression", "layers.index=2"],
}
UNFINISHED = {"unfinished-adapter": [*SMALL, "pretrained=hub"]}


def outputs(model):
    """Each head's decision, logits and any novelty, for each text."""
    heads = {name: branchfit.load(model, name, "cpu", "fp32") for name in branchfit.load(model).heads}
    return {
        name: {
            "decided": head.predict(TEXTS),
            "logits": [list(head.explain(text).logits.values()) for text in TEXTS],
            "novelty": head.novelty(TEXTS).tolist() if head._head.summary else [],
        }
        for name, head in heads.items()
    }


def stop_after_one_step(callback, *arguments, start_phase=RunCallback.on_train_start):
    start_phase(callback, *arguments)
    callback._stop_signal.ask(Stop.TIME_LIMIT)


def make(scratch):
    """What format 2 adds: hybrid heads, adapters, summaries, updated heads, and their export."""
    rows = [(text, label, f"{label};{n % 3}", len(text)) for n, (text, label) in enumerate(sample_rows()[:40])]
    write_csv(Path("rows.csv"), rows, ("text", *HEADS))
    hub = pretrained(SimpleNamespace(getbasetemp=lambda: scratch), "headless")
    for name, arguments in HEADS.items():
        run = train(scratch / name, f"pretrained={hub}", *SMALL, f"data.label={name}", *arguments)
        shutil.copytree(run / "model", "hub", dirs_exist_ok=True)
    model = branchfit.load("hub", "label", "cpu", "fp32")
    corrections = Labelled([(text,) for text in TEXTS], ["neg", "pos", "none", "none"])
    save_head(head_path(Path("hub"), "updated"), Update(model._model, model._head, corrections, ngrams=True).new)
    with suppress(SystemExit):
        app(["export", "hub", "exported.onnx", "--head", "label"])
    expected = {"models": {"hub": outputs("hub")}, "runs": {}}
    for name, arguments in UNFINISHED.items():
        with suppress(Stopped), patch.object(RunCallback, "on_train_start", stop_after_one_step):
            train(name, *arguments, "cache=null")
        Path(name, ".lock").unlink(missing_ok=True)
        finished = train(shutil.copytree(name, scratch / name), *arguments)
        expected["runs"][name] = json.loads((finished / "metrics.json").read_bytes())["validation/loss"]
    Path("expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", encoding="utf-8")


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / f"format-{FORMAT}"
    folder.mkdir()
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as temporary:
        make(Path(temporary))
