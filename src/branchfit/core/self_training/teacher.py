"""A trained classifier that labels the unlabelled texts for another, usually on a smaller encoder."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor

from branchfit.console import log
from branchfit.core.context import Context
from branchfit.core.reader import Reader, shared_logits
from branchfit.core.store import StateStore
from branchfit.data.head_plan import HeadPlan
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.nn.randomness import global_generators_kept
from branchfit.runtime.excerpts import excerpted
from branchfit.store.encoder import find_encoder
from branchfit.store.head import head_files, load_head
from branchfit.text.tokenizer import Document


class Teacher:
    def __init__(self, location: str) -> None:
        self.encoder = find_encoder(location)
        self._files = head_files(self.encoder.folder.parent)
        if not self._files:
            raise BranchFitError(f"self_training.teacher={location} has no head: train it with stage=classifier")
        heads = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in self._files.items()}
        self.fingerprint = digest(self.encoder.fingerprint, heads)

    def choose_head(self, plan: HeadPlan, fields: int) -> None:
        """Its only head, or the one of the plan's name. It must answer the plan's question."""
        if plan.name not in self._files and len(self._files) > 1:
            raise BranchFitError(f"none of the teacher's heads is called {plan.name!r}: set data.label to one of them")
        path = self._files.get(plan.name) or next(iter(self._files.values()))
        with global_generators_kept():
            widths = self.encoder.load().widths
        head = load_head(path, self.encoder.fingerprint, widths)
        theirs = head.description
        if theirs.task.kind != plan.task.kind:
            raise BranchFitError(f"the teacher's task is {theirs.task.kind}: give one for {plan.task.kind}")
        if odd := sorted(set(theirs.task.labels) ^ set(plan.task.labels)):
            lacking = "the teacher" if odd[0] in plan.task.labels else "data.train"
            raise BranchFitError(f"{lacking} lacks the class {odd[0]!r}: train both on the same classes")
        if len(theirs.text) != fields:
            raise BranchFitError(f"the teacher reads {list(theirs.text)}: give data.text as many columns")
        self._head = head

    def logits(self, documents: Sequence[Document], context: Context, store: StateStore) -> Tensor:
        """Of the chosen head."""
        log.info("The teacher labels the texts")
        device = context.compute.device
        readout = self._head.readout.to(device)
        if readout.selection.adapter:
            readout.selection.adapter.to(device)
        # A student may insist on int8, which not every teacher can run in.
        context = replace(context, compute=context.compute.in_floats)
        tokens = excerpted(self.encoder.tokenizer.encode(documents), self._head.description.excerpts)
        reader = Reader.frozen(self.encoder, tokens, context, self._head.description.int8)
        states = reader.stored(readout.selection, store)
        return shared_logits(states, range(len(documents)), [readout], context.ranks)[0]
