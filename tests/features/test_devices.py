"""The choice of a device, and the generators that a fit leaves alone, as far as a CPU can stand in."""

import random

import numpy as np
import pytest
import torch
from support.encoder_zoo import pretrained
from support.tickets import ticket_file, tickets

import branchfit
from branchfit.distributed.placement import rank_compute
from branchfit.distributed.ranks import Ranks
from branchfit.errors import BranchFitError
from branchfit.features import compute
from branchfit.features.compute import Compute
from branchfit.settings.trainer import TrainerSettings

V100, A10 = (7, 0), (8, 6)


@pytest.fixture
def gpus(monkeypatch):
    def install(*capabilities, builds="sm_75 sm_80 sm_90"):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capabilities[device.index or 0])
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "GPU")

    compute._warn_once.cache_clear()
    return install


@pytest.mark.parametrize(
    ("capability", "builds", "device"),
    [
        (V100, "sm_75 sm_80 compute_80", "cpu"),
        (V100, "sm_70 sm_80", "cuda"),
        (A10, "sm_80", "cuda"),
        ((8, 0), "sm_86", "cpu"),
        ((12, 0), "sm_80 sm_90", "cpu"),
        ((12, 0), "sm_90 compute_90", "cuda"),
        ((12, 1), "sm_120", "cuda"),
        ((10, 3), "sm_100a compute_90a", "cpu"),
        ((9, 4), "gfx90a gfx942", "cuda"),
    ],
)
def test_auto_takes_only_a_gpu_that_torch_has_kernels_for(gpus, caplog, capability, builds, device):
    gpus(capability, builds=builds)
    assert str(Compute.choose().device) == str(Compute.choose().device) == device
    assert caplog.text.count("has no kernels") == (device == "cpu")


def test_a_usable_gpu_is_found_behind_an_unusable_one(gpus):
    gpus(V100, A10)
    with pytest.raises(BranchFitError, match=r"no kernels for the GPU, of compute capability 7\.0"):
        Compute.choose("cuda")
    assert str(Compute.choose().device) == "cuda:1"
    for trainer in (TrainerSettings(), TrainerSettings(accelerator="cuda", devices=(1,))):
        assert str(rank_compute(trainer, Ranks()).device) == "cuda:1"


@pytest.mark.parametrize(("asked", "device"), [("auto", "cuda:0"), ("cpu", "cpu"), ("cuda:1", "cuda:1")])
def test_fit_trains_on_the_device_that_is_named(gpus, branchfit_cli, monkeypatch, tmp_path, asked, device):
    gpus(A10, A10)
    started = []
    monkeypatch.setattr("branchfit.training.fit_run.fit_in_folder", started.append)
    assert branchfit_cli("fit", ticket_file(tmp_path), "--device", asked)[0] == 0
    assert str(rank_compute(started[0].trainer, Ranks()).device) == device


@pytest.mark.parametrize("encoder", ["forward", "pair", "headless"])
def test_fitting_in_python_leaves_the_callers_generators_alone(monkeypatch, tmp_path_factory, encoder):
    def states():
        return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()

    location = pretrained(tmp_path_factory, encoder)
    reseeded = []
    monkeypatch.setattr(torch.cuda, "manual_seed_all", reseeded.append)
    before = states()
    texts, labels = zip(*tickets(12), strict=True)
    branchfit.fit(texts, labels, pretrained=location, settings={"trainer.max_steps": 2})
    assert not reseeded
    assert states() == before
