"""What only a GPU can show, each against the same run on the CPU."""

import os
import shutil
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from support.encoder_zoo import hub_folder, pretrained
from support.ranks import (
    COMPARABLE,
    FEW_ROWS,
    GRADUAL,
    PRETRAIN,
    record_steps,
    starting_from,
    train_as_rank,
    with_lively_states,
)
from support.runs import (
    TEST,
    assert_equal_weights,
    command,
    exit_codes,
    final_weights,
    metrics,
    sample_rows,
    start_ranks,
    train,
)

import branchfit
from branchfit.run.stop import Stopped
from branchfit.training.engine.checkpoints import load_checkpoint

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU"),
    # cuDNN says this when it has to copy the weights for every window.
    pytest.mark.filterwarnings("error:RNN module weights are not part of single contiguous chunk"),
]

ON_GPU = "trainer.accelerator=gpu"
STAGES = {"pretrain": [*PRETRAIN, "schedule.gist_weight=1"], "head_only": FEW_ROWS, "gradual": GRADUAL}
# Shares of the gradient's norm. In training, cuDNN's fp32 multiplies in TF32, which has fp16's digits.
TOLERANCES = {"32-true": 0.02, "16-mixed": 0.03, "bf16-mixed": 0.1}


@pytest.fixture
def model(tmp_path, tiny_lm):
    return with_lively_states(tiny_lm, tmp_path / "lm")


def gradient_errors(steps, expected):
    """For each step, the distance as a share of the norm. Steps that fp16's loss scaler skipped are left out."""
    errors = []
    for own, reference in zip(steps, expected, strict=True):
        assert own.keys() == reference.keys()
        names = [name for name in reference if not name.startswith("buffer/")]
        own, reference = (torch.cat([step[name].flatten() for name in names]) for step in (own, reference))
        if own.isfinite().all():
            errors.append(((own - reference).norm() / reference.norm()).item())
    return errors


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("stage", STAGES)
def test_gradients_agree_with_the_cpu(tmp_path, model, stage, precision):
    arguments = [*starting_from(model, STAGES[stage]), *COMPARABLE, "schedule.batch_size=23", "trainer.max_steps=16"]
    record_steps(tmp_path / "cpu", arguments)
    record_steps(tmp_path / "gpu", [*arguments, ON_GPU, f"trainer.precision={precision}", "trainer.devices=1"])
    errors = gradient_errors(*(torch.load(tmp_path / f"{name}-0.pt") for name in ("gpu", "cpu")))
    assert len(errors) >= 4
    assert np.median(errors) < TOLERANCES[precision]


@pytest.mark.parametrize("encoder", ["forward", "masked"])
def test_recomputing_draws_the_same_dropout_masks(tmp_path, tmp_path_factory, encoder):
    arguments = [f"pretrained={pretrained(tmp_path_factory, encoder)}", *GRADUAL, ON_GPU, "schedule.lr=1e-10"]
    for name, parts in (("kept", 1), ("recomputed", 2)):
        record_steps(tmp_path / name, [*arguments, f"trainer.accumulate_grad_batches={parts}"])
    errors = gradient_errors(*(torch.load(tmp_path / f"{name}-0.pt") for name in ("recomputed", "kept")))
    assert len(errors) >= 4 and max(errors) < TOLERANCES["32-true"]


def test_a_transformer_whose_states_pass_fp16_s_range_trains_an_adapter(tmp_path, tmp_path_factory):
    folder = shutil.copytree(hub_folder(tmp_path_factory, "causal"), tmp_path / "large")
    weights = load_file(folder / "model.safetensors")
    weights["model.layers.0.mlp.down_proj.weight"] *= 1e6
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    adapter = ["experiment=auto", "schedule=adapter", "schedule.adapter.steps=4", "data.sample=40"]
    run = train(tmp_path / "run", *adapter, f"pretrained=hf:{folder}", ON_GPU, "trainer.precision=auto")
    assert np.isfinite(branchfit.load(run, device="cuda").predict_proba(["A fine film."])).all()


