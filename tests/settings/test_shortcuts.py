"""What the tests remember of Hydra's work changes no setting."""

import hydra
import pytest
from omegaconf import OmegaConf
from support.runs import QUICK, ROOT, TINY_ENCODER
from support.shortcuts import HYDRA_STEPS


def composed(overrides, folder=ROOT / "conf"):
    with hydra.initialize_config_dir(str(folder), version_base="1.3"):
        return hydra.compose("config", overrides, return_hydra_config=True)


@pytest.mark.parametrize(
    "overrides",
    [
        ["schedule.epochs=3", "stage=pretrain", *TINY_ENCODER, *QUICK],
        ["experiment=auto", "head=branching", "head.att=[4]", "data.folds=null", "++seed=2", "~save.report"],
        ["layers={index:[1]}", "layers=mix", "+task.extra={a:1}", "out=${data.train}"],
    ],
)
def test_settings_are_those_of_plain_hydra(monkeypatch, overrides):
    composed([*overrides, "trainer.threads=7"]).data.sample = 99
    remembered = OmegaConf.to_yaml(composed(overrides))
    for owner, name, step in HYDRA_STEPS:
        assert getattr(owner, name) is step
        monkeypatch.setattr(owner, name, step.__wrapped__)
    assert remembered == OmegaConf.to_yaml(composed(overrides))


def test_a_tests_own_file_is_read_again(tmp_path):
    for answer in (1, 2):
        (tmp_path / "config.yaml").write_text(f"answer: {answer}")
        assert composed([], tmp_path).answer == answer
