"""VCL, of Nguyen, Li, Bui and Turner, "Variational Continual Learning".

The weights are independent Gaussians, and each task's posterior is the next one's prior. With N
examples in the task, the loss is

    E_q[−log p(y|x)] + strength · KL(q ‖ q′) / N,
    KL(q ‖ q′) = ½ Σ_i [log(σ′_i²/σ_i²) + (σ_i² + (μ_i − μ′_i)²)/σ′_i² − 1].
"""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from pydantic import PositiveFloat
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Unsupported
from fsdbench.estimators.basics.errors import describe, lacks_transform
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.statistics.examples import pack, unpack
from fsdbench.harness.learners.interface import (
    Learner,
    Predictor,
    Scenario,
    finish,
    prefixed,
    register_learner,
)
from fsdbench.harness.learners.linear_layers import last_layer, mlp_layers
from fsdbench.harness.learners.variational.mean_field import (
    MeanField,
    MeanFieldMlp,
    MeanFieldNetwork,
    Sampler,
    expected_loss,
    predict,
)

_NEW_HEAD_STD = 0.1


@register_learner("vcl")
@dataclass(frozen=True)
class Vcl(Learner):
    """Variational continual learning: the last posterior over the weights is the next prior."""

    version = 1
    bayesian = True
    step_cost = 4

    batch_size: int = 256
    samples: Count = 10
    """Draws of the weights in each step."""
    prediction_samples: Count = 100
    prior_variance: PositiveFloat = 1.0
    """The prior of every weight at the first task, and of each new head's weights."""
    log_variance: float = -6.0
    """What the weights' log σ² starts from."""
    start_epochs: Count | None = None
    """The first means come from a maximum-likelihood fit this long. None: task 1's epochs."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        network = scenario.build()
        if task == 1:
            self._require_suitable(network, examples, scenario)
            start = dataclasses.replace(self, first_epochs=self.start_epochs or self.first_epochs)
            finish(start.train(network, examples, task, scenario))
        posterior = self._posterior(network, state, scenario)
        new = torch.full_like(posterior.mean, task == 1, dtype=torch.bool)
        if scenario.multi_head:
            last = network.get_submodule(last_layer(network, examples.inputs, "VCL"))
            for parameter, flags in zip(network.parameters(), posterior.split(new), strict=True):
                if any(parameter is p for p in last.parameters()):
                    flags.fill_(False)[scenario.head(task)] = True
        prior = posterior.state()
        prior = {
            "mean": prior["mean"].masked_fill(new, 0),
            "log_variance": prior["log_variance"].masked_fill(new, math.log(self.prior_variance)),
        }
        if task > 1 and scenario.multi_head:  # The new head's log σ² has not moved yet.
            drawn = nn.init.trunc_normal_(torch.empty_like(posterior.mean)) * _NEW_HEAD_STD
            posterior.mean.detach().copy_(drawn.where(new, prior["mean"]))
        self._fit(posterior, prior, examples, task, scenario)
        return posterior.state()

    def predictor(self, state: State, learned: int, scenario: Scenario) -> Predictor:
        sampler = self._posterior(scenario.build(), state, scenario).sampler(
            self.prediction_samples
        )
        return lambda task, inputs: predict(sampler, inputs, scenario.head(task))

    def objective(
        self, posterior: MeanField, prior: State, count: int, head: slice
    ) -> Callable[[Examples], Tensor]:
        """The loss of a batch, out of `count` examples."""
        precision = prior["log_variance"].neg().exp()

        def loss(batch: Examples) -> Tensor:
            # Where q is the prior, as in other tasks' heads, the gradient of this is exactly 0.
            log_ratio = posterior.log_variance - prior["log_variance"]
            moved = (posterior.mean - prior["mean"]).square()
            twice_kl = (log_ratio.expm1() - log_ratio).addcmul(moved, precision).sum()
            logits = posterior.sample(batch.inputs, self.samples)[..., head]
            fit = expected_loss(logits, batch.labels)
            return fit.add(twice_kl, alpha=self.strength / (2 * count))

        return loss

    def _fit(
        self, posterior: MeanField, prior: State, examples: Examples, task: int, scenario: Scenario
    ) -> None:
        loss = self.objective(posterior, prior, len(examples.inputs), scenario.head(task))
        finish(self.descend(posterior.parameters(), loss, examples, task, scenario))

    def _posterior(self, network: nn.Module, state: State, scenario: Scenario) -> MeanField:
        if layers := mlp_layers(network, scenario.input_shape):
            return MeanFieldMlp(layers, state, self.log_variance)
        return MeanFieldNetwork(network, state, self.log_variance)

    def _require_suitable(self, network: nn.Module, examples: Examples, scenario: Scenario) -> None:
        scenario.require_classes("VCL")
        if examples.labels.ndim != 1:
            raise Unsupported("VCL needs one label for each example.")
        fixed = [name for name, p in network.named_parameters() if not p.requires_grad]
        if fixed := fixed + [name for name, _ in network.named_buffers()]:
            raise Unsupported(
                f"VCL makes every weight a Gaussian, but {fixed[0]!r} is a buffer or is frozen."
            )
        if scenario.multi_head:
            last_layer(network, examples.inputs, "VCL")
        try:
            self._posterior(network, {}, scenario).sample(examples.inputs[:2], 2)
        except RuntimeError as error:
            if not lacks_transform(error):
                raise
            raise Unsupported(
                f"VCL cannot run this network on a batch of weight samples: {describe(error)}"
            ) from error


@register_learner("vcl-coreset")
@dataclass(frozen=True)
class VclCoreset(Vcl):
    """VCL that holds a coreset back from training, and fits a throwaway copy to it to predict."""

    version = 1
    step_cost = 5

    size: Count = 40
    """The coreset's examples of each task."""
    selection: Literal["random", "k-center"] = "random"
    coreset_epochs: Count = 100
    """How long a copy is fitted. A single head has one copy, and several heads have one each."""

    def learn(self, state: State, task: int, examples: Examples, scenario: Scenario) -> State:
        scenario.require_classes("VCL")
        count = len(examples.inputs)
        if count <= self.size:
            raise Unsupported(
                f"VCL takes its coreset out of the training data, so a size of {self.size} leaves "
                f"none of task {task}'s {count} examples."
            )
        if self.selection == "random":
            rows = torch.randperm(count, device=scenario.device)[: self.size]
        else:
            rows = k_centers(examples.inputs, self.size)
        others = torch.ones(count, dtype=torch.bool, device=scenario.device)
        rest, coreset = examples.select(others.index_fill_(0, rows, False)), examples.select(rows)
        kept = prefixed(f"coreset/{task}/", pack(coreset.inputs))
        kept[f"labels/{task}"] = coreset.labels
        return state | super().learn(state, task, rest, scenario) | kept

    def predictor(self, state: State, learned: int, scenario: Scenario) -> Predictor:
        schedule = dataclasses.replace(
            self, epochs=self.coreset_epochs, least_steps=0, first_epochs=None, first_lr=None
        )

        def fitted(*tasks: int) -> Sampler:
            inputs = torch.cat([unpack(under(f"coreset/{task}/", state)) for task in tasks])
            labels = torch.cat([state[f"labels/{task}"] for task in tasks])
            copy = self._posterior(scenario.build(), state, scenario)
            schedule._fit(copy, state, Examples(inputs, labels), tasks[-1], scenario)
            return copy.sampler(self.prediction_samples)

        tasks = range(1, learned + 1)
        samplers = list(map(fitted, tasks)) if scenario.multi_head else [fitted(*tasks)] * learned
        return lambda task, inputs: predict(samplers[task - 1], inputs, scenario.head(task))

    def datapoints(self, state: State) -> int:
        return sum(map(len, under("labels/", state).values()))


def k_centers(inputs: Tensor, size: int) -> Tensor:
    """Greedily: the first row, and then always the row furthest from those chosen."""
    points = inputs.flatten(1).float()
    nearest = torch.full_like(points[:, 0], math.inf)
    rows = [torch.zeros(1, dtype=torch.int64, device=points.device)]
    while len(rows) < size:
        distances = (points - points[rows[-1]]).norm(dim=1)
        nearest = nearest.minimum(distances).index_fill_(0, rows[-1], -1)
        rows.append(nearest.argmax(0, keepdim=True))
    return torch.cat(rows)
