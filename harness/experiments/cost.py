"""Cost: what an estimator stores, what it needs while it works, and how long it takes."""

import copy
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import FsdError, SampledEstimator, Summary
from fsdbench.estimators.basics.randomness import derive_seed
from fsdbench.estimators.tracing.gating import record_gates
from fsdbench.harness.engine.jobs import Cost, Job, Result, Row
from fsdbench.harness.engine.meters import Meter, best_seconds, block_seconds
from fsdbench.harness.engine.provenance import processor
from fsdbench.harness.experiments.fidelity import Fidelity
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor

_MIN_CALLS = 32
# Of the short rounds that `fsdbench compare` tests.
_ROUNDS, _CALLS_A_ROUND = 12, 4


@register_experiment("cost")
@dataclass(frozen=True)
class Costs(Experiment):
    """Stored bytes, working memory, FLOPs and time."""

    order = 3

    samples: int
    """Rows per call, for estimators that sample or store examples."""
    fit_repeats: int
    call_repeats: int
    calls: int | None = None
    """In a timed block, for a large network. A call then repeats one draw, and is charged its
    share of the time that a draw takes. None: whole cycles of the sample pool."""
    one_slot: bool = False
    """Whether timed calls keep to one of the pool's draws. It is refilled as often as any, so a
    far shorter block has its share of drawing."""

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        anchor, machine = request.anchor(seed), processor(request.device)
        fidelity = Fidelity.from_profile(request.profile)
        for method in request.methods:
            penalty, measure = method.with_samples(self.samples), fidelity.configured(method)
            job = Metering(anchor, request.distance, self, penalty, measure, machine)
            yield Entry(job.method, job, further_tables=("timings",))


