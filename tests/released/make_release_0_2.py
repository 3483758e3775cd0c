"""How `release-0.2/` was made. It runs only against commit 0c9c000, with its `tests/`, and is never run again:

PYTHONPATH=src:runtime/src:tests python make_release_0_2.py FOLDER

Files that later code made would prove nothing about what the release's users have stored.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

from support.deployed import served, wait_until
from support.encoder_zoo import WIDTH, hub_folder
from support.feedback import learned, predicted, state
from support.labelling import opened, true_class
from support.runs import write_csv
from support.tickets import tickets

import branchfit
import branchfit_runtime
from branchfit.cli.app import app
from branchfit.labelling.finishing import Finisher
from branchfit.labelling.labels import AddClass, RenameClass, SetLabel, Skip
from branchfit.labelling.pool import text_key

TEXTS = ["The price was too high.", "It came late, and torn!", "", "映画 🎬", "a slow story, and it was lost. " * 12]
SMALL = "head.att=[4] head.agg=[4,3] head.ngrams=60 save.report=false cache=cache"


def run(command):
    try:
        app(command.split())
    except SystemExit as ended:
        assert not ended.code, command


def answers(folder):
    model = branchfit.load(folder, device="cpu", precision="fp32")
    return {
        "labels": model.labels,
        "decided": model.predict(TEXTS),
        "probabilities": model.predict_proba(TEXTS).tolist(),
        "logits": [list(model.explain(text).logits.values()) for text in TEXTS],
        "novelty": model.novelty(TEXTS).tolist(),
        "embeddings": model.embed(TEXTS).tolist(),
        "scores": model.scores,
    }


def make_sources(scratch):
    """A plain checkpoint, and the same as a sentence-transformers model that pools its first token."""
    shutil.copytree(hub_folder(SimpleNamespace(getbasetemp=lambda: scratch), "headless"), "hub-source")
    pooling = Path(shutil.copytree("hub-source", scratch / "first-token-source"), "1_Pooling")
    pooling.mkdir()
    config = {"word_embedding_dimension": WIDTH, "pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}
    (pooling / "config.json").write_text(json.dumps(config))
    return pooling.parent


def make_models(scratch):
    first_token = make_sources(scratch)
    write_csv(Path("tickets.csv"), tickets(60))
    corrections = [*tickets(6, seed=1), *((f"{word} my account", "login") for word in ("open", "close", "find"))]
    write_csv(Path("corrections.csv"), corrections)
    run(f"fit tickets.csv --pretrained hf:hub-source --out fitted schedule=adapter schedule.adapter.lr=0.05 {SMALL}")
    head = branchfit.load("fitted")._head
    assert head.readout.selection.adapter and head.summary
    assert any("ngram" in name for name in head.readout.state_dict())
    run("update fitted corrections.csv --out updated")
    run("export fitted exported.onnx")
    run(f"fit tickets.csv --pretrained hf:{first_token} --out {scratch}/first-token schedule=head_only {SMALL}")
    shutil.copytree(scratch / "first-token/model", "first-token")


def make_project(name, task):
    """With each kind of event. The model is trained as Finish trains it, but by relative paths."""
    rows = tickets(48, seed=2)
    several = task == "multi_label"
    Path(name).mkdir()
    # The file labels its first three rows, and leaves the other cells empty.
    path = write_csv(Path(name, "texts.csv"), [*rows[:3], *((text, "") for text, _ in rows[3:])])
    with opened(path, task=task) as loop:
        keys = loop.pool.keys
        by_key = {text_key((text,)): text for text, _ in rows}
        free = [text_key((text,)) for text, _ in rows[3:]]
        loop.act("ann", AddClass(name="other", description="None of the rest"))
        for number, key in enumerate(free[:30]):
            label = true_class(by_key[key])
            cell = [[label], [label, "other"], [label], [label], []][number % 5] if several else label
            loop.act("ann", SetLabel(keys=[key], cell=cell, origin=("chosen", "random")[number % 2]))
        loop.act("bob", Skip(key=free[30]))
        loop.act("bob", Skip(key=free[31], origin="random"))
        loop.act("bob", SetLabel(keys=free[32:34], cell=["other"] if several else "other"))
        loop.act("bob", SetLabel(keys=[free[0]], cell=["quality"] if several else "quality"))
        loop.act("bob", SetLabel(keys=[free[1]], cell=None))
        loop.act("ann", RenameClass(name="delivery", to="shipping"))
        loop.act("bob", SetLabel(keys=[free[34]], cell=["billing"] if several else "billing"))
        loop.undo("bob")
        finisher = Finisher(loop, loop.file)
        finisher.start(train=False)
        wait_until(lambda: not finisher.state.running)
        assert not finisher.state.error
        labels = loop.project.labels
        expected = {
            "task": task,
            "classes": labels.classes,
            "labels": {by_key[key]: label._asdict() for key, label in labels.by_key.items()},
            "skipped": [by_key[key] for key in labels.skipped],
            "unlabelled": [by_key[key] for key in keys if key not in labels.by_key],
        }
    project = f"{name}/project"
    options = f"--classes {project}/classes.yaml --task {task} --pretrained hf:hub-source --out {project}/run"
    run(f"fit {project}/labels.jsonl {options} schedule=head_only {SMALL}")
    return expected


def make_learn_folder():
    """The model's own head with feedback, a user's head at a restored version, and a head that started from that."""
    batches = [list(map(list, zip(*tickets(6, seed), strict=True))) for seed in (3, 4, 5, 6, 7)]
    with served(Path("fitted"), learn=Path("learn").absolute()) as client:
        learned(client, "label", *batches[0], None)
        for batch in batches[1:4]:
            learned(client, "ann", *batch, "label")
        client.post("/restore", json={"head": "ann", "version": 2}).raise_for_status()
        learned(client, "bob", *batches[4], "ann")
        heads = ("label", "ann", "bob")
        return {head: {"state": state(client, head), "predictions": predicted(client, head, TEXTS)} for head in heads}


def make(scratch):
    make_models(scratch)
    projects = {name: make_project(name, task) for name, task in (("one", "single_label"), ("tags", "multi_label"))}
    models = ("fitted", "updated", "first-token", "one/project/run", "tags/project/run")
    exported = branchfit_runtime.load("exported.onnx")
    expected = {
        "texts": TEXTS,
        "models": {name: answers(name) for name in models},
        "exported": [exported.explain(text).to_dict() for text in TEXTS[:4]],
        "projects": projects,
        "learned": make_learn_folder(),
    }
    Path("expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", encoding="utf-8")
    shutil.rmtree("cache")
    for lock in Path().rglob("*.lock"):
        lock.unlink()


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir()
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as temporary:
        make(Path(temporary))
