"""A quick screen of hub encoders and their layers, on training rows alone.

    python benchmarks/layers.py DATA/imdb/train.parquet FacebookAI/roberta-base intfloat/e5-base-v2

Each model reads a sample of the short texts once, which gives all its layers. The default head is then
cross-validated on every second layer. With so few rows the log loss ranks them better than accuracy does.
Confirm the winner with `branchfit compare`.
"""

import argparse
import random
import time

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from branchfit.core.planning.starting_point import find_pretrained
from branchfit.data.batches import RowSampler, length_mask, padded
from branchfit.data.readers.rows import Rows
from branchfit.data.readers.sources import Files
from branchfit.fitting.phases import one_cycle
from branchfit.nn.encoders.base import LayerSelection
from branchfit.nn.readout import Readout
from branchfit.runtime.batches import micro_batches
from branchfit.settings.compose import compose_settings

FOLDS, STEPS = 3, 110


@torch.no_grad()
def encode(saved, documents):
    """By layer, counted from 1, each document's states. Also the tokens a second, through all layers."""
    encoder, ids = saved.load(), saved.tokenizer.encode(documents)
    depth = len(encoder.widths)
    reading = LayerSelection(tuple(sorted(range(depth - 1, depth // 3, -2))))
    states, started = {layer + 1: [None] * len(ids) for layer in reading.layers}, time.process_time()
    for micro_batch in micro_batches([len(own) for own in ids], 4096):
        layers = encoder(*padded([ids[at] for at in micro_batch], torch.device("cpu")), reading)
        for by_row, layer in zip(states.values(), layers, strict=True):
            for at, row in zip(micro_batch, layer, strict=True):
                by_row[at] = row[: len(ids[at])].clone()
    return states, sum(map(len, ids)) / (time.process_time() - started)


def held_out_logits(settings, states, targets):
    def batch(rows):
        own = [states[row] for row in rows]
        return [pad_sequence(own, batch_first=True)], length_mask(list(map(len, own)))

    schedule, logits = settings.schedule, torch.zeros(len(states), int(targets.max()) + 1)
    for fold in range(FOLDS):
        torch.manual_seed(fold)
        train, held = [row for row in range(len(states)) if row % FOLDS != fold], range(fold, len(states), FOLDS)
        readout = Readout(
            settings.layers, settings.head, [states[0].shape[1]], logits.shape[1], schedule.drop_mult, fold
        )
        readout.standardise_on(batch([row]) for row in train[:200])
        optimiser = torch.optim.AdamW(readout.parameters(), weight_decay=schedule.weight_decay)
        sampler = RowSampler(len(train), schedule.batch_size, fold)
        for step in range(STEPS):
            optimiser.param_groups[0]["lr"] = schedule.lr * one_cycle(step / STEPS)[0]
            rows = [train[at] for at in sampler.rows(step)]
            own = readout.classify(readout.pool(*batch(rows)).vector)
            functional.cross_entropy(own, targets[rows], label_smoothing=schedule.label_smoothing).backward()
            optimiser.step()
            optimiser.zero_grad()
        with torch.no_grad():
            logits[fold::FOLDS] = readout.eval().classify(readout.pool(*batch(held)).vector)
    return logits


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("train", help="a file with the columns text and label")
    parser.add_argument("models", nargs="+")
    parser.add_argument("--rows", type=int, default=750)
    parser.add_argument("--words", type=int, default=110, help="the most that a text may have")
    options = parser.parse_args()
    torch.set_num_threads(1)
    short = [
        row for row in Rows(Files(options.train), ["text"], ["label"]) if row.document[0].count(" ") < options.words
    ]
    rows = random.Random(0).sample(short, options.rows)
    labels = sorted({row.values[0] for row in rows})
    targets = torch.tensor([labels.index(row.values[0]) for row in rows])
    for name in options.models:
        settings = compose_settings([f"pretrained=hf:{name}"])
        layers, speed = encode(find_pretrained(settings), [row.document for row in rows])
        print(f"{name}: {speed:.0f} tokens a second on one core")
        for layer, states in layers.items():
            logits = held_out_logits(settings, states, targets)
            loss = min(functional.cross_entropy(logits * scale, targets) for scale in torch.logspace(-0.3, 0.6, 30))
            accuracy = (logits.argmax(1) == targets).float().mean()
            print(f"  layer {layer}: log loss {loss:.3f}, accuracy {accuracy:.1%}", flush=True)


if __name__ == "__main__":
    main()
