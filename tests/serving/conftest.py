import pytest
from support.deployed import random_encoder, random_head

from branchfit.serving.engine import heads
from branchfit.serving.learning import refitter


@pytest.fixture
def single(tmp_path):
    random_head(random_encoder(tmp_path / "model"), "plain")
    return tmp_path / "model"


@pytest.fixture
def prompt(monkeypatch):
    """The service's threads look for work without delay."""
    monkeypatch.setattr(heads, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(refitter, "PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(refitter, "_REST", 0)
