"""Commands, requests and Python written for release 0.1 give what they gave. Anything may be added to them."""

import base64
import csv
import inspect
import io
import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import httpx
import numpy as np
import pytest
import yaml
from sentencepiece import SentencePieceProcessor
from sklearn.model_selection import GridSearchCV

import branchfit

RELEASE = Path(__file__).resolve().parent / "release-0.1"
SURFACE = json.loads((RELEASE / "surface.json").read_bytes())
ANSWERS = json.loads((RELEASE / "answers.json").read_bytes())
LSTM, ROWS = "../format-1/lstm", "../format-1/rows.csv"
FP32 = "--device cpu --precision fp32 --threads 1"
QUICK = f"data.train={ROWS} trainer.accelerator=cpu trainer.precision=32-true trainer.max_steps=2 trainer.validations=1"
FROZEN = f"{QUICK} pretrained={LSTM} data.folds=null baselines=[] save.report=false"
TOKEN = "for-the-tests"

TEXTS = ["A warm and funny film.", "I never want to see it again!", "映画 🎬"]
PREDICTED = [line["heads"] for line in ANSWERS["commands"][f"predict {LSTM} new.csv {FP32}"]]
EXPLAINED = ANSWERS["commands"][f"explain {LSTM} Dull. --json --head label {FP32}"][0]


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    shutil.copytree(RELEASE.with_name("format-1"), tmp_path / "format-1")
    (tmp_path / "work").mkdir()
    for name in ("new.csv", "test.csv", "sweep.yaml", "heads.yaml"):
        shutil.copy(RELEASE / name, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")


@pytest.fixture
def run(branchfit_cli):
    """A command that must succeed. Gives its standard output."""

    def succeeding(command):
        code, output, messages = branchfit_cli(*command.split())
        assert code == 0, messages
        return output

    return succeeding


def read(path):
    return json.loads(Path(path).read_bytes())


def lines(output):
    return [json.loads(line) for line in output.splitlines()]


def assert_holds(found, wanted, place="the answer"):
    """`found` may have more keys. Of a `note` and of an interval's random ends, only the presence counts."""
    if isinstance(wanted, dict):
        for key, value in wanted.items():
            assert key in found, f"{place} lacks {key}"
            if key != "note" and value != "…":
                assert_holds(found[key], value, f"{place}/{key}")
    elif isinstance(wanted, list):
        assert len(found) == len(wanted), place
        for index, value in enumerate(wanted):
            assert_holds(found[index], value, f"{place}/{index}")
    elif isinstance(wanted, float):
        assert found == pytest.approx(wanted, rel=1e-4, abs=1e-4), place
    elif isinstance(wanted, str) and re.fullmatch(r"-?\d+\.\d+", wanted):
        assert_holds(float(found), float(wanted), place)
    else:
        assert found == wanted, place


def probabilities(head):
    return [list(line[head]["probabilities"].values()) for line in PREDICTED]


@pytest.mark.parametrize(("command", "flags"), SURFACE["flags"].items())
def test_a_command_keeps_its_flags(run, command, flags):
    assert set(re.findall(r"--[\w-]+", run(f"{command} --help"))) >= set(flags)


@pytest.mark.parametrize("command", ANSWERS["commands"])
def test_a_command_prints_what_it_printed(run, command):
    output, wanted = run(command), ANSWERS["commands"][command]
    if table := re.search(r"--to (csv|tsv)", command):
        found = list(csv.DictReader(io.StringIO(output), delimiter="," if table[1] == "csv" else "\t"))
        # A script may take columns by their places.
        assert list(found[0])[: len(wanted[0])] == list(wanted[0])
    else:
        found = lines(output)
    assert_holds(found, wanted)


def test_predict_writes_a_file_in_the_format_of_its_extension(run):
    assert run(f"predict {LSTM} new.csv --out scored.csv {FP32}") == ""
    with open("scored.csv", encoding="utf-8", newline="") as file:
        assert_holds(list(csv.DictReader(file)), ANSWERS["commands"][f"predict {LSTM} new.csv --to csv {FP32}"])


def test_predict_and_evaluate_read_a_sheet(run):
    book = pytest.importorskip("openpyxl").Workbook()
    for name, texts in (("other", TEXTS[:1]), ("reviews", TEXTS)):
        sheet = book.create_sheet(name)
        for row in [("text", "label"), *((text, "pos") for text in texts)]:
            sheet.append(row)
    book.save("new.xlsx")
    assert_holds([line["heads"] for line in lines(run(f"predict {LSTM} new.xlsx --sheet reviews {FP32}"))], PREDICTED)
    assert json.loads(run(f"evaluate {LSTM} new.xlsx --sheet reviews --head label {FP32}"))["test/rows"] == 3


def test_explain_draws_in_the_terminal_and_on_a_page(run):
    assert "neg" in run(f"explain {LSTM} Dull. --head label --label neg {FP32}")
    run(f"explain {LSTM} Dull. --head label --html why.html {FP32}")
    assert Path("why.html").read_text(encoding="utf-8").lower().startswith("<!doctype html")


@pytest.mark.parametrize(("command", "status"), [("predict nowhere new.csv", 1), ("train sed=1", 1), ("predict", 2)])
def test_a_mistake_keeps_its_exit_status(branchfit_cli, command, status):
    code, output, messages = branchfit_cli(*command.split())
    assert (code, output) == (status, "")
    assert messages.startswith("error: ")


def test_the_three_stages_write_their_run_folders(run):
    sizes = "encoder.embedding=8 encoder.hidden=8 encoder.layers=2"
    language = f"{QUICK} schedule.batch_size=8 schedule.window=10 save.report=false"
    run(f"train stage=pretrain {language} {sizes} tokenizer.path={LSTM} out=lm")
    run(f"train stage=finetune {language} pretrained=lm out=domain")
    run(f"train stage=classifier {QUICK} pretrained=domain data.test=test.csv data.folds=null out=own")
    assert read("domain/metrics.json").keys() >= {"validation/perplexity", "validation/perplexity_before"}
    for name in ("encoder.json", "weights.safetensors", "decoder.safetensors", "tokenizer.model"):
        assert Path("domain/model/encoder", name).is_file()
    for name in ("model/heads/label.safetensors", "report.html", "config.yaml", "run.json", "checkpoints"):
        assert Path("own", name).exists()
    assert Path("own/history.csv").read_text(encoding="utf-8").startswith("step,metric,value")
    scores = read("own/metrics.json")
    for name in ("accuracy", "macro_f1", "average_precision", "calibration_error"):
        assert all(0 <= scores[f"{by}test/{name}"] <= 1 for by in ("", "tfidf/", "majority/"))
    assert scores["test/accuracy_low"] <= scores["test/accuracy"] <= scores["test/accuracy_high"]
    assert (scores["train/rows"], scores["validation/rows"], scores["test/rows"]) == (36, 4, 12)
    assert json.loads(run(f"evaluate own test.csv {FP32}"))["test/accuracy"] == pytest.approx(scores["test/accuracy"])


def test_train_prints_its_settings_and_runs_several(run):
    assert yaml.safe_load(run("train head=concat --cfg job"))["head"]["kind"] == "concat"
    run(f"train --multirun {FROZEN} seed=0,1")
    assert len(list(Path("runs").glob("classifier-*/metrics.json"))) == 2


def test_prepare_fills_the_cache_and_cache_clears_it(run):
    def files():
        return [path for path in Path("kept").rglob("*") if path.is_file() and path.stat().st_size]

    run(f"prepare {FROZEN} cache=kept out=later")
    assert files() and not Path("later/metrics.json").exists()
    assert Path(run("cache --cache kept").splitlines()[0]).resolve() == Path("kept").resolve()
    assert files()
    run("cache --cache kept --clear")
    assert not files()


def test_sweep_runs_as_many_trials_as_it_is_asked_to(run):
    assert "Next: branchfit train " in run(f"sweep sweep.yaml --trials 1 {FROZEN}")
    assert len(list(Path("runs").glob("sweep-sweep-*/trial-*/metrics.json"))) == 1


def test_compare_takes_seeds_and_shows_another_metric(run):
    command = f"compare heads.yaml {FROZEN} data.test=test.csv"
    run(f"{command} --seeds 1")
    assert "concat" in run(f"{command} --show --metric macro_f1")
    table = read("runs/compare-heads/heads.json")
    assert_holds(table, {"metric": "macro_f1", "results": [{"name": "branching"}, {"name": "concat", "samples": 1}]})


def test_an_exported_file_runs_as_documented(run):
    onnxruntime = pytest.importorskip("onnxruntime")
    run(f"export {LSTM} model.onnx --head label")
    session = onnxruntime.InferenceSession("model.onnx")
    metadata = session.get_modelmeta().custom_metadata_map
    described = json.loads(metadata["branchfit"])
    assert_holds(described, {"task": {"kind": "single_label", "labels": ["neg", "pos"]}, "fields": ["text"]})
    assert "tokenizer" in described and described["task"].keys() >= {"threshold", "class_weights", "positive_label"}
    tokenizer = SentencePieceProcessor(model_proto=base64.b64decode(metadata["tokenizer.model"]))
    rows = tokenizer.encode(TEXTS, add_bos=True)
    mask = np.arange(max(map(len, rows))) < np.array([[len(row)] for row in rows])
    ids = np.zeros(mask.shape, np.int64)
    ids[mask] = np.concatenate(rows)
    logits, found = session.run(["logits", "probabilities"], {"ids": ids, "mask": mask})
    assert logits.shape == (3, 2)
    np.testing.assert_allclose(found, probabilities("label"), atol=1e-4)


@pytest.fixture(scope="module")
def service():
    command = f"-m branchfit serve lstm --host 127.0.0.1 --port 0 --token {TOKEN} {FP32}"
    with subprocess.Popen(
        [sys.executable, *command.split()], cwd=RELEASE.with_name("format-1"), stderr=subprocess.PIPE, text=True
    ) as server:
        # Ends the wait for a line that never comes.
        deadline = threading.Timer(120, server.kill)
        deadline.start()
        try:
            address = next(filter(None, (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)))[0]
            headers = {"Authorization": f"Bearer {TOKEN}"}
            with httpx.Client(base_url=address, headers=headers, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.terminate()
            server.wait()
            deadline.cancel()
    assert server.returncode == 0 or os.name == "nt"


@pytest.mark.parametrize("asked", ANSWERS["requests"])
def test_a_route_answers_what_it_answered(service, asked):
    path, _, body = asked.partition(" ")
    answer = service.get(path) if body == "null" else service.post(path, json=json.loads(body))
    assert answer.status_code == 200
    assert_holds(answer.json(), ANSWERS["requests"][asked])


def test_the_service_keeps_its_pages_and_its_description(service):
    described = service.get("/openapi.json").json()["paths"]
    assert all(described[path].keys() >= set(methods) for path, methods in SURFACE["routes"].items())
    markup = service.post("/explain", json={"texts": ["Dull."], "heads": ["label"]}, headers={"Accept": "text/html"})
    for answer in (service.get("/"), service.get("/docs"), markup):
        assert answer.status_code == 200 and answer.headers["content-type"].startswith("text/html")


@pytest.mark.parametrize(
    ("status", "body", "token"),
    [
        (401, {"texts": ["Dull."], "heads": ["label"]}, "wrong"),
        (404, {"texts": ["Dull."], "heads": ["nobody"]}, TOKEN),
        (413, {"texts": [""] * 10_001, "heads": ["label"]}, TOKEN),
        (422, {"heads": ["label"]}, TOKEN),
    ],
)
def test_a_refusal_keeps_its_status(service, status, body, token):
    answer = service.post("/predict", json=body, headers={"Authorization": f"Bearer {token}"})
    assert answer.status_code == status and isinstance(answer.json()["detail"], str)


def test_the_public_names_and_their_attributes_remain():
    assert set(branchfit.__all__) >= set(SURFACE["names"])
    model = branchfit.load(LSTM, "label")
    examples = [branchfit.BranchFitClassifier(), model, model.explain("Dull.")]
    for name, example in zip(("BranchFitClassifier", "Classifier", "Explanation"), examples, strict=True):
        assert isinstance(example, getattr(branchfit, name))
        assert set(dir(example)) >= set(SURFACE["attributes"][name])


@pytest.mark.parametrize("name", SURFACE["signatures"])
def test_every_call_that_a_signature_took_is_still_taken(name):
    function, wanted = branchfit, SURFACE["signatures"][name]
    for part in name.split("."):
        function = getattr(function, part)
    signature = inspect.signature(function)
    positional = [own["name"] for own in wanted if own["kind"] == "POSITIONAL_OR_KEYWORD"]
    assert signature.bind(*positional).arguments == {key: key for key in positional}
    signature.bind(**{own["name"]: None for own in wanted})
    signature.bind(**{own["name"]: None for own in wanted if "default" not in own})
    defaults = {own["name"]: own["default"] for own in wanted if "default" in own}
    if name == "BranchFitClassifier":
        # It now chooses as `fit` does. The changelog has the upgrade step.
        defaults |= {"pretrained": "auto", "head": None, "task": None}
    assert {key: signature.parameters[key].default for key in defaults} == defaults


def test_a_loaded_classifier_predicts_and_explains():
    assert sorted(branchfit.load(Path(LSTM)).heads) == ["label", "length", "rare", "tags"]
    models = {head: branchfit.load(LSTM, head=head, device="cpu", precision="fp32") for head in PREDICTED[0]}
    for head, key in (("label", "label"), ("tags", "labels"), ("length", "value")):
        assert_holds(models[head].predict(TEXTS), [line[head][key] for line in PREDICTED])
    model = models["label"]
    assert model.labels == ["neg", "pos"]
    found = model.predict_proba([{"text": text} for text in TEXTS])
    assert found.dtype == np.float32
    np.testing.assert_allclose(found, probabilities("label"), atol=1e-4)
    explanation = model.explain("Dull.")
    assert_holds(explanation.to_dict(), EXPLAINED)
    tokens = [{key: getattr(token, key) for key in EXPLAINED["tokens"][0]} for token in explanation.tokens]
    assert_holds({key: getattr(explanation, key) for key in EXPLAINED} | {"tokens": tokens}, EXPLAINED)
    assert explanation.to_html(label="neg").lower().startswith("<!doctype html")
    assert "<" in explanation._repr_html_()
    with pytest.raises(branchfit.BranchFitError):
        model.predict("One text, not in a list")


def labelled(column):
    with open(ROWS, encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return [row["text"] for row in rows], [row[column] for row in rows]


def estimator(**arguments):
    settings = {"trainer.max_steps": 2, "trainer.validations": 1, "data.folds": None}
    return branchfit.BranchFitClassifier(LSTM, device="cpu", precision="fp32", settings=settings, **arguments)


def test_the_estimator_is_searched_saved_and_pickled():
    texts, labels = labelled("label")
    chosen = {"layers": "mix", "schedule": "head_only", "lr": 0.01, "epochs": 1, "holdout": 0.2, "seed": 1}
    search = GridSearchCV(
        estimator(class_weights="balanced", **chosen), {"head": ["concat"]}, cv=2, error_score="raise"
    )
    best = search.fit(texts, labels).best_estimator_
    assert best.classes_.tolist() == ["neg", "pos"] and best.model_.labels == ["neg", "pos"]
    assert best.score(texts, labels) == np.mean(best.predict(texts) == labels)
    assert isinstance(best.explain(TEXTS[0]), branchfit.Explanation)
    found = best.predict_proba(TEXTS)
    np.testing.assert_allclose(found.sum(1), [1, 1, 1], atol=1e-5)
    best.save("best").save("best", overwrite=True)
    for again in (branchfit.load("best", device="cpu", precision="fp32"), pickle.loads(pickle.dumps(best))):
        np.testing.assert_allclose(again.predict_proba(TEXTS), found, atol=1e-6)


def test_the_estimator_takes_several_labels_or_a_number():
    texts, tags = labelled("tags")
    several = estimator(task="multi_label").fit(texts, [own.split(";") for own in tags])
    assert several.classes_.tolist() == ["0", "1", "2", "neg", "pos"]
    assert several.predict_proba(TEXTS).shape == (3, 5)
    assert all(isinstance(own, list) for own in several.predict(TEXTS))
    values = estimator(task="regression").fit(texts, list(map(len, texts))).predict(TEXTS)
    assert values.shape == (3,) and np.isfinite(values).all()
