"""FRCL, from "Functional Regularisation for Continual Learning with Gaussian Processes".

The network without its last layer gives features φ, with a 1 appended. Each task and class has a GP
f(x) = wᵀφ(x). The current task learns q(w) = N(μ, LLᵀ) along with φ, for N examples:

    N · loss = N · E_q cross-entropy + KL(q(w) ‖ N(0, I))
               + strength · Σ_{s<t} Σ_c KL(N(m_sc, S_sc) ‖ N(0, K_s))

K_s = ΦΦᵀ + εI has the current features Φ of task s's inducing inputs. When a task ends, q(w) gives
way to its values there: m = Φμ and S = ΦLLᵀΦᵀ + εI. A task is predicted from its own m and S, so
FRCL is always told which task an input is from.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import NonNegativeInt, PositiveFloat
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.datasets import Examples
from fsdbench.estimators import Unsupported
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import widened
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.networks.running import CHUNK_ROWS
from fsdbench.harness.learners.gp import algebra as gp
from fsdbench.harness.learners.gp.memory import (
    alongside,
    count_remembered,
    evened,
    recall,
    remember,
    require_one_label,
)
from fsdbench.harness.learners.interface import (
    NETWORK,
    Learner,
    Predictor,
    Scenario,
    finish,
    register_learner,
    require_finite,
    weights,
)
from fsdbench.harness.learners.linear_layers import last_layer
from fsdbench.harness.training.loop import outputs_of


@register_learner("frcl")
@dataclass(frozen=True)
class Frcl(Learner):
    """A sparse GP for each task, on features that all tasks share."""

    version = 1
    bayesian = True
    is_told_the_task = True
    step_cost = 2
    old_task_cost = 0.5

    size: Count = 40
    """The inducing inputs of each task."""
    swaps: NonNegativeInt = 1000
    """Proposals to improve the inducing inputs by the trace criterion. With 0 they are random."""
    jitter: PositiveFloat = 1e-3
    """ε."""
    draws: Count = 10
    """Draws of each example's logits in each step."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        require_one_label("frcl", examples, scenario)
        present = len(examples.labels.unique())
        if not scenario.multi_head and present < scenario.classes:
            raise Unsupported(
                f"frcl is told each input's task. Task {task} has {present} of the single head's "
                f"{scenario.classes} classes, so that would give away part of the answer."
            )
        body = feature_network(state, scenario, examples.inputs).train()
        sample = _with_one(outputs_of(body, examples.inputs[:2]))
        width = sample.shape[1]
        means = (sample.new_empty(scenario.classes, width).normal_() / width**0.5).requires_grad_()
        factors = gp.identity(means).repeat(scenario.classes, 1, 1).requires_grad_()
        objective = self.objective(body, means, factors, state, task, len(examples.inputs))
        parameters = [*body.parameters(), means, factors]
        finish(self.descend(parameters, objective, examples, task, scenario, network=body))

        features = _with_one(outputs_of(body, examples.inputs)).double()
        rows = inducing_rows(features, self.size, self.swaps, self.jitter)
        values = means.detach().double() @ features[rows].T
        roots = gp.cholesky(_gram(features[rows] @ factors.detach().tril().double(), self.jitter))
        belief = {
            f"means/{task}": values.to(means.dtype),
            f"factors/{task}": gp.triangles(roots).to(means.dtype),
        }
        require_finite(belief.values())
        return state | weights(body) | belief | remember(task, examples.inputs[rows])

    def predictor(self, state: State, learned: int, scenario: Scenario) -> Predictor:
        body = feature_network(state, scenario, recall(1, state))
        noise = gp.prediction_noise(scenario.classes, state["means/1"].double())

        def predict(task: int, inputs: Tensor) -> Tensor:
            inducing = _with_one(outputs_of(body, recall(task, state))).double()
            prior = gp.cholesky(_gram(inducing, self.jitter))
            means, roots = _belief(task, state)
            basis, means, roots = (gp.solve(prior, part) for part in (inducing, means.T, roots))

            def chunk(rows: Tensor) -> Tensor:
                features = _with_one(outputs_of(body, rows)).double()
                a = basis @ features.T
                unexplained = (features.square().sum(1) - a.square().sum(0)).clamp_min(0)
                deviations = (unexplained + (roots.mT @ a).square().sum(1)).sqrt()
                return gp.log_probabilities((means.T @ a)[None], deviations[None], noise)

            return torch.cat([chunk(rows) for rows in inputs.split(CHUNK_ROWS)])

        return predict

    def datapoints(self, state: State) -> int:
        return count_remembered(state)

    def objective(
        self, body: nn.Module, means: Tensor, factors: Tensor, state: State, task: int, count: int
    ) -> Callable[[Examples], Tensor]:
        """A batch's loss, for a task of `count` examples. `factors` counts as lower triangular."""

        def task_loss(outputs: Tensor, labels: Tensor) -> Tensor:
            features, lower = _with_one(outputs), factors.tril()
            deviations = torch.linalg.vector_norm(lower.mT @ features.T, dim=1)
            value = gp.expected_loss(means @ features.T, deviations, labels, self.draws)
            return value.add(gp.standard_kl(means, lower), alpha=1 / count)

        if task == 1:
            return lambda batch: task_loss(body(batch.inputs), batch.labels)
        run = alongside(body, evened([recall(old, state) for old in range(1, task)]))
        divergence = _divergence([_belief(old, state) for old in range(1, task)], self.jitter)

        def loss(batch: Examples) -> Tensor:
            new, old = run(batch.inputs)
            return task_loss(new, batch.labels).add(divergence(old), alpha=self.strength / count)

        return loss