@dataclass(frozen=True, eq=False)
class Metering(Job):
    """A row of `cost`, and then those of `timings`."""

    alone = True

    anchor: Anchor
    distance: str
    settings: Costs
    method: Method
    measure: Method
    """The method with as many samples as `fidelity` gives it."""
    processor: str
    """Part of the key, since timings hold for one kind of machine."""

    @property
    def title(self) -> str:
        return f"cost of {self.method.label}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor]

    def cost(self) -> Cost:
        fits = (2 + self.settings.fit_repeats) * self.method.fit_cost(self.anchor.size(1))
        calls = (
            (self.settings.calls or 100)
            * (3 + self.settings.call_repeats)
            * self.method.call_cost()
        )
        return self.anchor.cost_of(fits + calls)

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

        draw = None if settings.calls is None else 0

        def value(draw: int | None = draw) -> None:
            with torch.no_grad():
                summary(model, draw=draw)

        def gradient(draw: int | None = draw) -> None:
            differentiate(summary(model, draw=draw), model)

        def plain() -> None:
            differentiate(evaluated(batch).square().sum(), evaluated)

        # The metered passes come first, and are the warm-up for the timed ones.
        with Meter(device) as fitting:
            summary = fit()
        summary.bind(model)  # The check of a new model is no part of a call.
        summary.guard.period = math.inf
        cached, calls = summary.working_nbytes, settings.calls or _whole_cycles(summary)
        drawing = 0.0 if draw is None else _drawing_seconds(summary, device)
        turns = _turns(summary, calls) if draw is None else 1
        gradient_flops, peak = _metered(gradient, summary, calls, turns, device)
        value_flops, _ = _metered(value, summary, calls, turns, device)
        plain()
        works: list[Callable[[], None]] = [value, gradient]
        if settings.one_slot and draw is None and turns > 1:
            draws = itertools.count(summary.calls, calls // turns)
            works = [lambda: value(next(draws)), lambda: gradient(next(draws))]
            calls = turns * -(-_MIN_CALLS // turns)
        seconds = best_seconds(works, calls, settings.call_repeats, device)
        plain_calls, few = settings.calls or _MIN_CALLS, settings.calls or _CALLS_A_ROUND
        (reference,) = best_seconds([plain], plain_calls, settings.call_repeats, device)
        count = _ROUNDS if draw is None else settings.call_repeats
        rounds = block_seconds([value, plain, gradient], few, count, device)
        fits = [
            (*best_seconds([fit], 1, 1, device), *best_seconds([plain], few, 3, device))
            for _ in range(settings.fit_repeats)
        ]
        if self.measure == self.method or summary.estimator.samples_are_rows:
            measuring = replace(summary, estimator=self.measure.estimator())
        else:
            measuring = self.measure.fit(anchor, data, self.distance, self.anchor.seed)
        estimate = partial(measuring, model, draw=0)  # As in `fidelity`, one draw serves all.
        with torch.no_grad():
            estimate()
            (estimate_seconds,) = best_seconds([estimate], 1, settings.call_repeats + 2, device)
        measuring_seconds = seconds[1] + drawing
        if self.measure != self.method:
            works = [lambda: differentiate(estimate(), model)]
            (measuring_seconds,) = best_seconds(works, 1, settings.call_repeats + 3, device)
        timings: dict[str, Sequence[tuple[float, ...]]] = {
            "value": [(taken, plain_time) for taken, plain_time, _ in rounds],
            "gradient": [(taken, plain_time) for _, plain_time, taken in rounds],
            "fit": fits,
        }
        row = {
            "table": "cost",
            "nbytes": summary.nbytes,
            "anchor_nbytes": summary.anchor_nbytes,
            **paper_cost(summary, examples),
            "cache_nbytes": summary.working_nbytes,
            "working_nbytes": cached + peak,
            "fit_peak_nbytes": fitting.peak_nbytes,
            "value_flops": value_flops,
            "gradient_flops": gradient_flops,
            "fit_seconds": min(taken for taken, _ in fits),
            "value_seconds": seconds[0] + drawing,
            "gradient_seconds": seconds[1] + drawing,
            "reference_seconds": reference,
            "threads": torch.get_num_threads(),
            "processor": processor(device),
            "estimate_seconds": estimate_seconds,
            "measuring_seconds": measuring_seconds,
        }
        samples = [
            {"table": "timings", "work": work, "round": number}
            | {"seconds": float(f"{taken:.4g}"), "reference_seconds": float(f"{plain_time:.4g}")}
            for work, pairs in timings.items()
            for number, (taken, plain_time) in enumerate(pairs, 1)
        ]
        return Result([row, *samples])


def _whole_cycles(summary: Summary) -> int:
    """Calls to a block, so that each block pays for its share of pool refills."""
    cycle = summary.estimator.cycle if isinstance(summary.estimator, SampledEstimator) else 1
    return cycle * -(-_MIN_CALLS // cycle)


def _drawing_seconds(summary: Summary, device: str) -> float:
    """A call's share of one draw, which this leaves in the pool."""
    if not isinstance(estimator := summary.estimator, SampledEstimator):
        return 0.0
    context = summary.context
    fill = partial(estimator.probe, summary.state, summary.anchor, context)
    return best_seconds([fill], 1, 1, device)[0] / estimator.reuse


def _turns(summary: Summary, calls: int) -> int:
    """How often a block goes round the pool, if it is one cycle. Otherwise 1."""
    estimator = summary.estimator
    if isinstance(estimator, SampledEstimator) and estimator.cycle == calls:
        return estimator.reuse
    return 1


def _metered(
    work: Callable[[], None], summary: Summary, calls: int, turns: int, device: str
) -> tuple[int, int]:
    """A call's mean FLOPs in a block, and the peak of memory.

    Metering is slow. So it covers the turn that fills the pool, and one of those that reuse it.
    """
    start, flops = summary.calls, []
    with Meter(device) as meter:
        for _ in range(min(turns, 2)):
            for _ in range(calls // turns):
                work()
            flops.append(meter.flops)
    summary.calls = start + calls
    return round((flops[0] + (turns - 1) * (flops[-1] - flops[0])) / calls), meter.peak_nbytes


@dataclass(frozen=True)
class Sizes:
    """The symbols of the paper's Table 3."""

    p: list[int]
    """Parameters in each layer."""
    A: int
    d: int
    N: int
    C: int

    @property
    def P(self) -> int:
        return sum(self.p)


_FORMULAS: dict[str, Callable[[Sizes], int]] = {
    "2P": lambda s: 2 * s.P,
    # OSLA's entry counts whole blocks. Kronecker factors are far smaller.
    "P + Σ pₗ²": lambda s: s.P + sum(p**2 for p in s.p),
    # The second P is Δθ, which is computed in each call and not stored.
    "2P + Nd": lambda s: 2 * s.P + s.N * s.d,
    "P + A + d + d²": lambda s: s.P + s.A + s.d + s.d**2,
    "P + A + 2d": lambda s: s.P + s.A + 2 * s.d,
    "P + C(A + d + d²)": lambda s: s.P + s.C * (s.A + s.d + s.d**2),
    "P + A + Nd": lambda s: s.P + s.A + s.N * s.d,
}


def paper_cost(summary: Summary, examples: Examples) -> Row:
    """The memory cost that the BGLN paper states (Table 1, Appendix E.1), if it states one.

    The formula counts stored numbers, and the bytes are at the network's precision.
    """
    text = summary.estimator.paper_memory or ""
    if text not in _FORMULAS:
        return {"paper_formula": text, "paper_nbytes": None}
    layers = (module.parameters(recurse=False) for module in summary.anchor.modules())
    # Only estimators that gate the network are sure to have got one that can be gated.
    gates = record_gates(summary.anchor, examples.inputs[:1])[1] if "A" in text else ()
    sizes = Sizes(
        p=[sum(parameter.numel() for parameter in layer) for layer in layers],
        A=sum(gate.slope.numel() for gate in gates),
        d=examples.inputs[0].numel(),
        N=len(summary.state.get("inputs", summary.state.get("codes", ()))),
        C=len(examples.labels.unique()),
    )
    width = next(summary.anchor.parameters()).element_size()
    return {"paper_formula": text, "paper_nbytes": width * _FORMULAS[text](sizes)}
