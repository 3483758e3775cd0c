"""Cross-entropy through a linear decoder, a few rows at a time.

The logits [tokens, vocabulary] are a language model's largest tensor. Their gradient is
softmax − one-hot, so each chunk is turned into gradients at once, while it is still in the cache.
"""

from typing import Any

import torch
from torch import Tensor

from branchfit.nn.autocast import no_autocast
from branchfit.nn.lstm import compute_dtype

IGNORED = -100


def decoder_loss(states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor) -> Tensor:
    """The summed loss of states [tokens, width]."""
    loss: Tensor = _ChunkedLoss.apply(states, weight, bias, targets, compute_dtype(states.device))
    return loss


def chunk_rows(states: Tensor) -> int:
    return 8192 if states.is_cuda else 560


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, bias: Tensor, targets: Tensor, dtype: torch.dtype) -> Tensor:
        rows = chunk_rows(states)
        loss = bias.new_zeros(())
        state_grads, weight_grad, bias_grad = [], torch.zeros_like(weight), torch.zeros_like(bias)
        with no_autocast(states.device):
            weight, bias = weight.to(dtype), bias.to(dtype)
            # Rare tokens' probabilities underflow in fp16, though not in bf16.
            softmax_dtype = torch.float32 if dtype == torch.float16 else dtype
            # One buffer for all chunks: the system would clear a fresh one, page by page, each time.
            buffer = weight.new_empty(min(rows, len(states)), len(weight))
            for part, wanted in zip(states.to(dtype).split(rows), targets[:, None].split(rows), strict=True):
                probabilities = torch.addmm(bias, part, weight.T, out=buffer[: len(part)]).to(softmax_dtype)
                torch.softmax(probabilities, -1, out=probabilities)
                right = probabilities.gather(1, wanted)
                loss -= right.float().log().sum()
                logit_grad = probabilities.scatter_(1, wanted, right - 1).to(dtype)
                state_grads.append(logit_grad @ weight)
                if dtype == weight_grad.dtype:
                    weight_grad.addmm_(logit_grad.T, part)
                else:
                    weight_grad += logit_grad.T @ part
                bias_grad += logit_grad.sum(0)
        ctx.save_for_backward(torch.cat(state_grads), weight_grad, bias_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        return *(grad.float() * upstream[0] for grad in ctx.saved_tensors), None, None
