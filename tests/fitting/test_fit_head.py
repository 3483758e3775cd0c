"""A head fitted in memory: as the stage fits it, and beside other threads."""

import os
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from copy import deepcopy
from threading import Barrier

import numpy as np
import pytest
import torch
from support.runs import assert_equal_weights, overrides, sample_rows, train, write_csv

from branchfit.errors import BranchFitError
from branchfit.features.compute import Compute
from branchfit.features.pooling import read_logits
from branchfit.features.states import LiveStates, MemoryStates
from branchfit.fitting.examples import Examples
from branchfit.fitting.head import fit_head
from branchfit.fitting.start import Recipe
from branchfit.inference.model import Model
from branchfit.nn.encoders.base import LayerKey
from branchfit.nn.heads import HeadSpec
from branchfit.nn.layers import LayersSpec
from branchfit.settings.compose import compose_settings
from branchfit.spec import members
from branchfit.store.encoder import find_encoder
from branchfit.tasks.single_label import SingleLabel

TASK = SingleLabel(labels=("a", "b"), threshold=None)


def planted(rows=48):
    """States of two layers, in which one token of each document tells its class."""
    generator, targets = torch.Generator().manual_seed(0), torch.arange(rows) % 2
    layers = []
    for row, target in enumerate(targets):
        own = {LayerKey(layer): torch.randn(3 + row % 9, 8 + 4 * layer, generator=generator) for layer in (0, 1)}
        own[LayerKey(1)][row % 3, target] += 12
        layers.append(own)
    tokens = [np.zeros(len(own[LayerKey(0)]), np.int32) for own in layers]
    return MemoryStates(tokens, layers, [8, 12]), Examples(range(rows), targets)


def accuracy(head, states, rows):
    return (read_logits(states, rows.documents, [head.readout])[0].argmax(1) == rows.targets).float().mean()


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["data.label=rare", "seed=3", "trainer.max_steps=null"],
        ["head=hybrid", "head.class_names=false", "head.att=[4]", "head.agg=[4]"],
        ["head=concat", "layers=mix", "task.class_weights=balanced", "schedule.clip=0.5"],
        ["head=self_attention_small", "task=multi_label", "data.label=tags", "layers=cells"],
        ["head=dot_product", "task=regression", "data.label=length", "layers=concat"],
    ],
    ids=" ".join,
)
def test_it_equals_the_stages_head(tmp_path, tiny_lm, arguments):
    header = ("text", "label", "rare", "tags", "length")
    rows = [
        (text, label, n % 5 == 0, f"{label};{n % 3}", len(text)) for n, (text, label) in enumerate(sample_rows()[:90])
    ]
    files = [
        f"data.{role}={write_csv(tmp_path / f'{role}.csv', own, header)}"
        for role, own in {"train": rows[:60], "validation": rows[60:]}.items()
    ]
    # A cache of its own: states from another test's batches differ in their last digit.
    arguments = [f"pretrained={tiny_lm}", "baselines=[]", f"cache={tmp_path}/cache", *files, *arguments]
    compute = Compute.choose("cpu", "fp32")
    [staged] = Model(train(tmp_path / "run", *arguments), compute).load_heads().values()

    settings, saved = compose_settings(overrides(*arguments)), find_encoder(tiny_lm)
    cells = [settings.task.cell({"": str(row[header.index(*settings.data.label)])}) for row in rows]
    task, encoder = settings.task.fitted(cells[:60]), saved.load()
    tokens, selection = saved.tokenizer.encode([row[:1] for row in rows]), settings.layers.selection(3)
    states = MemoryStates.read(LiveStates(tokens, encoder, [selection], compute, most_padding=8192))
    examples = [Examples(own, task.targets([cells[at] for at in own])) for own in (range(60), range(60, 90))]
    fitted = fit_head(states, examples[0], task, settings.recipe, held_out=examples[1])

    assert_equal_weights(fitted.readout.state_dict(), staged.readout.state_dict())
    assert fitted.task == staged.description.task


def test_the_default_recipe_is_the_commands():
    assert Recipe() == compose_settings([]).recipe


