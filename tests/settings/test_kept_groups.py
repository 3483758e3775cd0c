"""The tests' quick way to compose settings gives what Hydra gives."""

import hydra
import pytest
from omegaconf import OmegaConf
from support.runs import QUICK, ROOT, TINY_ENCODER
from support.shortcuts import composed_from_kept_groups


@pytest.fixture(autouse=True)
def initialised():
    with hydra.initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        yield


@pytest.mark.parametrize(
    "overrides",
    [
        ["schedule.epochs=3", "stage=pretrain", *TINY_ENCODER, *QUICK],
        ["experiment=auto", "head=branching", "head.att=[4]", "data.folds=null", "++seed=2", "~save.report"],
        ["layers={index:[1]}", "layers=mix", "+task.extra={a:1}", "out=${data.train}"],
    ],
    ids=str,
)
def test_it_gives_hydras_settings_and_a_copy_each_time(overrides):
    composed_from_kept_groups("config", overrides).seed = 99
    kept, wanted = (compose("config", overrides) for compose in (composed_from_kept_groups, hydra.compose))
    assert OmegaConf.to_yaml(kept, resolve=True) == OmegaConf.to_yaml(wanted, resolve=True)


@pytest.mark.parametrize("mistake", ["sede=1", "head=none", "seed=1,2", "head=concat,hybrid", "seed=(", "+seed=1"])
def test_it_names_a_mistake_as_hydra_does(mistake):
    with pytest.raises(hydra.errors.HydraException) as wanted:
        hydra.compose("config", [mistake])
    with pytest.raises(wanted.type) as kept:
        composed_from_kept_groups("config", [mistake])
    assert str(kept.value) == str(wanted.value)