def feature_network(state: State, scenario: Scenario, inputs: Tensor) -> nn.Module:
    """The network without its last layer, with the state's weights if it has any."""
    network = scenario.build()
    if not (name := last_layer(network, inputs, "frcl")):
        raise Unsupported(
            "frcl needs a network that ends in a trainable Linear layer and learns features before "
            "it. This one is that layer alone."
        )
    network.set_submodule(name, nn.Identity())
    if stored := under(NETWORK, state):
        network.load_state_dict(stored)
    return network


def inducing_rows(features: Tensor, size: int, swaps: int, jitter: float) -> Tensor:
    """Random rows Z, then each proposed swap that lowers Σ_x k_xx − k_xZ K⁻¹ k_Zx."""
    order = torch.randperm(len(features), device=features.device)
    if size >= len(order) or not swaps:
        return order[:size]
    moment = features.T @ features

    def explained(order: Tensor) -> Tensor:
        inducing = features[order[:size]]
        basis = gp.solve(gp.cholesky(_gram(inducing, jitter)), inducing)
        return (basis @ moment * basis).sum()

    best = explained(order)
    leaving, entering = torch.randint(size, (swaps,)), torch.randint(size, len(order), (swaps,))
    for pair in torch.stack([leaving, entering], 1).to(order.device):
        proposal = order.scatter(0, pair, order[pair.flip(0)])
        value = explained(proposal)
        order, best = torch.where(value > best, proposal, order), torch.fmax(value, best)
    return order[:size]


def _divergence(beliefs: list[tuple[Tensor, Tensor]], jitter: float) -> Callable[[Tensor], Tensor]:
    """From the body's outputs at all inducing inputs to the sum of the old tasks' KLs.

    With A = Σ_c S_c + m_c m_cᵀ, a task's is ½(tr K⁻¹A + C log det K) and a constant. Its gradient
    in Φ is (C·K⁻¹ − K⁻¹AK⁻¹)Φ, which takes far fewer operations than autograd finds.
    """
    classes, longest = len(beliefs[0][0]), max(means.shape[1] for means, _ in beliefs)
    moments = beliefs[0][0].new_zeros(len(beliefs), longest, longest)
    real, constant = moments.new_zeros(len(beliefs), longest, 1), moments.new_zeros(())
    for task, (means, roots) in enumerate(beliefs):
        size = means.shape[1]
        moments[task, :size, :size] = (roots @ roots.mT).sum(0) + means.T @ means
        real[task, :size] = 1
        constant -= means.numel() / 2 + roots.diagonal(dim1=1, dim2=2).log().sum()
    eye = gp.identity(moments)
    # The appended 1 adds 1 to K. Where a short memory repeats itself, K is I, and adds nothing.
    base = real * real.mT + eye * (real * jitter + (1 - real))

    def divergence(outputs: Tensor) -> Tensor:
        features = torch.unflatten(outputs, 0, (len(beliefs), -1)) * real
        with torch.no_grad():
            factors = gp.cholesky(torch.baddbmm(base, features, features.mT))
            whiteners = gp.solve(factors, eye)
            inverses = whiteners.mT @ whiteners
            solved = inverses @ features
            gradient = torch.baddbmm(solved, inverses, moments @ solved, beta=classes, alpha=-1)
            value = constant.add(inverses.flatten() @ moments.flatten(), alpha=0.5)
            value.add_(factors.diagonal(dim1=1, dim2=2).log().sum(), alpha=classes)
        slope = features.flatten() @ gradient.flatten()
        return value + (slope - slope.detach())

    return divergence


def _belief(task: int, state: State) -> tuple[Tensor, Tensor]:
    """m as (classes, M), and the Cholesky factors of S, in float64."""
    return state[f"means/{task}"].double(), gp.squares(state[f"factors/{task}"].double())


def _with_one(outputs: Tensor) -> Tensor:
    return functional.pad(widened(outputs), (0, 1), value=1.0)


def _gram(rows: Tensor, jitter: float) -> Tensor:
    return torch.add(rows @ rows.mT, gp.identity(rows.mT), alpha=jitter)
