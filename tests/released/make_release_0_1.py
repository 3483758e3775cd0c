"""How `release-0.1/` was made. It runs only against commit 209e0ce, and is never run again:

PYTHONPATH=src:tests python tests/released/make_release_0_1.py

Files that later code made would prove nothing about what the release's users have stored.
"""

# Ruff would sort the modules that have since moved as third-party ones.
# ruff: noqa: I001

import csv
import dataclasses
import inspect
import io
import json
import os
import shutil
import signal
import sys
import tempfile
from contextlib import redirect_stdout
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
import typer
from encoder_zoo import hub_folder
from fastai_support import LanguageModel, sentencepiece, words, write
from fastapi.testclient import TestClient
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from safetensors.torch import save_file
from support import ROOT, TEST, sample_rows, write_csv

import branchfit
from branchfit.cli.app import app, main
from branchfit.cli.options import open_model
from branchfit.serving.app import create_app
from branchfit.serving.limits import Limits
from branchfit.serving.service import Service
from branchfit.settings.compose import compose_settings
from branchfit.settings.overrides import quote_overrides
from branchfit.training.module import StageModule
from branchfit.training.run_folder import _flatten

TEXTS = ["A warm and funny film.", "I never want to see it again!", "", "映画 🎬", "It is SOOOO long, and dull. " * 8]
LSTM, ROWS = "../format-1/lstm", "../format-1/rows.csv"
# With no dropout, a resumed run's loss does not depend on the masks that a processor draws.
QUICK = f"data.train={ROWS} trainer.accelerator=cpu trainer.precision=32-true trainer.validations=2 "
QUICK += "trainer.max_steps=4 save.report=false schedule.batch_size=8 schedule.drop_mult=0"
HEAD = f"{QUICK} data.folds=null data.holdout=0.2 baselines=[] head.att=[4] head.agg=[4,3]"
FROZEN = f"{HEAD} pretrained={LSTM} save.encoder=false"
SELF_TRAINING = f"{FROZEN} data.unlabelled=unlabelled.csv self_training.rounds=2 self_training.tolerance=100"
LM = f"{QUICK} stage=finetune pretrained={LSTM} schedule.window=10 schedule.lr=0.02"
# Each command, and the step at which it is interrupted.
UNFINISHED = {
    "self-training": (SELF_TRAINING, 6),
    "gist": (f"{LM} schedule.gist_weight=3 schedule.sampled_pieces=100", 2),
    "imitation": (f"{LM} imitation.teacher=hf:hub-source", 2),
    "hub-lm": (f"{QUICK} stage=finetune pretrained=hf:hub-source schedule.window=10", 2),
}
SWEEP = """\
method: grid
metric: {name: validation/loss, goal: minimize}
parameters:
  schedule.lr: {values: [0.01, 0.03, 0.1]}
"""
COMPARISON = """\
labels: [30]
seeds: 2
configurations:
  branching: ["head.att=[4]", "head.agg=[4,3]"]
  concat: [head=concat, head.hidden=4]
"""
EXPERIMENTS = f"{QUICK} pretrained={LSTM} data.folds=null data.holdout=0.2 baselines=[]"

FP32 = "--device cpu --precision fp32 --threads 1"
COMMANDS = [
    f"predict {LSTM} new.csv {FP32}",
    f"predict {LSTM} new.csv --head label --head length --with-input --to jsonl {FP32}",
    f"predict {LSTM} new.csv --head tags --text label --format csv --encoding utf-8 {FP32}",
    f"predict {LSTM} new.csv --to csv {FP32}",
    f"predict {LSTM} new.csv --head label --to tsv {FP32}",
    f"evaluate {LSTM} {ROWS} {FP32}",
    f"evaluate {LSTM} new.csv --head label --text text --label label --format csv --encoding utf-8 {FP32}",
    *(f"explain {LSTM} Dull. --json --head {head} {FP32}" for head in ("label", "rare", "tags", "length")),
]
REQUESTS = [
    ("/health", None),
    ("/heads", None),
    *(("/predict", {"texts": TEXTS[:2], "heads": [head]}) for head in ("label", "tags", "length")),
    ("/predict", {"texts": TEXTS[:2], "heads": ["label", "rare"]}),
    ("/explain", {"texts": ["Dull."], "heads": ["label"]}),
    ("/explain", {"texts": ["Dull."], "heads": ["tags", "length"]}),
]

