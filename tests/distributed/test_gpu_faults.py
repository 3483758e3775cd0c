"""Faults that only a GPU or a real cluster has, as far as a CPU can stand in."""

import errno
import json
import signal
import subprocess
import sys
import time

import pytest
import torch
from support.encoder_zoo import pretrained
from support.ranks import GRADUAL, PRETRAIN, as_on_a_gpu, posix_only, record_steps, with_lively_states
from support.runs import exit_codes, overrides, start_ranks, train

from branchfit import locks
from branchfit.core.context import Context
from branchfit.core.planning.setup import set_up
from branchfit.distributed.placement import hidden_gpus
from branchfit.distributed.ranks import Ranks
from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.fitting.optimiser import clip_gradients
from branchfit.run.stop import Stop
from branchfit.settings.compose import compose_settings
from branchfit.training.launch import requeue_or_advise


def test_recomputing_draws_the_same_dropout_masks(tmp_path, tiny_lm):
    arguments = [f"pretrained={with_lively_states(tiny_lm, tmp_path / 'lm')}", *GRADUAL, "trainer.max_steps=4"]
    record_steps(tmp_path / "kept", arguments)
    with as_on_a_gpu():
        record_steps(tmp_path / "recomputed", [*arguments, "trainer.accumulate_grad_batches=2"])
    kept, recomputed = (torch.load(tmp_path / f"{name}-0.pt") for name in ("kept", "recomputed"))
    assert any("encoder" in name for name in kept[-1])
    torch.testing.assert_close(recomputed, kept, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("encoder", "asked", "generation", "expected"),
    [
        ("forward", "auto", 8, "fp16"),
        ("causal", "auto", 8, "bf16"),
        ("causal", "auto", 7, "fp32"),
        ("causal", "fp16", 8, "fp16"),
    ],
)
def test_only_an_lstm_gets_fp16_unasked(monkeypatch, tmp_path_factory, encoder, asked, generation, expected):
    settings = compose_settings([f"pretrained={pretrained(tmp_path_factory, encoder)}"])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (generation, 0))
    setup = set_up(Context(settings, Ranks(), compute := Compute.choose("cuda", asked)))
    loaded = setup.pretrained.load()
    monkeypatch.setattr(loaded, "to", lambda device: loaded)
    assert setup.context.compute.precision == compute.prepare_frozen(loaded, 500).precision == expected


def test_gpus_that_are_hidden_from_each_other_are_named(monkeypatch):
    def trouble(visible, per_node):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
        return hidden_gpus(Ranks(0, 8, 0, per_node), torch.device("cuda"))

    assert "--gpus-per-task" in trouble(1, 4) and trouble(4, 4) is None and trouble(1, 1) is None


def test_without_scontrol_the_user_is_told_to_submit_again(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    monkeypatch.setenv("PATH", str(tmp_path))
    requeue_or_advise(tmp_path, Stop.REQUEUE)
    assert "did not requeue job 7 (scontrol cannot be run here): submit it again" in caplog.text


def test_clipping_works_on_a_device_without_foreach_kernels():
    layer = torch.nn.Linear(2, 2, device="meta")
    layer(torch.ones(2, device="meta")).sum().backward()
    clip_gradients(layer, schedule := compose_settings(PRETRAIN).schedule)
    assert schedule.clip and layer.weight.grad.is_meta


def no_flock(*_):
    raise OSError(errno.ENOSYS, "Function not implemented")


def die_holding(path):
    import fcntl
    import socket

    fcntl.flock, socket.gethostname, locks._LEASE_SECONDS = no_flock, lambda: "another-node", 2
    with locks.locked(path):
        signal.raise_signal(signal.SIGKILL)


@pytest.mark.slow
@posix_only
def test_without_flock_a_live_run_keeps_its_folder_and_a_killed_one_frees_it(tmp_path, monkeypatch):
    monkeypatch.setattr("fcntl.flock", no_flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 2)
    arguments = [*PRETRAIN, "trainer.max_steps=1", f"cache={tmp_path / 'cache'}"]
    (run := tmp_path / "run").mkdir()
    with locks.locked(run / ".lock"), pytest.raises(BranchFitError, match="another process is training"):
        train(run, *arguments)
    assert exit_codes(start_ranks(1, die_holding, run / ".lock")) == [-signal.SIGKILL]
    assert "another-node" in (run / ".lock.lease").read_text()
    time.sleep(1.1)
    assert (train(run, *arguments) / "metrics.json").is_file()


@posix_only
def test_a_rank_waits_for_its_parent_on_another_handle_than_standard_input():
    script = """if True:
        import os, sys, time, types
        from branchfit.cli import _worker
        def train(settings):
            print(os.path.samestat(os.fstat(0), os.stat(os.devnull)), flush=True)
            time.sleep(300)
        sys.modules["branchfit.training.launch"] = types.SimpleNamespace(train=train)
        _worker.main()
    """
    brief = {"settings": compose_settings(overrides(*PRETRAIN)).model_dump_json(), "said": []}
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as rank:
        rank.stdin.write(json.dumps(brief).encode() + b"\n")
        rank.stdin.flush()
        assert rank.stdout.readline() == b"True\n"
        rank.stdin.close()
        assert rank.wait(60) == 1
