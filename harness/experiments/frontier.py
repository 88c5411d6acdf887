"""Frontier: accuracy against memory and time, with each estimator's memory knob swept.

A point joins one setting's fidelity, minimization and cost. Those are the very jobs of the three
experiments, so whatever they have stored is not run again.

The ablation shows where BGLN's error comes from, by trying each kind of input under each kind of
gate. BGLN-S is the cell (gaussian, bernoulli), LAFTR is (real, anchor), and `mixture` is
(mixture, real).
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from fsdbench.estimators import Probe, SampledEstimator
from fsdbench.estimators.basics.options import Option
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import freeze
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.statistics.examples import pack
from fsdbench.estimators.tracing.gating import run_gated
from fsdbench.estimators.tracing.operations import require_gateable
from fsdbench.harness.engine.jobs import Cost, Job, Result, Row
from fsdbench.harness.experiments.cost import Costs
from fsdbench.harness.experiments.fidelity import Fidelity, PairRun, cost_of_pairs, estimate_pairs
from fsdbench.harness.experiments.minimization import Minimization
from fsdbench.harness.planning.experiment import Entry, Experiment, Request, register_experiment
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor


@register_experiment("frontier")
@dataclass(frozen=True)
class Frontier(Experiment):
    """Accuracy against memory and time, and where BGLN's error comes from."""

    order = 4

    budgets: list[float]
    """Extra bytes, counted in float32 examples."""
    fidelity: Fidelity
    minimization: Minimization
    cost: Costs

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        anchor = request.anchor(seed)
        swept = {method.label: method for method in _sweep(request.methods, self.budgets, anchor)}
        request = dataclasses.replace(request, methods=list(swept.values()))
        estimates, sweeps, costs = (
            {entry.method.label: entry for entry in experiment.plan(request, seed)}
            for experiment in (self.fidelity, self.minimization, self.cost)
        )
        for label, method in swept.items():
            jobs = estimates[label].job, sweeps[label].job, costs[label].job
            yield Entry(method, FrontierPoint(*jobs, anchor, label))
        yield from _ablation(self.fidelity, request, seed)


