"""Which run a folder holds, and the settings that it resumes with."""

import json

import pytest
from support.runs import assert_equal_weights, final_weights, overrides, sample_rows, train, write_csv

from branchfit.errors import BranchFitError
from branchfit.nn.heads.branching import BranchingSpec
from branchfit.run.identity import identity
from branchfit.run.resuming import resumed_settings
from branchfit.run.stop import Stopped
from branchfit.settings.compose import compose_settings


def with_head(head):
    return identity(compose_settings([]).model_copy(update={"head": head}))


def test_a_corrected_default_makes_another_run_and_the_old_value_finds_the_old_one():
    class Corrected(BranchingSpec):
        dropout: float = 0.25

    assert with_head(Corrected()) == with_head(BranchingSpec(dropout=0.25)) != with_head(BranchingSpec())
    assert with_head(Corrected(dropout=0.1)) == with_head(BranchingSpec())


@pytest.fixture
def arguments(tmp_path, tiny_lm):
    rows = write_csv(tmp_path / "rows.csv", sample_rows()[:48])
    return [f"pretrained={tiny_lm}", f"data.train={rows}", "data.folds=null", "baselines=[]", "head=concat", "seed=3"]


@pytest.fixture
def unfinished(tmp_path, arguments):
    """One step in. Its states are cached by the unbroken run, or it would stop while encoding."""
    train(tmp_path / "unbroken", *arguments)
    with pytest.raises(Stopped):
        train(tmp_path / "run", *arguments, "trainer.max_time=0.001")
    return tmp_path / "run"


def test_out_alone_resumes_a_run_with_its_own_settings(unfinished, tmp_path, branchfit_cli):
    code, _, messages = branchfit_cli("train", f"out={unfinished}", "trainer.accelerator=cpu")
    assert code == 0, messages
    assert "Resuming at step 1 " in messages and "keeps its own settings" in messages
    assert_equal_weights(final_weights(unfinished), final_weights(tmp_path / "unbroken"))
    code, _, messages = branchfit_cli("train", f"out={unfinished}")
    assert code == 1 and "other settings" in messages


def test_a_resumed_run_sends_texts_only_if_its_command_says_so():
    stored, command = compose_settings(["logger=wandb", "logger.with_text=true"]), compose_settings(["out=run"])
    logger = resumed_settings(stored, command, compose_settings([]), ["out"]).logger
    assert logger.kind == "wandb" and not logger.with_text


@pytest.mark.parametrize("change", ["seed=0", "seed=4", "head=branching", "data=sample", "experiment=auto"])
def test_a_command_that_asks_for_another_run_is_refused(unfinished, tiny_lm, branchfit_cli, change):
    code, _, messages = branchfit_cli("train", *overrides(f"out={unfinished}", f"pretrained={tiny_lm}", change))
    assert code == 1 and "other settings" in messages


def test_settings_edited_in_the_folder_do_not_take_over_its_checkpoints(unfinished, branchfit_cli):
    config = unfinished / "config.yaml"
    config.write_text(config.read_text(encoding="utf-8").replace("seed: 3", "seed: 4"), encoding="utf-8")
    code, _, messages = branchfit_cli("train", f"out={unfinished}")
    assert code == 1 and "(seed)" in messages


def test_another_release_s_run_is_known_by_its_settings_and_its_data(unfinished, arguments, tmp_path, caplog):
    record = json.loads((unfinished / "run.json").read_bytes())
    fingerprints = {key: record["identity"][key] for key in ("data.train", "pretrained")}
    (unfinished / "run.json").write_text(json.dumps({"format": 1, "id": record["id"], "identity": fingerprints}))
    other_rows = write_csv(tmp_path / "other.csv", sample_rows()[1:49])
    for change in ("seed=4", f"data.train={other_rows}"):
        with pytest.raises(BranchFitError, match="other settings or data"):
            train(unfinished, *arguments, change)
    train(unfinished, *arguments)
    assert "Resuming at step 1 " in caplog.text
