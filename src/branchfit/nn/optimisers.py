"""PyTorch's optimisers, without the decorators that hide their methods from `torch.compile`.

Nothing here is compiled, and the first call of such a method would import the compiler, which takes over a second.
"""

from inspect import unwrap

import torch


class _Uncompiled(torch.optim.Optimizer):
    add_param_group = unwrap(torch.optim.Optimizer.add_param_group)
    state_dict = unwrap(torch.optim.Optimizer.state_dict)
    zero_grad = unwrap(torch.optim.Optimizer.zero_grad)


class AdamW(_Uncompiled, torch.optim.AdamW):
    step = torch.no_grad()(unwrap(torch.optim.AdamW.step))


class LBFGS(_Uncompiled, torch.optim.LBFGS):
    pass