def test_the_doctor_passes(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert "under CUDA" in command("doctor", f"out={tmp_path}", ON_GPU).stdout


@pytest.mark.parametrize("loss", ["schedule.sampled_pieces=null", "schedule.sampled_pieces=100"])
def test_a_language_model_learns_at_the_default_precision(tmp_path, loss):
    quick = ["encoder.layers=1", "schedule.lr=0.03", "schedule.drop_mult=0", "trainer.max_steps=200"]
    train(tmp_path, *PRETRAIN, *quick, ON_GPU, "trainer.precision=auto", "trainer.devices=1", loss)
    assert metrics(tmp_path)["validation/perplexity"] < 0.75 * metrics(tmp_path)["validation/perplexity_before"]


def test_a_run_resumes_with_its_loss_scale(tmp_path):
    arguments = [*PRETRAIN, ON_GPU, "trainer.precision=16-mixed", "trainer.devices=1"]
    with pytest.raises(Stopped):
        train(tmp_path / "broken", *arguments, "trainer.max_time=0.001")
    broken, unbroken = (train(tmp_path / name, *arguments) for name in ("broken", "unbroken"))
    scales = [load_checkpoint(run / "checkpoints").precision for run in (broken, unbroken)]
    assert scales[0] == scales[1] != {}
    torch.testing.assert_close(final_weights(broken), final_weights(unbroken), atol=2e-3, rtol=0)


def test_a_classifier_trained_on_a_gpu_predicts_the_same_on_the_cpu(tmp_path, model):
    train(tmp_path, f"pretrained={model}", *GRADUAL, ON_GPU, "trainer.precision=auto", "trainer.max_steps=30")
    texts = [text for text, _ in sample_rows(TEST)]
    on_cpu, on_gpu = (
        branchfit.load(tmp_path, device=on, precision="fp32").predict_proba(texts) for on in ("cpu", "cuda")
    )
    np.testing.assert_allclose(on_gpu, on_cpu, atol=1e-4)


def on_one_gpu(function, out, arguments):
    """As two Slurm tasks that were both given GPU 0."""
    os.environ["LOCAL_RANK"] = "0"
    with patch("branchfit.distributed.process_group.backend_for", return_value="gloo"):
        function(out, arguments)


def record_steps_on_one_gpu(out, arguments):
    with patch("branchfit.training.launch.check_own_gpus"):
        on_one_gpu(record_steps, out, arguments)


@pytest.mark.parametrize("record", [record_steps_on_one_gpu, record_steps], ids=["gloo_on_one_gpu", "nccl"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_step_on_two_ranks_equals_the_step_on_one(tmp_path, model, stage, record):
    if record is record_steps and torch.cuda.device_count() < 2:
        pytest.skip("NCCL needs two GPUs")
    arguments = [*starting_from(model, STAGES[stage]), *COMPARABLE, "schedule.batch_size=23", ON_GPU]
    assert exit_codes(start_ranks(2, record, tmp_path / "two", arguments)) == [0, 0]
    record_steps(tmp_path / "one", [*arguments, "trainer.devices=1"])
    alone, first, second = (torch.load(tmp_path / f"{name}.pt") for name in ("one-0", "two-0", "two-1"))
    assert_equal_weights(first[-1], second[-1])
    errors = gradient_errors(first, alone)
    assert len(errors) == len(alone)
    assert max(errors) < TOLERANCES["32-true"]


def test_ranks_that_share_a_gpu_are_refused(tmp_path):
    assert exit_codes(start_ranks(2, on_one_gpu, train_as_rank, tmp_path / "run", [*PRETRAIN, ON_GPU])) == [1, 1]
    assert "2 ranks share 1 GPU" in (tmp_path / "error-0").read_text()