def _sweep(methods: Sequence[Method], budgets: list[float], anchor: Anchor) -> Iterator[Method]:
    """Each method, and its variants if it has a `budget` or a `size` that the user left unset."""
    inputs = dataclasses.replace(anchor, device="cpu").examples(1).inputs  # Planning needs no GPU.
    values = inputs[0].numel()
    # A coreset's table of levels is not held against it, so that it gets the whole budget.
    example_nbytes = values * (1 if "codes" in pack(inputs[:1000]) else inputs.element_size())
    for method in methods:
        yield method
        knob = next((name for name in ("budget", "size") if name in method.options), None)
        if knob is None or knob in method.written:
            continue
        for examples in budgets:
            nbytes = round(4 * values * examples)
            value = nbytes if knob == "budget" else max(1, nbytes // example_nbytes)
            is_default = examples == method.estimator_class.default_examples
            if value != method.options[knob] and not is_default:
                options, written = method.options | {knob: value}, method.written | {knob: value}
                yield dataclasses.replace(method, options=options, written=written)


@dataclass(frozen=True, eq=False)
class FrontierPoint(Job):
    estimates: Job
    sweep: Job
    costs: Job
    anchor: Anchor
    label: str = dataclasses.field(compare=False)

    @property
    def title(self) -> str:
        return f"frontier of {self.label}, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.estimates, self.sweep, self.costs]

    def cost(self) -> Cost:
        return self.anchor.cost_of(0)

    def run(self, *needed: Result) -> Result:
        # Every worker imports this module, and the reports' libraries take seconds to import.
        import pandas as pd

        from fsdbench.reports.sections.fidelity import scores_of_seed

        pairs, checkpoints, (costs, *_) = (result.rows for result in needed)
        scores = scores_of_seed(pd.DataFrame(pairs))
        times = (f"{work}_seconds" for work in ("gradient", "measuring", "reference"))
        kept = ("nbytes", "anchor_nbytes", *times, "processor")
        row = {name: value if math.isfinite(value) else None for name, value in scores.items()}
        return Result([row | _penalty(checkpoints) | {name: costs[name] for name in kept}])


def _penalty(checkpoints: list[Row]) -> Row:
    """The minimization score of one seed."""
    import pandas as pd

    from fsdbench.reports.folder.schema import GROUP
    from fsdbench.reports.sections.minimization import minimization_scores

    table = pd.DataFrame(checkpoints).assign(seed=0, **dict.fromkeys(GROUP, ""))
    scores = minimization_scores(table).iloc[0]
    penalty_fsd = float(scores["true_fsd"]) if scores["seeds_reached"] else None
    return {"penalty_fsd": penalty_fsd, "at_edge": bool(scores["at_edge"])}


GATES = ("real", "anchor", "bernoulli")


def _ablation(settings: Fidelity, request: Request, seed: int) -> Iterator[Entry]:
    """Nothing, if the user names estimators and none of them is one that this explains."""
    sources = {
        kind: Method.from_spec(name).with_samples(settings.samples)
        for kind, name in request.profile.settings["methods"]["ablation"].items()
    }
    explained = {sources[kind].name for kind in ("gaussian", "diagonal")}
    if "estimators" in request.named and not any(m.name in explained for m in request.methods):
        return
    anchor, runs = request.anchor(seed), settings.runs(request, seed)
    for inputs, source in sources.items():
        for gates in GATES:
            cell = AblationCell(
                anchor, request.distance, runs, inputs, gates, source, sources["diagonal"]
            )
            choice: dict[str, Option] = {"inputs": inputs, "gates": gates}
            options = choice | {"samples": settings.samples}
            yield Entry(Method("ablation", options, source.code, choice), cell, "ablation")


@dataclass(frozen=True, eq=False)
class AblationCell(Job):
    anchor: Anchor
    distance: str
    runs: Sequence[PairRun]
    inputs: str
    gates: str
    input_source: Method
    gate_source: Method

    @property
    def title(self) -> str:
        return f"{self.inputs} inputs under {self.gates} gates, seed {self.anchor.seed}"

    def needs(self) -> list[Job]:
        return [self.anchor, *self.runs]

    def cost(self) -> Cost:
        return cost_of_pairs(self.anchor, self.runs, self.input_source)

    def run(self, *needed: Result) -> Result:
        anchor = freeze(self.anchor.network(needed[0]))
        drawn = self._drawn(self.input_source, anchor, draw=0)
        probe = self._probe(anchor, drawn.inputs)
        rho = Distance(self.distance)
        pairs = estimate_pairs(
            self.anchor,
            self.anchor.network(needed[0]),
            needed[1:],
            lambda model: rho(probe.outputs, probe.run(freeze(model)), drawn.weights),
        )
        return Result([{"inputs": self.inputs, "gates": self.gates, **pair} for pair in pairs])

    def _probe(self, anchor: nn.Module, inputs: Tensor) -> Probe:
        if self.gates == "real":
            return Probe(inputs, forward(anchor, inputs))
        if self.gates == "anchor":
            require_gateable(anchor, inputs[:3], relu_only=False)
            return Probe(inputs, forward(anchor, inputs), gates_from=anchor)
        # Another draw than the inputs', so that the gates are independent of them.
        gates = self._drawn(self.gate_source, anchor, draw=1).select(slice(len(inputs))).gates
        return Probe(inputs, run_gated(anchor, inputs, gates or ()), gates)

    def _drawn(self, method: Method, anchor: nn.Module, draw: int) -> Probe:
        data = self.anchor.summarized(self.anchor.examples(1))
        summary = method.fit(anchor, data, self.distance, self.anchor.seed)
        assert isinstance(summary.estimator, SampledEstimator)
        context = summary.context.at(draw)
        return summary.estimator.probe(summary.state, summary.anchor, context)
