"""The usual ways to run the same transformer. They only embed: their times include no classifier.

sentence-transformers has its defaults, in fp32 or bf16. The engines get batches of 32 texts of like length, and ONNX
Runtime its own optimiser's fused graph. Each writes its vectors, so that its labels can be compared with fp32's.
"""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer

from benchmarks.sides.job import ONE_AT_A_TIME, Job, Timing, answer, now

BATCH = 32
Embed = Callable[[list[str]], np.ndarray]


class States(torch.nn.Module):
    def __init__(self, encoder: str) -> None:
        super().__init__()
        self.model = SentenceTransformer(encoder, device="cpu")[0].auto_model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=mask).last_hidden_state


def prepare(job: Job) -> Timing:
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    plain, fused, rounded = (f"{job.folder}/{name}.onnx" for name in ("plain", "fp32", "int8"))
    states, mask = States(job.encoder).eval(), torch.tensor([[1, 1, 1], [1, 1, 0]])
    axes = {name: {0: "batch", 1: "tokens"} for name in ("ids", "mask")}
    torch.onnx.export(states, (mask * 100, mask), plain, input_names=list(axes), dynamic_axes=axes, dynamo=False)
    config = states.model.config
    optimize_model(plain, "bert", config.num_attention_heads, config.hidden_size).save_model_to_file(fused)
    quantize_dynamic(fused, rounded, per_channel=True, extra_options={"DefaultTensorType": 1})
    return Timing(0)


def in_batches(job: Job, run: Callable[[dict[str, np.ndarray]], np.ndarray]) -> Embed:
    tokenizer = AutoTokenizer.from_pretrained(job.encoder)

    def embed(texts: list[str]) -> np.ndarray:
        encoded = tokenizer(texts)["input_ids"]
        order, sums = np.argsort(list(map(len, encoded))), []
        for first in range(0, len(order), BATCH):
            rows = [encoded[at] for at in order[first : first + BATCH]]
            ids = np.array([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
            mask = np.array([[1] * len(row) + [0] * (len(rows[-1]) - len(row)) for row in rows])
            sums.append((mask[:, None].astype(np.float32) @ run({"ids": ids, "mask": mask}))[:, 0])
        return np.concatenate(sums)[order.argsort()]

    return embed


def sentence_transformers(job: Job) -> Embed:
    options = {"model_kwargs": {"dtype": torch.bfloat16}} if job.precision == "bf16" else {}
    return SentenceTransformer(job.encoder, device=job.device, **options).encode


def onnx_runtime(job: Job) -> Embed:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job.threads
    session = onnxruntime.InferenceSession(f"{job.folder}/{job.precision}.onnx", options)
    return in_batches(job, lambda feed: session.run(None, feed)[0])


def open_vino(job: Job) -> Embed:
    import openvino

    model = openvino.Core().compile_model(f"{job.folder}/plain.onnx", "CPU", {"INFERENCE_NUM_THREADS": job.threads})
    return in_batches(job, lambda feed: model(feed)[0])


def timed(job: Job, embed: Embed) -> Timing:
    texts = job.rows(job.texts)[0]
    embed(texts[:8])
    began = now()
    vectors = embed(texts)
    middle = now()
    for text in (alone := texts[: ONE_AT_A_TIME[job.texts]]):
        embed([text])
    timing = Timing(middle - began, one_text=(now() - middle) / len(alone))
    np.save(Path(job.folder) / "vectors.npy", vectors)
    return timing


if __name__ == "__main__":
    sides = {"sentence-transformers": sentence_transformers, "ONNX Runtime": onnx_runtime, "OpenVINO": open_vino}
    answer({"prepare": prepare} | {name: lambda job, side=side: timed(job, side(job)) for name, side in sides.items()})
