"""What a release saved opens, whole, in every later one."""

import json
import shutil

import numpy as np
import pytest
import yaml
from released.make import outputs
from support.runs import ROOT, metrics

from branchfit.settings.run import Settings
from branchfit.store.tensors import FORMAT
from branchfit.training import launch

FOLDERS = [ROOT / f"tests/released/format-{version}" for version in range(1, FORMAT + 1)]


def kept(kind):
    return [
        pytest.param(folder, name, expected, id=f"{folder.name}-{name}")
        for folder in FOLDERS
        for name, expected in json.loads((folder / "expected.json").read_bytes())[kind].items()
    ]


@pytest.mark.parametrize(("folder", "name", "expected"), kept("models"))
def test_a_saved_model_gives_its_predictions(folder, name, expected):
    found = outputs(folder / name)
    assert found.keys() == expected.keys()
    for head, wanted in expected.items():
        np.testing.assert_allclose(found[head]["logits"], wanted["logits"], atol=1e-4, rtol=1e-5)
        assert found[head]["novelty"] == pytest.approx(wanted.get("novelty", []), abs=1e-2, rel=1e-2)
        # A regression's decision is its logit, which each processor rounds in its own way.
        decided = pytest.approx(wanted["decided"], abs=1e-4, rel=1e-5) if head == "length" else wanted["decided"]
        assert found[head]["decided"] == decided


@pytest.mark.parametrize(("folder", "name", "loss"), kept("runs"))
def test_an_unfinished_run_resumes(tmp_path, monkeypatch, caplog, folder, name, loss):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    written = yaml.safe_load((folder / name / "config.yaml").read_bytes())
    written["trainer"]["max_time"], written["cache"] = None, str(tmp_path / "cache")
    run = launch.train(Settings.model_validate(written)).path
    assert "Resuming at step 1 " in caplog.text
    # Another processor or torch rounds differently, and may draw other dropout masks.
    assert metrics(run)["validation/loss"] == pytest.approx(loss, rel=0.1)
