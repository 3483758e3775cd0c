"""A group that the user names is the one that the run gets."""

from functools import cache

import pytest
import yaml
from hydra import compose, initialize_config_dir
from support.encoder_zoo import pretrained
from support.runs import QUICK, ROOT, SHORT_LM

from branchfit.settings.compose import compose_settings


def options(group):
    return sorted(path.stem for path in (ROOT / "conf" / group).glob("*.yaml"))


def chosen_head(*overrides):
    """As composed, since a language model's recipe would not pass for a classifier's."""
    return compose("config", overrides).head


@cache
def plain_head(name):
    return chosen_head(f"head={name}")


@pytest.mark.parametrize("experiment", options("experiment"))
def test_every_experiment_takes_every_head(experiment):
    with initialize_config_dir(str(ROOT / "conf"), version_base="1.3"):
        for head in options("head"):
            assert chosen_head(f"experiment={experiment}", f"head={head}") == plain_head(head)


def test_an_experiments_sizes_do_not_reach_another_encoder():
    own = compose_settings(["experiment=gluon", "encoder=awd_lstm_small"]).encoder
    assert own == compose_settings(["encoder=awd_lstm_small"]).encoder


def test_each_run_of_a_sweep_gets_the_schedule_of_its_own_encoder(tmp_path, tmp_path_factory, tiny_lm, branchfit_cli):
    hub = pretrained(tmp_path_factory, "masked")
    arguments = ["stage=finetune", f"pretrained={hub},{tiny_lm}", *QUICK[:-2], *SHORT_LM, "trainer.max_steps=1"]
    code, _, errors = branchfit_cli("train", "-m", *arguments, "save.report=false", f"out={tmp_path}")
    assert code == 0, errors
    configs = [yaml.safe_load(path.read_text()) for path in tmp_path.glob("*/config.yaml")]
    for config in configs:
        alone = compose_settings(["stage=finetune", SHORT_LM[0], f"pretrained={config['pretrained']}"])
        assert config["schedule"]["name"] == alone.schedule.name
    assert len({config["schedule"]["name"] for config in configs}) == 2
