"""Small runs for the tests, in this process or through the command."""

import copy
import csv
import json
import multiprocessing
import os
import subprocess
import sys
from multiprocessing import forkserver
from pathlib import Path
from unittest.mock import patch

import torch
from lightning_fabric.plugins.environments.lightning import find_free_network_port

from branchfit.settings.compose import compose_settings
from branchfit.store.tensors import read_tensors
from branchfit.training import launch
from branchfit.training.engine import loop

ROOT = Path(__file__).resolve().parents[2]
TRAIN, TEST = ROOT / "data/sample/train.csv", ROOT / "data/sample/test.csv"

TINY_ENCODER = ["encoder=awd_lstm_small", "encoder.embedding=16", "encoder.hidden=24", "encoder.layers=3"]
TINY_ENCODER += ["tokenizer.vocab_size=500"]
SHORT_LM = [f"data.train={TRAIN}", "schedule.batch_size=8", "schedule.window=20"]
QUICK = ["trainer.accelerator=cpu", "trainer.precision=32-true", "trainer.validations=2", "trainer.max_steps=8"]
QUICK += ["save.report=false"]


def overrides(*arguments):
    """`QUICK` and the arguments, of which the last to name a key wins."""
    return list({str(item).partition("=")[0]: str(item) for item in (*QUICK, *arguments)}.values())


def train(out, *arguments):
    return launch.train(compose_settings(overrides(f"out={out}", *arguments))).path


def start_ranks(count, function, *arguments):
    """Call a module-level function in `count` processes placed as torchrun would, with imports already paid for."""
    context = _forking_context() if os.name == "posix" else multiprocessing.get_context("spawn")
    shared = {**os.environ, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": find_free_network_port(), "WORLD_SIZE": count}
    processes = [
        context.Process(target=_as_rank, args=(shared | {"RANK": rank, "LOCAL_RANK": rank}, function, arguments))
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    return processes


def _forking_context():
    forkserver.set_forkserver_preload(["support.rank_imports"])
    # Older Pythons do not pass their import path on to the server.
    with patch.dict(os.environ, PYTHONPATH=os.pathsep.join(sys.path)):
        forkserver.ensure_running()
    return multiprocessing.get_context("forkserver")


def _as_rank(environment, function, arguments):
    os.environ.clear()
    os.environ.update({key: str(value) for key, value in environment.items()})
    torch.set_num_threads(1)
    function(*arguments)


def exit_codes(processes, seconds=300):
    for process in processes:
        process.join(seconds)
    codes = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return codes


def weights_by_rank(out, *arguments, count=2):
    """Train on `count` ranks. Gives, for each rank, its own weights after each phase."""
    assert exit_codes(start_ranks(count, _train_and_keep_weights, out, arguments)) == [0] * count
    return [torch.load(out.with_name(f"{out.name}-{rank}.pt")) for rank in range(count)]


def weights_after_each_phase():
    """A list that this process's training fills from now on."""
    phases, train_phase = [], loop._train_phase

    def train_and_keep(module, *arguments):
        train_phase(module, *arguments)
        phases.append(copy.deepcopy(module.steps.state_dict()))

    loop._train_phase = train_and_keep
    return phases


def _train_and_keep_weights(out, arguments):
    phases = weights_after_each_phase()
    launch.train(compose_settings(overrides(f"out={out}", *arguments)))
    torch.save(phases, out.with_name(f"{out.name}-{os.environ['RANK']}.pt"))


def command(*arguments, check=True, **options):
    """Run `branchfit` in a new process."""
    words = [sys.executable, "-m", "branchfit", *map(str, arguments)]
    done = subprocess.run(words, capture_output=True, encoding="utf-8", timeout=600, **options)
    assert not check or done.returncode == 0, done.stderr
    return done


def metrics(run):
    return json.loads((run / "metrics.json").read_text())


def warnings_of(run):
    return " ".join(json.loads((run / "run.json").read_text(encoding="utf-8"))["warnings"])


def final_weights(run):
    """Unrounded, from the last checkpoint."""
    tensors, _ = read_tensors(max((run / "checkpoints").glob("step-*")))
    return {name: tensor for name, tensor in tensors.items() if name.startswith("weights/")}


def assert_equal_weights(first, second):
    assert first and first.keys() == second.keys()
    assert [name for name in first if not torch.equal(first[name], second[name])] == []


def sample_rows(path=TRAIN):
    with path.open(encoding="utf-8", newline="") as file:
        return [(row["text"], row["label"]) for row in csv.DictReader(file)]


def write_csv(path, rows, header=("text", "label")):
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path
