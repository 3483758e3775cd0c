"""How long a fit will take, from the tokens that each layer of the encoder has to read."""

from statistics import fmean

import torch

from branchfit.core.planning.plan import Plan
from branchfit.features.states import Tokens
from branchfit.fitting.adapter import adapted_layers, adapter_steps, batch_size, has_many_rows
from branchfit.nn.encoders.hub import HubSpec
from branchfit.nn.kernels.bf16 import bf16_is_faster

# On one core with AVX2, for a token through all of an encoder of 12 layers of 384: frozen, and training an adapter.
READING_SECONDS = 1 / 2700
LEARNING_SECONDS = 1 / 800
# A step also reads the names of its classes.
WITH_NAMES = 1.25
USUAL_WORK = 12 * 384**2
# The attention, the linear parts and the baselines, for a row in a fold.
ROW_SECONDS = 0.01
# Imports, the scores and the report.
FIXED_SECONDS = 12
# What each further core adds, and a guess at a GPU.
CORE_EFFICIENCY = 0.7
GPU_SPEEDUP = 50
# A CPU that is quick in bf16 is recent, and quicker at all the rest too.
RECENT_CPU_SPEEDUP = 2.5
# An encoder's depth matters only as the share of it that has the adapter.
USUAL_DEPTH = 12


def time_estimate(plan: Plan, tokens: Tokens) -> str:
    """A sentence."""
    seconds = _seconds(plan, [len(tokens[document]) for document in range(len(tokens))])
    effort = plan.context.settings.effort
    if seconds < 90:
        return f"This should take about {max(round(seconds, -1), 10):.0f} seconds."
    length = f"{seconds / 60:.0f} minutes" if seconds < 7200 else f"{seconds / 3600:.0f} hours"
    has_quicker = effort != "quick" and plan.adapted
    return f"This should take about {length}." + (" --effort quick gives a look sooner." if has_quicker else "")


def _seconds(plan: Plan, lengths: list[int]) -> float:
    settings = plan.context.settings
    spec = settings.schedule.adapter
    read_tokens = float(sum(lengths))
    learned_tokens = 0.0
    fold_rows = 0
    for head in plan.heads:
        train = [lengths[document] for document in head.documents["train"]]
        classes = len(head.task.labels)
        for rows in map(len, head.training_rows):
            fold_rows += rows
            if spec and head.name in plan.adapted:
                many_rows = has_many_rows(spec, head.training_rows)
                share = adapted_layers(spec, USUAL_DEPTH, many_rows, classes, settings.effort) / USUAL_DEPTH
                steps = settings.trainer.max_steps or adapter_steps(spec, rows, many_rows, share, settings.effort)
                texts = steps * min(batch_size(classes), rows) * WITH_NAMES
                learned_tokens += share * texts * fmean(min(length, spec.tokens) for length in train)
                read_tokens += share * sum(train)
    encoder = plan.pretrained.manifest.encoder if plan.pretrained else None
    size = encoder.work_a_token / USUAL_WORK if isinstance(encoder, HubSpec) else 1
    encoding = size * (READING_SECONDS * read_tokens + LEARNING_SECONDS * learned_tokens)
    on_cpu = plan.context.compute.device.type == "cpu"
    speedup = 1 + CORE_EFFICIENCY * (torch.get_num_threads() - 1) if on_cpu else GPU_SPEEDUP
    seconds = FIXED_SECONDS + ROW_SECONDS * fold_rows + encoding / speedup
    return seconds / RECENT_CPU_SPEEDUP if on_cpu and bf16_is_faster() else seconds
