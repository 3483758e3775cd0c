"""A transformer's explanations, in threads of their own. Their backward passes would hold up every prediction."""

from concurrent.futures import ThreadPoolExecutor

from branchfit.inference.explanation import Question
from branchfit.inference.model import Model
from branchfit.serving.engine.jobs import Job

# A long text then leaves room for other requests, and the memory of their passes is bounded.
_THREADS = 4


class Explainer:
    def __init__(self, model: Model) -> None:
        self._model = model
        self._threads = ThreadPoolExecutor(_THREADS)

    def takes(self, job: Job) -> bool:
        heads = job.asked.values()
        # A level of a taxonomy needs the other levels' logits for its prediction.
        return job.spans is not None and any(
            self._model.explains_by_relevance(head) or head.relatives or head.description.excerpts for head in heads
        )

    def submit(self, job: Job) -> None:
        """One text at a time, so that jobs take turns, and one whose client has left ends early."""
        if job.unread and not job.result.done():
            self._threads.submit(self._explain, job, job.unread.pop())

    def _explain(self, job: Job, index: int) -> None:
        assert job.spans is not None
        try:
            for name, head in job.heads.items():
                if job.result.done():
                    return
                labels = [label for label in job.labels if label in head.description.task.labels]
                question = Question(job.documents[index], job.encoded[index], job.spans[index], labels)
                job.record(index, name, self._model.answer([question], {name: head})[name][0])
        except Exception as error:  # Such as running out of memory, which must not end the service.
            job.fail(error)
        self.submit(job)
