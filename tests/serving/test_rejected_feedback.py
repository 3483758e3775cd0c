"""The service's side of a refit whose head fails its check against the old one."""

import sqlite3
from contextlib import closing

import numpy as np
import pytest
from support.deployed import random_head, served, wait_until
from support.feedback import as_owner, learned, scores, settled, state

from branchfit.inference.updating import RejectedUpdateError, updated_head
from branchfit.serving.learning import refitter, store

pytestmark = pytest.mark.usefixtures("prompt")
ENOUGH_EVIDENCE = 4


@pytest.fixture
def learn(tmp_path):
    return tmp_path / "learned"


@pytest.fixture(autouse=True)
def refits(monkeypatch):
    """The labels of each refit. The check takes a few rows of `neg` for harm, and more for a new meaning."""
    calls = []

    def checked(head, tokens, outputs, cells, redefine):
        calls.append(cells)
        if 0 < cells.count("neg") < ENOUGH_EVIDENCE and "neg" not in redefine:
            raise RejectedUpdateError("typical texts would change class")
        return updated_head(head, tokens, outputs, cells, redefine=redefine)

    monkeypatch.setattr(refitter, "updated_head", checked)
    monkeypatch.setattr(refitter, "RETRY_SECONDS", 0)
    return calls


def progress(status):
    """The version in service, the rows that it learned, and those that are rejected."""
    [serving] = [version for version in status["versions"] if version["version"] == status["version"]]
    return status["version"], serving["corrections"], status["rejected"]


def stored_rows(learn):
    with closing(sqlite3.connect(learn / store.DATABASE)) as database:
        return database.execute("SELECT count(*) FROM corrections").fetchone()[0]


def test_a_rejected_head_is_not_served_nor_refitted_again_and_its_rows_and_reason_last(single, learn, refits):
    with served(single, learn=learn) as client:
        learned(client, "anna", ["a"], ["pos"])
        before = scores(client, "anna")
        status = settled(client, "anna", ["b", "c"], ["neg", "neg"])
        assert (status["error"], status["pending"]) == ("typical texts would change class", 0)
        assert progress(status) == (1, 1, 2)
        learned(client, "bob", ["a"], ["pos"])
        assert 'branchfit_refits_total{outcome="rejected"} 1.0' in client.get("/metrics").text
        np.testing.assert_array_equal(scores(client, "anna"), before)
    with served(single, learn=learn) as client:
        learned(client, "bob", ["a"], ["pos"])
        assert state(client, "anna") == status
        np.testing.assert_array_equal(scores(client, "anna"), before)
    assert sum("neg" in cells for cells in refits) == 1


def test_rejected_rows_hold_up_no_later_feedback_and_are_learned_once_it_bears_them_out(single, learn, refits):
    with served(single, learn=learn) as client:
        learned(client, "anna", ["a"], ["pos"])
        assert progress(settled(client, "anna", ["a", "b"], ["neg", "neg"])) == (1, 1, 2)
        status = learned(client, "anna", ["c"], ["pos"])
        # The first text is back to its last label that was not rejected.
        assert refits[-2:] == [["neg", "neg", "pos"], ["pos", "pos"]]
        assert progress(status) == (2, 2, 2) and status["versions"][-1]["left_out"] == 2
        assert progress(learned(client, "anna", ["d", "e"], ["neg", "neg"])) == (3, 5, 0)


def test_a_redefinition_lasts_until_a_version_before_it_is_restored(single, learn):
    with served(single, learn=learn) as client:
        learned(client, "anna", ["a"], ["pos"])
        assert progress(settled(client, "anna", ["b", "c"], ["neg", "neg"])) == (1, 1, 2)
        assert progress(learned(client, "anna", ["b"], ["neg"], redefine=["neg"])) == (2, 3, 0)
    with served(single, learn=learn) as client:
        status = learned(client, "anna", ["d"], ["neg"])
        assert (progress(status), status["redefined"]) == ((3, 4, 0), ["neg"])
        assert settled(client, "bob", ["b"], ["neg"])["error"]
        as_owner(client, learn).post("/restore", json={"head": "anna", "version": 1}).raise_for_status()
        status = settled(client, "anna", ["e"], ["neg"])
        assert (progress(status), status["redefined"]) == ((1, 1, 1), [])
        status = client.post("/restore", json={"head": "anna", "version": 1}).json()
        assert (status["error"], status["rejected"]) == (None, 0)


def test_a_head_that_is_rejected_on_a_new_base_keeps_its_version_until_the_next_base(monkeypatch, single, learn):
    def rejecting(*_, **__):
        raise RejectedUpdateError("not on this base")

    with served(single, learn=learn) as client:
        learned(client, "anna", ["a"], ["pos"])
        with monkeypatch.context() as patch:
            patch.setattr(refitter, "updated_head", rejecting)
            random_head(single, "plain", seed=1)
            wait_until(lambda: state(client, "anna")["error"])
            assert progress(state(client, "anna")) == (1, 1, 0) and not client.service.learned.due()
        random_head(single, "plain", seed=2)
        wait_until(lambda: state(client, "anna")["version"] == 2)
        assert state(client, "anna")["error"] is None


def test_rejected_rows_are_bounded(monkeypatch, single, learn):
    monkeypatch.setattr(store, "MOST_CORRECTIONS", 2)
    with served(single, learn=learn) as client:
        for text in "abcde":
            assert settled(client, "anna", [text], ["neg"])["error"]
    assert stored_rows(learn) == 2


def test_the_store_asks_a_mac_s_disk_to_flush(learn):
    with store.FeedbackStore.open(learn, "fingerprint") as opened:
        assert opened._all("PRAGMA fullfsync") == [(1,)]