DOTTED = [
    "head.att_dropout=0",
    "head.agg_dropout=0.2",
    "head.att_dropout=0 head.agg_dropout=0.2 head.dropout=0.3",
    "head.att=[11] head.agg=[11,10] head.last_token=true",
    "head.att=null head.agg=[]",
    "head=concat head.hidden=8 head.dropout=0 head.hidden_dropout=0.2",
    "head=self_attention head.att_width=8 head.rows=2 head.hidden=8 head.penalty=0 head.dropout=0.1",
    "layers.standardise=false",
    "layers.index=1 layers.cells=true",
    "task.class_weights=balanced",
    "task.class_weights={spam:5} task.positive_label=spam task.threshold=0.3",
    "task=multi_label task.separators=; task.threshold=null data.label=[toxic,spam]",
    "schedule.phases=[{groups:1,epochs:2},{groups:all,lr_scale:0.1}]",
    "schedule.lr=0.01 schedule.lr_decay=2 schedule.shape=slanted_triangular schedule.epochs=2 schedule.min_steps=0",
    "schedule.batch_size=4 schedule.weight_decay=0 schedule.clip=0.5 schedule.drop_mult=1 schedule.dropout.input=0",
    "schedule.label_smoothing=0 schedule.cache_states=false schedule.like_lengths=true schedule.grad_tokens=70",
    "trainer.accelerator=cpu trainer.devices=2 trainer.num_nodes=2 trainer.threads=1",
    "trainer.accelerator=gpu trainer.devices=[0,2] trainer.precision=16-mixed trainer.max_time=90",
    "trainer.precision=32-true trainer.max_steps=7 trainer.max_time=00:01:30:00",
    "trainer.precision=bf16-mixed trainer.max_steps=-1 trainer.devices=-1",
    "trainer.precision=int8",
    "trainer.accumulate_grad_batches=2 trainer.token_budget=512 trainer.validations=3 trainer.checkpoint_seconds=5",
    "data.train=a.csv data.validation=b.csv data.test=c.csv data.exclude=d.csv data.text=[subject,body]",
    "data.train=zgłoszenia(1).xlsx data.sheet=one data.format=xlsx data.encoding=cp1250 data.group=user",
    "data.sample=100 data.test_sample=50 data.holdout=0.2 data.folds=3 data.label=[topic,urgent]",
    "data.folds=null baselines=[tfidf,mean_pool] seed=3",
    "data.unlabelled=u.csv",
    "data=imdb self_training.rounds=2 self_training.epochs=1 self_training.rows=50 self_training.tolerance=1",
    "data.unlabelled=u.csv self_training.teacher=strong",
    "self_training.epochs=3 imitation.weight=2",
    "out=here subfolder=true overwrite=true cache=there baselines=[]",
    "save.name=mine save.half=true save.encoder=false save.report=false",
    "logger=wandb logger.project=p logger.entity=e logger.name=n logger.offline=true logger.private=true",
    "pretrained=[forward,backward]",
    "pretrained=hf:owner/name@main tokenizer.prefix=query",
    "stage=pretrain data.train=t.txt direction=both encoder.embedding=8 encoder.hidden=8 encoder.layers=1",
    "stage=pretrain data=wikipedia data.language=pl direction=backward tokenizer.path=forward",
    "stage=finetune data.train=t.txt tokenizer.vocab_size=500 tokenizer.sample_characters=1000 head=concat",
    "stage=finetune data.train=t.txt schedule.gist_weight=3 schedule.sampled_pieces=100 schedule.window=9",
    "stage=finetune data.train=t.txt schedule.activation_penalty=0 schedule.change_penalty=0",
    "experiment=imitate data.train=t.txt imitation.layer=2 imitation.weight=3 imitation.rows=50",
]
# What an option needs beside it to be accepted.
BESIDE = {
    "schedule=pretrain": ["stage=pretrain"],
    "schedule=finetune": ["stage=finetune"],
    "schedule=finetune_hub": ["stage=finetune", "pretrained=hf:owner/name"],
}


def save(name, value, depth=2):
    """JSON with a line for each entry down to `depth`, which keeps it both short and readable."""

    def lines(value, depth):
        if not (depth and value and isinstance(value, dict)):
            return json.dumps(value, ensure_ascii=False)
        entries = (f"{json.dumps(key, ensure_ascii=False)}: {lines(inner, depth - 1)}" for key, inner in value.items())
        return "{\n" + ",\n".join(entries) + "\n}"

    Path(name).write_text(lines(value, depth) + "\n", encoding="utf-8")


