"""The one core: the same model through every door, in memory, and beside other threads."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from support.encoder_zoo import pretrained
from support.runs import assert_equal_weights, metrics, sample_rows, train, write_csv

import branchfit
from branchfit.core import store
from branchfit.errors import BranchFitError
from branchfit.features import compute
from branchfit.settings.auto import fit_settings
from branchfit.settings.values import settings_from
from branchfit.store.head import stored

ROWS = [(text[:120], label) for text, label in sample_rows()[:24]]
TEXTS, LABELS = map(list, zip(*ROWS, strict=True))
FEW_STEPS = {"trainer.max_steps": 4}


@pytest.fixture
def encoder(tmp_path_factory):
    return pretrained(tmp_path_factory, "headless")


def weights(model):
    """All that the head's file holds: the adapter and the summary too."""
    return stored(model._head).tensors


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"task": "regression", "pretrained": "bundled", "seed": 3, "out": "somewhere", "overwrite": True},
        {"task": "multi_label", "task.blank": "no_label", "data.label": ["a", "b"], "data.text": ["title", "body"]},
        {"data.train": "a.csv", "data.test": "b.csv", "data.unlabelled": "c.csv", "data.classes": ["x", "y"]},
        {"data.encoding": "cp1250", "data.sheet": "May", "data.format": "csv", "data.columns": ("text", "label")},
        {"pretrained": ["forward", "backward"], "trainer.accelerator": "cuda", "trainer.devices": [1]},
    ],
    ids=str,
)
def test_fits_own_settings_are_those_of_the_experiment(values):
    assert fit_settings(values) == settings_from({"experiment": "auto", **values})


@pytest.mark.slow
def test_with_nothing_set_the_command_the_function_and_the_estimator_give_equal_weights(
    tmp_path, encoder, branchfit_cli
):
    file = write_csv(tmp_path / "rows.csv", ROWS)
    assert branchfit_cli("fit", file, "--pretrained", encoder, "--out", tmp_path / "run")[0] == 0
    of_command = weights(branchfit.load(tmp_path / "run"))
    assert any(name.startswith("adapter.") for name in of_command)
    model = branchfit.fit(TEXTS, LABELS, pretrained=encoder)
    assert_equal_weights(weights(model), of_command)
    assert model.scores == metrics(tmp_path / "run")
    assert_equal_weights(weights(branchfit.BranchFitClassifier(encoder).fit(TEXTS, LABELS).model_), of_command)


@pytest.mark.parametrize(
    "settings",
    [
        {"head": "branching", "data.folds": None},
        {"head": "concat", "layers": "mix", "task.class_weights": "balanced", "schedule.clip": 0.5},
        {"head": "self_attention_small", "schedule": "gradual", "baselines": ["tfidf"]},
        {"head": "branching", "schedule": "head_only", "trainer.accumulate_grad_batches": 2},
    ],
    ids=str,
)
def test_the_plain_loop_takes_the_steps_that_lightning_takes(tmp_path, tiny_lm, settings):
    settings = settings | {"trainer.max_steps": 8, "trainer.precision": "fp32", "cache": tmp_path / "cache"}
    model = branchfit.fit(TEXTS, LABELS, pretrained=tiny_lm, settings=settings)
    words = [f"{key}={'null' if value is None else value}" for key, value in settings.items()]
    file = write_csv(tmp_path / "rows.csv", ROWS)
    run = train(tmp_path / "run", "experiment=auto", f"pretrained={tiny_lm}", f"data.train={file}", *words)
    assert_equal_weights(weights(model), weights(branchfit.load(run)))
    assert model.scores == metrics(run)


@pytest.mark.slow
def test_eight_threads_each_get_the_model_that_they_get_alone(encoder, tiny_lm):
    jobs = [{"pretrained": encoder, "seed": seed, "settings": FEW_STEPS} for seed in range(5)]
    jobs.append({"pretrained": tiny_lm, "settings": FEW_STEPS})
    trained_encoder = FEW_STEPS | {"schedule": "gradual", "baselines": []}
    jobs += [{"pretrained": tiny_lm, "seed": seed, "settings": trained_encoder} for seed in range(2)]
    together = Barrier(len(jobs))

    def fit_together(job):
        together.wait()
        return branchfit.fit(TEXTS, LABELS, **job)

    with ThreadPoolExecutor(len(jobs)) as pool:
        models = list(pool.map(fit_together, jobs))
    for model, job in zip(models, jobs, strict=True):
        alone = branchfit.fit(TEXTS, LABELS, **job)
        assert_equal_weights(weights(model), weights(alone))
        assert model.scores == alone.scores
    assert not torch.equal(weights(models[0])["calibration"], weights(models[1])["calibration"])


