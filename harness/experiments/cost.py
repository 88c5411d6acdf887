"""Cost: what an estimator stores, what it needs while it works, and how long it takes."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from fsdbench.estimators import FsdError, SampledEstimator, Summary
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.harness.engine.jobs import Job, Result
from fsdbench.harness.engine.meters import Meter, best_seconds, block_seconds
from fsdbench.harness.engine.provenance import processor
from fsdbench.harness.learners.paper_costs import paper_cost
from fsdbench.harness.planning.experiment import Entry
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor

_MIN_CALLS = 32
# Of the short rounds that `fsdbench compare` tests.
_ROUNDS, _CALLS_A_ROUND = 12, 4


@dataclass(frozen=True)
class Settings:
    samples: int
    """Rows per call, for estimators that sample or store examples."""
    fit_repeats: int
    call_repeats: int


def plan(
    settings: Settings, anchor: Anchor, distance: str, methods: Sequence[Method]
) -> list[Entry]:
    methods = [method.with_samples(settings.samples) for method in methods]
    machine = processor(anchor.device)
    jobs = [Costs(anchor, distance, settings, method, machine) for method in methods]
    return [Entry(job.method, job, further_tables=("timings",)) for job in jobs]


@dataclass(frozen=True, eq=False)
class Costs(Job):
    """A row of `cost`, and then those of `timings`."""

    alone = True

    anchor: Anchor
    distance: str
    settings: Settings
    method: Method
    processor: str
    """Part of the key, since timings hold for one kind of machine."""

    @property
    def title(self) -> str:
        return f"cost of {self.method.label}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor]

    def run(self, *needed: Result) -> Result:
        settings, device = self.settings, self.anchor.device
        anchor, examples = self.anchor.network(needed[0]), self.anchor.examples(1)
        # A moved model, since products with a Δθ of zero could be unusually fast.
        model = self.anchor.network(needed[0])
        generator = torch.Generator().manual_seed(derive_seed(self.anchor.seed, "cost"))
        trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
        with torch.no_grad():
            for parameter in trainable:
                parameter.add_(0.01 * torch.randn(parameter.shape, generator=generator).to(device))
        # The reference pass is in eval mode, as every estimate is.
        evaluated, batch = copy.deepcopy(model).eval(), examples.inputs[: settings.samples].clone()
        data = self.anchor.summarized(examples)

        def fit() -> Summary:
            return self.method.fit(anchor, data, self.distance, self.anchor.seed)

        def differentiate(value: Tensor, network: nn.Module) -> None:
            if not value.requires_grad:
                raise FsdError("The estimate has no gradient to time.")
            trained = [p for p in network.parameters() if p.requires_grad]
            torch.autograd.grad(value, trained, allow_unused=True)

        def value() -> None:
            with torch.no_grad():
                summary(model)

        def gradient() -> None:
            differentiate(summary(model), model)

        def plain() -> None:
            differentiate(evaluated(batch).square().sum(), evaluated)

        # The metered passes come first, and are the warm-up for the timed ones.
        with Meter(device) as fitting:
            summary = fit()
        cached, calls = summary.working_nbytes, _whole_cycles(summary)
        gradients, values = (_metered(work, calls, device) for work in (gradient, value))
        plain()
        seconds = best_seconds([value, gradient], calls, settings.call_repeats, device)
        (reference,) = best_seconds([plain], _MIN_CALLS, settings.call_repeats, device)
        rounds = block_seconds([value, plain, gradient], _CALLS_A_ROUND, _ROUNDS, device)
        fits = [
            (*best_seconds([fit], 1, 1, device), *best_seconds([plain], _CALLS_A_ROUND, 3, device))
            for _ in range(settings.fit_repeats)
        ]
        timings: dict[str, Sequence[tuple[float, ...]]] = {
            "value": [(own, beside) for own, beside, _ in rounds],
            "gradient": [(own, beside) for _, beside, own in rounds],
            "fit": fits,
        }
        row = {
            "table": "cost",
            "nbytes": summary.nbytes,
            "anchor_nbytes": summary.anchor_nbytes,
            **paper_cost(summary, examples),
            "cache_nbytes": summary.working_nbytes,
            "working_nbytes": cached + gradients.peak_nbytes,
            "fit_peak_nbytes": fitting.peak_nbytes,
            "value_flops": round(values.flops / calls),
            "gradient_flops": round(gradients.flops / calls),
            "fit_seconds": min(own for own, _ in fits),
            "value_seconds": seconds[0],
            "gradient_seconds": seconds[1],
            "reference_seconds": reference,
            "threads": torch.get_num_threads(),
            "processor": processor(device),
        }
        samples = [
            {"table": "timings", "work": work, "round": number}
            | {"seconds": float(f"{own:.4g}"), "reference_seconds": float(f"{beside:.4g}")}
            for work, pairs in timings.items()
            for number, (own, beside) in enumerate(pairs, 1)
        ]
        return Result([row, *samples])


def _whole_cycles(summary: Summary) -> int:
    """Calls to a block, so that each block pays for its share of pool refills."""
    cycle = summary.estimator.cycle if isinstance(summary.estimator, SampledEstimator) else 1
    return cycle * -(-_MIN_CALLS // cycle)


def _metered(work: Callable[[], None], calls: int, device: str) -> Meter:
    meter = Meter(device)
    with meter:
        for _ in range(calls):
            work()
    return meter
