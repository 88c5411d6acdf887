"""VAR-GP, from "Variational Auto-Regressive Gaussian Processes for Continual Learning".

There is no network. Each output is a GP on the flattened inputs, and all share an RBF kernel whose
log-hyperparameters h have a Gaussian posterior. Each task, of N examples, learns inducing points of
its own for each output, which are then frozen:

    loss = N · E cross-entropy
           + strength · (β KL(q_t(h) ‖ q_{t−1}(h)) + E KL(q(u_t | u_<t) ‖ p(u_t | u_<t)))

The first task has nothing to hold on to: there the strength is 1, and q_0(h) = N(0, I). With
several heads, each has GPs of its own, and they share just h.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from pydantic import PositiveFloat
from torch import Tensor
from torch.nn import functional
from torch.optim.optimizer import ParamsT

from fsdbench.datasets import Examples
from fsdbench.estimators import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.networks.running import CHUNK_ROWS
from fsdbench.harness.learners.gp import algebra as gp
from fsdbench.harness.learners.gp.memory import require_one_label
from fsdbench.harness.learners.interface import (
    Learner,
    Predictor,
    Scenario,
    finish,
    register_learner,
)
from fsdbench.harness.training.loop import adam


class Inducing(NamedTuple):
    """For each output, the inducing points of one task after another."""

    inputs: Tensor
    """Z, as (outputs, tasks, M, features)."""
    means: Tensor
    """m, as (outputs, tasks, M, 1)."""
    factors: Tensor
    """L, as (outputs, tasks, M, M)."""


class GpPosterior:
    """The posterior over functions, given draws of h. `hyper` is (draws, 1 + features).

        k(x, y) = exp(2h₀ − ½ Σ_i (x_i − y_i)² / exp(2h_i))
        q(u_t | u_<t) = N(K_t< K_<<⁻¹ u_<t + m_t, L_t L_tᵀ)

    Let ΛΛᵀ = K + εI over all inducing inputs, and u = Λv. Then u_t − K_t< K_<<⁻¹ u_<t = Λ_tt v_t.
    So the tasks' v_t are independent, N(Λ_tt⁻¹m_t, R_t R_tᵀ) with R_t = Λ_tt⁻¹L_t, and their prior
    is N(0, I). No joint covariance is needed.
    """

    def __init__(self, inducing: Inducing, hyper: Tensor, jitter: float) -> None:
        tasks, size = inducing.inputs.shape[1:3]
        log_scale, log_lengths = hyper[:, None, None].split([1, hyper.shape[1] - 1], -1)
        self._log_variance, self._weights = 2 * log_scale, (-log_lengths).exp()
        self._points = inducing.inputs.flatten(1, 2) * self._weights
        # In float32, rounding can exceed the jitter, and the factorization then fails.
        points = self._points.double()
        products = points @ points.mT
        halves = products.diagonal(dim1=2, dim2=3)[..., None] / 2
        offsets = self._log_variance - halves
        kernel = (products + offsets - halves.mT).exp()
        factor = gp.cholesky(kernel.add(gp.identity(kernel), alpha=jitter))
        self._offsets, self._factor = offsets.to(hyper.dtype), factor.to(hyper.dtype)
        by_task = self._factor.unflatten(3, (tasks, size)).unflatten(2, (tasks, size))
        self.blocks = by_task.diagonal(dim1=2, dim2=4).movedim(4, 2)
        """Λ_tt, as (draws, outputs, tasks, M, M)."""
        whitened = gp.solve(self.blocks, torch.cat([inducing.means, inducing.factors], 3))
        self._means, self._roots = whitened.split([1, size], 4)

    def marginals(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """The means and deviations of f at (rows, features), each as (draws, outputs, rows)."""
        scaled = inputs * self._weights[:, 0]
        products = (self._points.flatten(1, 2) @ scaled.mT).unflatten(1, self._points.shape[1:3])
        norms = scaled.square().sum(2)[:, None, None]
        a = gp.solve(self._factor, (products + self._offsets).sub(norms, alpha=0.5).exp())
        means = (self._means.flatten(2, 3).mT @ a).squeeze(2)
        spread = (self._roots.mT @ a.unflatten(2, self._roots.shape[2:4])).flatten(2, 3)
        variances = self._log_variance.exp().squeeze(3) + (spread.square() - a.square()).sum(2)
        return means, variances.clamp_min(1e-12).sqrt()

    def last_kl(self) -> Tensor:
        """KL(q(u_t | u_<t) ‖ p(u_t | u_<t)) of the last task, averaged over the draws."""
        return gp.standard_kl(self._means[:, :, -1], self._roots[:, :, -1]) / len(self._means)


class Variables(NamedTuple):
    """What one task learns."""

    inputs: Tensor
    means: Tensor
    raw_factors: Tensor
    """L below the diagonal. L's diagonal is the softplus of this one's."""
    hyper_mean: Tensor
    hyper_log_variance: Tensor

    def inducing(self) -> Inducing:
        diagonal = functional.softplus(self.raw_factors.diagonal(dim1=2, dim2=3))
        factors = self.raw_factors.tril().diagonal_scatter(diagonal, dim1=2, dim2=3)
        return Inducing(self.inputs, self.means, factors)


@register_learner("var-gp")
@dataclass(frozen=True)
class VarGp(Learner):
    """Sparse GPs on the inputs themselves, with more inducing points for each task."""

    version = 1
    bayesian = True
    step_cost = 10
    old_task_cost = 10

    lr: float = 0.03
    kernel_lr: PositiveFloat = 3e-3
    """q(h)'s rate. If it is large, the hyperprior shrinks the kernel before anything is learned."""
    inducing: Count = 60
    """M: the inducing points that each task adds to each output."""
    beta: PositiveFloat = 10.0
    """β."""
    start: Literal["paper", "warm"] = "warm"
    """`paper`: lengthscales of 0.5 at each task, at which images look unrelated for a long time.

    `warm`: half the inputs' spread at the first task, and then where the last task left them.
    """
    optimizer: Literal["yogi", "adam"] = "yogi"
    jitter: PositiveFloat = 1e-4
    kernel_draws: Count = 3
    """Draws of h in each step."""
    draws: Count = 10
    """Draws of each example's logits, for each draw of h."""
    prediction_kernel_draws: Count = 3

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        require_one_label("var-gp", examples, scenario)
        if not examples.inputs.is_floating_point():
            kind = examples.inputs.dtype
            raise Unsupported(f"var-gp measures distances between inputs, which {kind} ones lack.")
        examples = Examples(_flat(examples.inputs), examples.labels)
        variables = self.initial(state, examples.inputs, scenario.classes)
        objective = self.objective(variables, state, task, len(examples.inputs), scenario)
        groups: list[dict[str, Any]] = [
            {"params": [variables.inputs, variables.means, variables.raw_factors]},
            {"params": [variables.hyper_mean, variables.hyper_log_variance], "lr": self.kernel_lr},
        ]
        new_optimizer = Yogi if self.optimizer == "yogi" else adam
        optimizer = new_optimizer(groups, self.lr_at(task))
        finish(self.descend(optimizer, objective, examples, task, scenario))
        inputs, means, factors = variables.inducing()
        learned = {
            f"inputs/{task}": inputs,
            f"means/{task}": means,
            f"factors/{task}": gp.triangles(factors),
            "hyper/mean": variables.hyper_mean,
            "hyper/log_variance": variables.hyper_log_variance,
        }
        return state | {name: tensor.detach() for name, tensor in learned.items()}

    def predictor(self, state: State, learned: int, scenario: Scenario) -> Predictor:
        mean, log_variance = state["hyper/mean"], state["hyper/log_variance"]
        hyper = _draw(mean, log_variance, self.prediction_kernel_draws)
        noise = gp.prediction_noise(scenario.classes, mean)
        posteriors: dict[range, GpPosterior] = {}

        def predict(task: int, inputs: Tensor) -> Tensor:
            tasks = range(task, task + 1) if scenario.multi_head else range(1, learned + 1)
            if tasks not in posteriors:
                inducing = _joined([_stored(old, state) for old in tasks])
                posteriors[tasks] = GpPosterior(inducing, hyper, self.jitter)
            marginals = map(posteriors[tasks].marginals, _flat(inputs).split(CHUNK_ROWS))
            return torch.cat([gp.log_probabilities(*each, noise) for each in marginals])

        return predict

    def datapoints(self, state: State) -> int:
        return sum(inputs.shape[:-1].numel() for inputs in under("inputs/", state).values())

    def initial(self, state: State, inputs: Tensor, outputs: int) -> Variables:
        """Each output's inducing inputs start as random examples."""
        size, device = self.inducing, inputs.device
        places = torch.arange(size, device=device) % len(inputs)
        rows = [torch.randperm(len(inputs), device=device)[places] for _ in range(outputs)]
        points = inputs[torch.stack(rows)][:, None]
        means = inputs.new_empty(outputs, 1, size, 1).normal_(0, 0.5)
        raw_factors = gp.identity(means.mT).repeat(outputs, 1, 1, 1)
        hyper_mean = inputs.new_empty(1 + inputs.shape[1]).normal_(math.log(0.5), 0.05)
        log_variance = torch.full_like(hyper_mean, -2.0)
        if self.start == "warm":
            means.zero_()
            if state:
                hyper_mean, log_variance = state["hyper/mean"], state["hyper/log_variance"]
            else:
                spread = inputs.var(0, correction=0).sum().clamp_min(1e-12).sqrt()
                hyper_mean[0], hyper_mean[1:] = 1.0, (spread / 2).log()
                log_variance.fill_(-4.0)
        tensors = (points, means, raw_factors, hyper_mean, log_variance)
        return Variables(*(tensor.clone().requires_grad_() for tensor in tensors))

    def objective(
        self, variables: Variables, state: State, task: int, count: int, scenario: Scenario
    ) -> Callable[[Examples], Tensor]:
        """A batch's loss, for a task of `count` examples."""
        earlier = [] if scenario.multi_head else [_stored(old, state) for old in range(1, task)]
        frozen = [_joined(earlier)] if earlier else []
        zeros = torch.zeros_like(variables.hyper_mean)
        prior_mean = state.get("hyper/mean", zeros)
        prior_log_variance = state.get("hyper/log_variance", zeros)
        prior_precision = (-prior_log_variance).exp()
        strength = self.strength if task > 1 else 1.0

        def loss(batch: Examples) -> Tensor:
            hyper = _draw(variables.hyper_mean, variables.hyper_log_variance, self.kernel_draws)
            posterior = GpPosterior(_joined([*frozen, variables.inducing()]), hyper, self.jitter)
            value = gp.expected_loss(*posterior.marginals(batch.inputs), batch.labels, self.draws)
            shift, ratio = (
                variables.hyper_mean - prior_mean,
                variables.hyper_log_variance - prior_log_variance,
            )
            twice_kl = (ratio.expm1() - ratio).addcmul(shift.square(), prior_precision).sum()
            divergence = posterior.last_kl().add(twice_kl, alpha=self.beta / 2)
            return (count * value).add(divergence, alpha=strength)

        return loss


def _flat(inputs: Tensor) -> Tensor:
    return widened(inputs.reshape(len(inputs), -1))


def _draw(mean: Tensor, log_variance: Tensor, draws: int) -> Tensor:
    noise = torch.randn(draws, len(mean), dtype=mean.dtype, device=mean.device)
    return mean.addcmul((log_variance / 2).exp(), noise)


def _stored(task: int, state: State) -> Inducing:
    factors = gp.squares(state[f"factors/{task}"])
    return Inducing(state[f"inputs/{task}"], state[f"means/{task}"], factors)


def _joined(parts: list[Inducing]) -> Inducing:
    if len(parts) == 1:
        return parts[0]
    return Inducing(*(torch.cat(tensors, 1) for tensors in zip(*parts, strict=True)))


_BETAS, _EPSILON, _START = (0.9, 0.999), 1e-3, 1e-6


class Yogi(torch.optim.Optimizer):
    """From "Adaptive Methods for Nonconvex Optimization".

    Adam whose second moment moves additively: v ← v − (1 − β₂) sign(v − g²) g².
    """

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