def test_eight_threads_each_get_the_head_that_they_get_alone():
    states, rows = planted()
    heads = [kind() for kind in members(HeadSpec)]
    recipes = [Recipe(LayersSpec(kind="mix"), heads[n % len(heads)], seed=n, max_steps=15) for n in range(8)]
    together = Barrier(8)

    def fit(recipe):
        return fit_head(states, rows, TASK, recipe, held_out=rows).readout.state_dict()

    def fit_together(recipe):
        together.wait()
        return fit(recipe)

    alone = list(map(fit, recipes))
    with ThreadPoolExecutor(8) as pool:
        for found, wanted in zip(pool.map(fit_together, recipes), alone, strict=True):
            assert_equal_weights(found, wanted)
    assert not torch.equal(alone[0]["calibration"], alone[len(heads)]["calibration"])


@pytest.mark.parametrize("head", members(HeadSpec))
def test_the_global_generators_are_left_alone(head):
    def generators():
        return (
            torch.get_rng_state().tolist(),
            np.random.get_state()[1].tolist(),
            np.random.get_state()[2],
            random.getstate(),
        )

    (states, rows), before = planted(), generators()
    fit_head(states, rows, TASK, Recipe(LayersSpec(kind="mix"), head(), max_steps=3), held_out=rows)
    assert generators() == before


def test_it_imports_no_framework_and_writes_no_file(tmp_path):
    script = """
import sys
import numpy as np, torch
# PyTorch makes an empty folder of its own when a process builds its first optimiser.
torch.optim.SGD([torch.zeros(1)])
written = []
def note(event, arguments):
    if event == "open" and arguments[2] & 3 or event == "os.mkdir":
        written.append(arguments[0])
sys.addaudithook(note)
from branchfit.features.states import MemoryStates
from branchfit.fitting.head import Examples, fit_head
from branchfit.fitting.start import Recipe
from branchfit.tasks.single_label import SingleLabel
states = MemoryStates([np.zeros(3)] * 8, [{(0, False, None): own} for own in torch.randn(8, 3, 4)], [4])
rows = Examples(range(8), torch.arange(8) % 2)
fit_head(states, rows, SingleLabel(labels=("a", "b"), positive_label="a"), Recipe(), held_out=rows)
print(written, {"pytorch_lightning", "lightning_fabric", "hydra", "omegaconf"} & sys.modules.keys())
"""
    environment = os.environ | dict.fromkeys(("HOME", "TMPDIR", "BRANCHFIT_CACHE"), str(tmp_path))
    done = subprocess.run(
        [sys.executable, "-B", "-c", script], env=environment, cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout.strip() == "[] set()", done.stderr
    assert not any(path.is_file() for path in tmp_path.rglob("*"))


def test_it_goes_on_from_a_starting_head_which_stays_as_it_was():
    states, rows = planted()
    first = fit_head(states, rows, TASK, Recipe())
    before = deepcopy(first.readout.state_dict())
    new, continued = (fit_head(states, rows, TASK, Recipe(max_steps=1), start=start) for start in (None, first.readout))
    assert accuracy(continued, states, rows) > 0.95 > accuracy(new, states, rows)
    assert not torch.equal(continued.readout.head.output.weight, first.readout.head.output.weight)
    assert_equal_weights(first.readout.state_dict(), before)


def test_it_learns_where_the_caller_has_turned_gradients_off():
    states, rows = planted()
    with torch.no_grad():
        assert accuracy(fit_head(states, rows, TASK, Recipe(), held_out=rows), states, rows) > 0.95


def test_what_it_cannot_fit_is_refused():
    states, rows = planted()
    start = fit_head(states, rows, TASK, Recipe(max_steps=1)).readout
    with pytest.raises(BranchFitError, match="has 2 outputs, and the task 3"):
        fit_head(states, rows, SingleLabel(labels=("a", "b", "c")), Recipe(), start=start)
    with pytest.raises(BranchFitError, match="schedule=head_only"):
        fit_head(states, rows, TASK, compose_settings(["schedule=gradual"]).recipe)
    with pytest.raises(BranchFitError, match="no row"):
        fit_head(states, Examples([], rows.targets[:0]), TASK, Recipe())