def run(command, stop_at=None):
    """Gives standard output. `stop_at` presses Ctrl-C in that step, counted over all of the command's runs."""
    steps, output = count(1), io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True)
    start_step = StageModule.on_train_batch_start

    def interrupt(*arguments):
        start_step(*arguments)
        if next(steps) == stop_at:
            signal.raise_signal(signal.SIGINT)

    with (
        mock.patch.object(sys, "argv", ["branchfit", *command.split()]),
        mock.patch.object(StageModule, "on_train_batch_start", interrupt),
        redirect_stdout(output),
    ):
        try:
            main()
        except SystemExit as ended:
            assert (ended.code or 0) == (130 if stop_at else 0), command
    return output.buffer.getvalue().decode()


def read(path):
    return json.loads(Path(path).read_bytes())


def answers(model):
    head = branchfit.load(model, device="cpu", precision="fp32")
    return {"decided": head.predict(TEXTS), "logits": [list(head.explain(text).logits.values()) for text in TEXTS]}


def make_models(scratch):
    shutil.copytree(hub_folder(SimpleNamespace(getbasetemp=lambda: scratch), "masked"), "hub-source")
    run(f"train {HEAD} pretrained=hf:hub-source out={scratch}/on-hub")
    shutil.copytree(scratch / "on-hub/model", "hub")
    pieces, vocabulary = sentencepiece("v1")
    sources = {
        "fastai-pieces": (len(vocabulary), {"spm.model": pieces}),
        "fastai-words": (len(words()), {"vocab.pkl": words()}),
    }
    for name, (size, files) in sources.items():
        weights = LanguageModel(size).weights()
        # fastai's own files are pickles, so the tests write them anew from these.
        save_file({key: weight.clone() for key, weight in weights.items()}, f"{name}.safetensors")
        with_weights = write(scratch / "source" / name, files | {"lm.pth": weights})
        run(f"import-fastai {with_weights} {name}")
        run(f"train {HEAD} pretrained={name} save.encoder=false out={scratch}/{name}")
        shutil.copytree(scratch / name / "model/heads", f"{name}/heads", dirs_exist_ok=True)
    save("fastai-words.json", words())
    run(f"train {SELF_TRAINING} out={scratch}/self-trained")
    assert read(scratch / "self-trained/metrics.json")["unlabelled/kept"]
    shutil.copytree(scratch / "self-trained/model", "self-trained")
    shutil.copytree(f"{LSTM}/encoder", scratch / "self-trained/model/encoder")
    found = {name: answers(name) for name in ("hub", *sources)}
    return found | {"self-trained": answers(scratch / "self-trained")}


def finished(scratch, command, out):
    """The scores of each run in `out`, once the release has resumed a copy of it."""
    copy = shutil.copytree(out, scratch / "resumed" / out)
    run(f"{command} out={copy}")
    return {path.parent.relative_to(copy).as_posix(): read(path) for path in sorted(copy.rglob("metrics.json"))}


def make_unfinished(scratch):
    Path("sweep.yaml").write_text(SWEEP)
    Path("heads.yaml").write_text(COMPARISON)
    commands = {name: (f"train {command}", step) for name, (command, step) in UNFINISHED.items()}
    commands["sweep"] = (f"sweep sweep.yaml {EXPERIMENTS} head.att=[4] head.agg=[4,3]", 6)
    commands["comparison"] = (f"compare heads.yaml {EXPERIMENTS} data.test=test.csv", 6)
    expected = {}
    for name, (command, step) in commands.items():
        out = f"unfinished-{name}"
        run(f"{command} out={out} cache=cache", step)
        scores = finished(scratch, f"{command} cache=cache", out)
        expected[name] = {
            "command": f"{command} out={out}",
            "step": step if name in UNFINISHED else step - 4,
            "losses": {folder: own["validation/loss"] for folder, own in scores.items()},
            "metrics": sorted(next(iter(scores.values()))),
        }
    expected["comparison"]["table"] = read(scratch / "resumed/unfinished-comparison/heads.json")
    return expected


def raw_overrides(overrides):
    """An override, to the value that it has already, for each key that needs no `+`."""

    def written(value):
        if isinstance(value, dict):
            return "{" + ",".join(f"{key}:{written(inner)}" for key, inner in value.items()) + "}"
        if isinstance(value, list):
            return f"[{','.join(map(written, value))}]"
        return value if isinstance(value, str) and value.isidentifier() else json.dumps(value)

    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        config = OmegaConf.to_container(compose("config", quote_overrides(overrides)), resolve=True)
    return {key: written(value) for key, value in _flatten(config).items()}


