import logging
import os
import sys

import pytest
from hypothesis import settings
from support.shortcuts import take_shortcuts

from branchfit.cli.app import main
from branchfit.cli.imports import quick_imports

# Nothing heavy is imported up here. The process that starts the workers needs none of it, and NumPy, SciPy and torch
# read this variable as they load. Without it, each worker's idle threads spin on the other workers' cores.
os.environ["OMP_NUM_THREADS"] = "1"
# Some tests import ONNX Runtime themselves.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
take_shortcuts()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with quick_imports():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Before `-m` selects among them."""
    for item in items:
        if "browser" in item.fixturenames or any(map(item.get_closest_marker, ("slurm", "hub", "wheel"))):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def isolated(tmp_path_factory):
    """The tests use a cache of their own, and no service."""
    os.environ["BRANCHFIT_CACHE"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["WANDB_ERROR_REPORTING"] = "false"


@pytest.fixture(autouse=True)
def plain_logging():
    """A command takes the logger over, which would hide later tests' messages from `caplog`."""
    log = logging.getLogger("branchfit")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.INFO)


@pytest.fixture(scope="session")
def tiny_lm(tmp_path_factory, isolated):
    from support.runs import SHORT_LM, TINY_ENCODER, train

    return train(tmp_path_factory.mktemp("lm"), "stage=pretrain", *TINY_ENCODER, *SHORT_LM)


@pytest.fixture(scope="session")
def tiny_classifier(tmp_path_factory, tiny_lm):
    from support.runs import train

    return train(tmp_path_factory.mktemp("classifier"), f"pretrained={tiny_lm}", "trainer.max_steps=30")


@pytest.fixture
def branchfit_cli(monkeypatch, capfd):
    """Run the command in this process, which saves its imports. Gives the exit code, stdout and stderr."""

    def run(*arguments):
        capfd.readouterr()
        monkeypatch.setattr(sys, "argv", ["branchfit", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code or 0, *capfd.readouterr()

    return run


@pytest.fixture
def encoded(monkeypatch):
    """The length of each text that the encoder is given."""
    from branchfit.nn.encoders.awd_lstm import AwdLstm

    lengths, forward = [], AwdLstm.forward

    def counting(self, ids, mask, *arguments):
        lengths.extend(mask.sum(1).tolist())
        return forward(self, ids, mask, *arguments)

    monkeypatch.setattr(AwdLstm, "forward", counting)
    return lengths
