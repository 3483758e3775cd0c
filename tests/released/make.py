"""Write the files that every later release must open. Run it once for a new format, and never for an old one:

PYTHONPATH=tests python tests/released/make.py
"""

import json
import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from support.runs import sample_rows, train, write_csv

import branchfit
from branchfit.run.stop import Stopped
from branchfit.store.tensors import FORMAT

TEXTS = ["A warm and funny film.", "I never want to see it again!", "", "映画 🎬"]
SMALL = ["encoder.embedding=8", "encoder.hidden=8", "encoder.layers=2", "tokenizer.vocab_size=330"]
ROWS = ["data.train=rows.csv", "data.folds=null", "schedule.batch_size=8"]
LM = ["stage=pretrain", *SMALL, *ROWS, "schedule.window=20"]
HEADS = {
    "label": ["head.att=[4]", "head.agg=[4,3]"],
    "rare": ["head=concat", "head.hidden=4", "layers=mix"],
    "tags": ["task=multi_label", "head=self_attention_small", "head.hidden=4", "layers=cells"],
    "length": ["task=regression", "head=dot_product", "layers=concat"],
}
UNFINISHED = {"unfinished-lm": [*LM, "direction=both"], "unfinished-head": ["pretrained=lstm", *ROWS, *HEADS["label"]]}


def outputs(model):
    """Each head's decision and logits for each text."""
    heads = {name: branchfit.load(model, name, "cpu", "fp32") for name in branchfit.load(model).heads}
    return {
        name: {"decided": head.predict(TEXTS), "logits": [list(head.explain(text).logits.values()) for text in TEXTS]}
        for name, head in heads.items()
    }


def make(scratch):
    rows = [
        (text, label, n % 5 == 0, f"{label};{n % 3}", len(text)) for n, (text, label) in enumerate(sample_rows()[:40])
    ]
    write_csv(Path("rows.csv"), rows, ("text", *HEADS))
    forward = train(scratch / "forward", *LM)
    backward = train(scratch / "backward", *LM, "direction=backward", f"tokenizer.path={forward}")
    models = {
        "pair": [f"pretrained=[{forward},{backward}]", *HEADS["label"]],
        "bilstm": ["encoder=bilstm", *SMALL, *HEADS["label"]],
    }
    for name, arguments in models.items():
        shutil.copytree(train(scratch / name, *ROWS, *arguments) / "model", name)
    for name, arguments in HEADS.items():
        run = train(scratch / name, f"pretrained={forward}", *ROWS, f"data.label={name}", *arguments)
        shutil.copytree(run / "model", "lstm", dirs_exist_ok=True)
    expected = {"models": {name: outputs(name) for name in (*models, "lstm")}, "runs": {}}
    for name, arguments in UNFINISHED.items():
        with suppress(Stopped):
            train(name, *arguments, "trainer.max_time=0.001", "cache=null")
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