@pytest.mark.slow
def test_threads_can_be_the_first_to_import_and_to_fill_the_cache(tmp_path, encoder):
    script = f"""
from concurrent.futures import ThreadPoolExecutor
import branchfit
def fit(_):
    return branchfit.fit({TEXTS!r}, {LABELS!r}, pretrained={encoder!r}, settings={FEW_STEPS!r}).scores
with ThreadPoolExecutor(8) as pool:
    first, *others = pool.map(fit, range(8))
assert all(scores == first for scores in others)
"""
    environment = os.environ | {"BRANCHFIT_CACHE": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_with_nothing_set_it_imports_no_framework_and_writes_only_the_encoder_and_its_graph(tmp_path, encoder):
    script = f"""
import os, sys
written = set()
def note(event, arguments):
    if event == "open" and isinstance(arguments[0], str | os.PathLike) and arguments[2] & (os.O_WRONLY | os.O_RDWR):
        written.add(os.fspath(arguments[0]))
import tempfile
# Python tries the folder with a file of its own.
tempfile.gettempdir()
sys.addaudithook(note)
import branchfit
model = branchfit.fit({TEXTS!r}, {LABELS!r}, pretrained={encoder!r})
assert model.predict(["A fine film"])[0] in model.labels
branchfit.BranchFitClassifier({encoder!r}).fit({TEXTS!r}, {LABELS!r}).predict(["A fine film"])
print(*{{"pytorch_lightning", "lightning_fabric", "hydra", "omegaconf"}} & sys.modules.keys(), *written, sep="\\n")
"""
    cache = tmp_path / "cache"
    environment = os.environ | {"TMPDIR": str(tmp_path), "BRANCHFIT_CACHE": str(cache)}
    done = subprocess.run(
        [sys.executable, "-B", "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    allowed = (os.devnull, *(str(cache / part) for part in ("encoders", "graphs", ".runs")))
    assert done.stdout.strip()
    # A library opens a file with no name as it is imported, which shows as its folder.
    assert {line for line in done.stdout.splitlines() if not line.startswith(allowed)} <= {str(tmp_path)}
    assert [path for path in tmp_path.rglob("*") if path.is_file() and not str(path).startswith(allowed)] == []


def test_states_past_the_memory_limit_give_the_same_model_and_leave_no_file(tmp_path, encoder, monkeypatch):
    settings = FEW_STEPS | {"cache": tmp_path}
    in_memory = branchfit.fit(TEXTS, LABELS, pretrained=encoder, settings=settings)
    files = set(tmp_path.rglob("*"))
    paged, page = [], store._paged_bytes
    monkeypatch.setattr(store, "MOST_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(store, "_paged_bytes", lambda size, cache: paged.append(size) or page(size, cache))
    assert_equal_weights(
        weights(branchfit.fit(TEXTS, LABELS, pretrained=encoder, settings=settings)), weights(in_memory)
    )
    assert len(paged) == 6
    assert set(tmp_path.rglob("*")) == files


def test_it_learns_where_the_caller_has_turned_gradients_off(encoder):
    with torch.no_grad():
        model = branchfit.fit(TEXTS, LABELS, pretrained=encoder, settings=FEW_STEPS)
    assert_equal_weights(weights(model), weights(branchfit.fit(TEXTS, LABELS, pretrained=encoder, settings=FEW_STEPS)))


def test_texts_with_no_label_are_counted_and_no_file_is_named(tiny_lm, caplog):
    branchfit.fit([*TEXTS, "One more"], [*LABELS, None], pretrained=tiny_lm, settings=FEW_STEPS)
    assert "texts with no label are skipped: 1" in caplog.messages


@pytest.mark.parametrize(
    ("settings", "cause"), [({"data.group": "text"}, "one head"), ({"schedule.lr": 1e30, **FEW_STEPS}, "not finite")]
)
def test_what_it_cannot_fit_is_refused(tiny_lm, settings, cause):
    with pytest.raises(BranchFitError, match=cause):
        branchfit.fit(TEXTS, LABELS, pretrained=tiny_lm, settings=settings)


def test_names_with_a_few_foreign_texts_warn_that_the_encoder_does_not_suit(caplog):
    texts = ["Это очень хороший фильм, и он мне понравился", "Сегодня в городе весь день идёт холодный дождь"]
    branchfit.fit(texts, classes=["film", "weather"], pretrained="bundled")
    assert "too few to learn from" in caplog.text
    assert "the encoder does not suit this text" in caplog.text


@pytest.mark.skipif(not compute.Compute.choose("cpu").tries_int8, reason="int8 needs an x86 CPU with AVX2")
def test_an_adapter_learns_in_bf16_from_states_in_int8(encoder, monkeypatch):
    monkeypatch.setattr(compute, "bf16_is_faster", lambda: True)
    monkeypatch.setattr(compute, "_MOST_INT8_ERROR", 1)
    model = branchfit.fit(TEXTS, LABELS, pretrained=encoder, settings=FEW_STEPS)
    assert model._head.description.int8 and weights(model)["adapter.up.0"].any()
