"""Yogi, from "Adaptive Methods for Nonconvex Optimization"."""

import torch
from torch.optim.optimizer import ParamsT

_BETAS, _EPSILON, _START = (0.9, 0.999), 1e-3, 1e-6


class Yogi(torch.optim.Optimizer):
    """Adam whose second moment moves additively: v ← v − (1 − β₂) sign(v − g²) g²."""

    def __init__(self, parameters: ParamsT, lr: float) -> None:
        super().__init__(parameters, {"lr": lr})
        self._parameters = [p for group in self.param_groups for p in group["params"]]
        self._first = [torch.zeros_like(p) for p in self._parameters]
        self._second = [torch.full_like(p, _START) for p in self._parameters]
        self._steps = 0

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        self._steps += 1
        gradients = [p.grad for p in self._parameters]
        squares = torch._foreach_mul(gradients, gradients)
        signs = torch._foreach_sign(torch._foreach_sub(self._second, squares))
        torch._foreach_lerp_(self._first, gradients, 1 - _BETAS[0])
        torch._foreach_addcmul_(self._second, signs, squares, _BETAS[1] - 1)
        first_bias, second_bias = (1 - beta**self._steps for beta in _BETAS)
        scales = torch._foreach_sqrt(self._second)
        torch._foreach_add_(scales, _EPSILON * second_bias**0.5)
        correction = second_bias**0.5 / first_bias
        rates = [-group["lr"] * correction for group in self.param_groups for _ in group["params"]]
        torch._foreach_addcdiv_(self._parameters, self._first, scales, rates)
