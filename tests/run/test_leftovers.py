"""What a killed write or a file manager leaves in a folder."""

import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

import branchfit
from branchfit import files
from branchfit.errors import BranchFitError
from branchfit.labelling.project import Project
from branchfit.serving.learning.store import FeedbackStore

WRITER = """
import sys, time
from pathlib import Path
from branchfit.files import atomic
with atomic(Path(sys.argv[1])) as scratch:
    scratch.mkdir()
    (scratch / "weights").write_text("half")
    print(flush=True)
    sys.stdin.read()
"""


@contextmanager
def writing(target):
    command = [sys.executable, "-c", WRITER, target]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        yield writer


def write_as_a_new_command(folder):
    files._remove_killed_writes.cache_clear()
    files.write_text(folder / "other", "")


def test_the_next_write_removes_a_killed_one_and_spares_a_live_one(tmp_path):
    with writing(tmp_path / "live") as live:
        with writing(tmp_path / "killed") as killed:
            killed.kill()
        assert len(list(tmp_path.glob(".*.partial"))) == 2
        write_as_a_new_command(tmp_path)
    assert live.returncode == 0
    assert sorted(os.listdir(tmp_path)) == ["live", "other"]
    assert os.listdir(tmp_path / "live") == ["weights"]


def test_a_write_of_another_machine_or_release_is_removed_after_a_day(tmp_path, monkeypatch):
    with writing(tmp_path / "killed") as killed:
        killed.kill()
    monkeypatch.setattr(files.platform, "node", lambda: "another-node")
    (tmp_path / f".{'a' * 12}.partial").write_text("release 0.2's")
    (tmp_path / ".notes.partial").write_text("the user's")
    write_as_a_new_command(tmp_path)
    assert len(list(tmp_path.glob(".*.partial"))) == 3
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    write_as_a_new_command(tmp_path)
    assert sorted(os.listdir(tmp_path)) == [".notes.partial", "other"]


def test_a_file_managers_files_do_not_fill_a_folder_and_a_users_do(tmp_path, tiny_classifier):
    model = branchfit.load(tiny_classifier)
    for overwrite in (False, True):
        for name in (".DS_Store", "._encoder", "Thumbs.db", "desktop.ini", f".{'a' * 12}.partial"):
            (tmp_path / name).touch()
        model.save(tmp_path, overwrite=overwrite)
        assert branchfit.load(tmp_path).labels == model.labels
    (tmp_path / ".git").mkdir()
    with pytest.raises(BranchFitError, match="is not empty"):
        model.save(tmp_path, overwrite=True)


def test_a_file_managers_files_do_not_fill_a_projects_folder(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with Project.open(tmp_path) as project:
        assert not project.labels.by_key


def test_a_file_managers_files_do_not_fill_a_learn_folder(tmp_path):
    (tmp_path / ".DS_Store").touch()
    with FeedbackStore.open(tmp_path, "fingerprint") as store:
        assert store.records == {}
