"""Average precision, without the curve that libraries build for it, which is slow with a thousand labels."""

import numpy as np
import torch
from torch import Tensor


def average_precision(scores: Tensor, truth: Tensor) -> Tensor:
    """The mean, over the true rows, of the share of true rows among all that score as high. One row must be true."""
    falling = -scores.cpu().numpy()
    rows, true = np.sort(falling), np.sort(falling[truth.bool().cpu().numpy()])
    return torch.tensor(np.mean(true.searchsorted(true, "right") / rows.searchsorted(true, "right")))
