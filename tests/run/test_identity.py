"""A run's identity, as settings are added and defaults corrected."""

import json

import pytest
from support.runs import sample_rows, train, write_csv

from branchfit.errors import BranchFitError
from branchfit.nn.heads.branching import BranchingSpec
from branchfit.run.identity import identity
from branchfit.run.stop import Stopped
from branchfit.settings.compose import compose_settings


def with_head(head):
    return identity(compose_settings([]).model_copy(update={"head": head}))


def test_a_corrected_default_makes_another_run_and_the_old_value_finds_the_old_one():
    class Corrected(BranchingSpec):
        dropout: float = 0.25

    assert with_head(Corrected()) == with_head(BranchingSpec(dropout=0.25)) != with_head(BranchingSpec())
    assert with_head(Corrected(dropout=0.1)) == with_head(BranchingSpec())


def test_a_new_key_counts_until_its_old_behaviour_is_entered():
    class Extended(BranchingSpec):
        novelty: int = 1

    settings = compose_settings([])

    class Later(type(settings)):
        head: Extended

    assert identity(Later(**{**dict(settings), "head": Extended()})) == identity(settings) | {"head.novelty": 1}


def test_sizes_that_follow_the_classes_name_another_run_only_where_they_differ():
    default, released = compose_settings([]), compose_settings(["head.agg=[50,10]", "schedule.min_steps=80"])
    assert identity(default, classes=10) == identity(released, classes=77) != identity(default, classes=77)


def test_a_released_run_of_many_classes_resumes_with_its_own_sizes(tmp_path, tiny_lm, caplog):
    rows = write_csv(tmp_path / "rows.csv", [(text, n % 12) for n, (text, _) in enumerate(sample_rows()[:48])])
    same, run = [f"pretrained={tiny_lm}", f"data.train={rows}", "data.folds=null", "baselines=[]"], tmp_path / "run"
    with pytest.raises(Stopped):
        train(run, *same, "head.agg=[50,10]", "schedule.min_steps=80", "trainer.max_time=0.001")
    with pytest.raises(BranchFitError, match="other settings"):
        train(run, *same)
    # As release 0.1 wrote it, with those sizes by default.
    record = json.loads((run / "run.json").read_bytes())
    (run / "run.json").write_text(json.dumps({"format": 1, "id": record["id"], "identity": record["identity"]}))
    assert train(run, *same) == train(run, *same) == run
    assert "keeps its sizes" in caplog.text