def make_settings():
    options = [f"{path.parent.name}={path.stem}" for path in sorted(ROOT.glob("conf/*/*.yaml"))]
    lists = [[]]
    for option in options:
        lists.append([*BESIDE.get(option, []), option])
        try:
            compose_settings(lists[-1])
        except branchfit.BranchFitError:
            lists[-1].append("data.train=t.txt")
    recorded = {}
    for overrides in [*lists, *map(str.split, DOTTED)]:
        settings = compose_settings(overrides)
        own = {"settings": _flatten(settings.model_dump(mode="json")), "identity": _flatten(settings.deciding())}
        recorded[" ".join(overrides)] = own | ({"keys": raw_overrides(overrides)} if overrides in lists else {})
    default = recorded[""]

    def difference(values, base):
        changed = {key: value for key, value in values.items() if key not in base or base[key] != value}
        return {"set": changed, "unset": [key for key in base if key not in values]}

    cases = {
        name: {part: difference(values, default[part]) for part, values in own.items()}
        for name, own in recorded.items()
    }
    save("settings.json", {"default": default, "cases": cases})


def parameters(function):
    return [
        {"name": own.name, "kind": own.kind.name} | ({} if own.default is own.empty else {"default": own.default})
        for own in inspect.signature(function).parameters.values()
    ]


def make_surface():
    commands = typer.main.get_command(app).commands
    flags = {
        name: [flag for own in command.params for flag in own.opts if flag.startswith("-")]
        for name, command in commands.items()
    }
    signatures, attributes = {"load": parameters(branchfit.load)}, {}
    for name in ("BranchFitClassifier", "Classifier", "Explanation"):
        kind = getattr(branchfit, name)
        # scikit-learn adds its own `set_…_request` methods.
        own = [key for key in vars(kind) if not key.startswith(("_", "set_"))]
        fields = [field.name for field in dataclasses.fields(kind)] if dataclasses.is_dataclass(kind) else []
        attributes[name] = own + fields
        signatures |= {f"{name}.{key}": parameters(vars(kind)[key]) for key in own if callable(vars(kind)[key])}
    # A Classifier comes from `load`: its constructor takes private types.
    signatures |= {name: parameters(getattr(branchfit, name)) for name in ("BranchFitClassifier", "Explanation")}
    service = Service(open_model(LSTM, "cpu", "fp32", 1), Limits())
    with TestClient(create_app(service, None, False)) as client:
        routes = {path: list(methods) for path, methods in client.get("/openapi.json").json()["paths"].items()}
        requests = {
            f"{path} {json.dumps(body)}": (client.post(path, json=body) if body else client.get(path)).json()
            for path, body in REQUESTS
        }
    surface = {"flags": flags, "routes": routes, "names": branchfit.__all__}
    save("surface.json", surface | {"signatures": signatures, "attributes": attributes})

    def parsed(command, output):
        if "--to csv" in command or "--to tsv" in command:
            return list(csv.DictReader(io.StringIO(output), delimiter="\t" if "tsv" in command else ","))
        # An interval's ends are drawn at random, so only their names are kept.
        lines = [json.loads(line) for line in output.splitlines()]
        return [{key: "…" if key.endswith(("_low", "_high")) else own for key, own in line.items()} for line in lines]

    save("answers.json", {"commands": {own: parsed(own, run(own)) for own in COMMANDS}, "requests": requests})


def make(scratch):
    rows = sample_rows(TEST)
    write_csv(Path("new.csv"), [(TEXTS[0], "pos"), (TEXTS[1], "neg"), (TEXTS[3], "pos")])
    write_csv(Path("test.csv"), rows[:12])
    write_csv(Path("unlabelled.csv"), [(text,) for text, _ in rows[12:32]], ("text",))
    make_settings()
    os.environ["BRANCHFIT_CACHE"] = str(scratch / "cache")
    save("expected.json", {"texts": TEXTS, "models": make_models(scratch), "unfinished": make_unfinished(scratch)})
    make_surface()
    shutil.rmtree("cache")
    for lock in Path().rglob("*.lock"):
        lock.unlink()
    Path(".gitignore").write_text("# A comparison keeps its runs in a folder of this name.\n!runs/\n")


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ.pop("BRANCHFIT_CACHE", None)
    folder = Path(__file__).resolve().parent / "release-0.1"
    folder.mkdir()
    os.chdir(folder)
    with tempfile.TemporaryDirectory() as temporary:
        make(Path(temporary))
