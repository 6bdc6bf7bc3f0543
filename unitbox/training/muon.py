"""Muon (Jordan et al., 2024) for convolution kernels: each momentum step is made nearly orthogonal.

`torch.optim.Muon` takes only matrices, and always works in bfloat16, which on most CPUs dominates a step's time.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
import torch.nn.functional as F
from torch import Tensor

_MOMENTUM = 0.95
_ITERATIONS, _COEFFICIENTS = 5, (3.4445, -4.775, 2.0315)
_FLUSH_THRESHOLD = 1e-8
_MIN_GRAM_ASPECT_RATIO = 4
_ADAMW_STEP_SIZE = 0.2  # The typical root mean square of AdamW's steps, so that one learning rate suits both.


class Muon(torch.optim.Optimizer):
    def __init__(self, kernels: Iterable[Tensor], learning_rate: float, weight_decay: float) -> None:
        super().__init__(kernels, {"lr": learning_rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        (group,) = self.param_groups
        kernels = [kernel for kernel in group["params"] if kernel.grad is not None]
        for kernel in kernels:
            if not self.state[kernel]:
                self.state[kernel]["momentum_buffer"] = torch.zeros_like(kernel)
        gradients = [kernel.grad for kernel in kernels]
        momenta = [self.state[kernel]["momentum_buffer"] for kernel in kernels]
        torch._foreach_lerp_(momenta, gradients, 1 - _MOMENTUM)
        torch._foreach_mul_(kernels, 1 - group["lr"] * group["weight_decay"])
        # Kernels of one shape are batched, because kernel launches dominate the time on a GPU.
        by_shape = defaultdict(list)
        for kernel, update in zip(kernels, torch._foreach_lerp(gradients, momenta, _MOMENTUM), strict=True):
            by_shape[kernel.shape].append((kernel, update.flatten(1)))
        for shape, pairs in by_shape.items():
            same_shape_kernels, updates = zip(*pairs, strict=True)
            directions = _orthogonalise(torch.stack(updates))
            step_size = group["lr"] * _ADAMW_STEP_SIZE * max(directions.shape[1:]) ** 0.5
            torch._foreach_sub_(same_shape_kernels, directions.reshape(-1, *shape).unbind(), alpha=step_size)


def _orthogonalise(matrices: Tensor) -> Tensor:
    """Newton-Schulz iteration on (n, rows, columns), which moves every singular value close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonalise(matrices.mT).mT
    linear, cubic, quintic = _COEFFICIENTS
    # A dead channel's momentum decays into denormal numbers, which make a CPU's products five times slower.
    matrices = F.hardshrink(matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7), _FLUSH_THRESHOLD)
    if matrices.shape[2] >= _MIN_GRAM_ASPECT_RATIO * matrices.shape[1] and matrices.is_cpu:
        # The same iteration on the small Gram matrix alone. A GPU's TF32 products are too inexact for it.
        gram, identity = matrices @ matrices.mT, torch.eye(matrices.shape[1])
        product = identity
        for _ in range(_ITERATIONS):
            factor = gram.baddbmm(gram, gram, beta=cubic, alpha=quintic) + linear * identity
            product, gram = factor @ product, factor @ gram @ factor
        return product @ matrices
    for _ in range(_ITERATIONS):
        gram = matrices @ matrices.mT
        matrices = matrices.baddbmm(gram.baddbmm(gram, gram, beta=cubic, alpha=quintic), matrices, beta=linear)
    return matrices
