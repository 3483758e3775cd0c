"""The side of sentence-transformers, with its defaults. It only embeds: its time includes no classifier."""

from job import HUB_MODEL, Job, Timing, answer, now
from sentence_transformers import SentenceTransformer


def hub(job: Job) -> Timing:
    model = SentenceTransformer(HUB_MODEL, device=job.device)
    texts = [f"query: {text}" for text in job.rows("cut")[0]]
    model.encode(["Warm up."])
    began = now()
    assert len(model.encode(texts)) == len(texts)
    return Timing(now() - began, sum(map(len, model.tokenizer(texts)["input_ids"])))


if __name__ == "__main__":
    answer({"hub": hub})
