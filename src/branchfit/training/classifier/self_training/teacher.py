"""A trained classifier that labels the unlabelled texts for another, usually on a smaller encoder."""

import hashlib
from collections.abc import Sequence

from torch import Tensor

from branchfit.core.context import Context
from branchfit.data.head_plan import HeadPlan
from branchfit.distributed.stop_signal import StopSignal
from branchfit.errors import BranchFitError
from branchfit.files import digest
from branchfit.store.encoder import find_encoder
from branchfit.store.head import SavedHead, head_files, load_head
from branchfit.text.tokenizer import Document
from branchfit.training.states import shared_logits, teacher_states


class Teacher:
    def __init__(self, location: str) -> None:
        self.encoder = find_encoder(location)
        self._files = head_files(self.encoder.folder.parent)
        if not self._files:
            raise BranchFitError(f"self_training.teacher={location} has no head: train it with stage=classifier")
        heads = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in self._files.items()}
        self.fingerprint = digest(self.encoder.fingerprint, heads)

    def head_for(self, plan: HeadPlan, fields: int) -> SavedHead:
        """Its only head, or the one of the plan's name. It must answer the plan's question."""
        if plan.name not in self._files and len(self._files) > 1:
            raise BranchFitError(f"none of the teacher's heads is called {plan.name!r}: set data.label to one of them")
        path = self._files.get(plan.name) or next(iter(self._files.values()))
        head = load_head(path, self.encoder.fingerprint, self.encoder.load().widths)
        theirs = head.description
        if theirs.task.kind != plan.task.kind:
            raise BranchFitError(f"the teacher's task is {theirs.task.kind}: give one for {plan.task.kind}")
        if odd := sorted(set(theirs.task.labels) ^ set(plan.task.labels)):
            lacking = "the teacher" if odd[0] in plan.task.labels else "data.train"
            raise BranchFitError(f"{lacking} lacks the class {odd[0]!r}: train both on the same classes")
        if len(theirs.text) != fields:
            raise BranchFitError(f"the teacher reads {list(theirs.text)}: give data.text as many columns")
        return head

    def logits(
        self, head: SavedHead, documents: Sequence[Document], context: Context, stop_signal: StopSignal
    ) -> Tensor:
        if adapter := head.readout.selection.adapter:
            adapter.to(context.compute.device)
        selection = head.readout.selection
        states = teacher_states(self.encoder, selection, documents, context, stop_signal, head.description.int8)
        return shared_logits(states, range(len(documents)), [head.readout.to(context.compute.device)], context.ranks)[0]
