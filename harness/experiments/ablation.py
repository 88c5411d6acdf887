"""Where BGLN's error comes from: each kind of input under each kind of gate. Part of `frontier`.

BGLN-S is the cell (gaussian, bernoulli), LAFTR is (real, anchor), and `mixture` is (mixture, real).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from fsdbench.estimators import Probe, SampledEstimator
from fsdbench.estimators.basics.options import Option
from fsdbench.estimators.distances import Distance
from fsdbench.estimators.networks.copies import freeze
from fsdbench.estimators.networks.running import forward
from fsdbench.estimators.tracing.gating import run_gated
from fsdbench.estimators.tracing.operations import require_gateable
from fsdbench.harness.engine.costs import Cost
from fsdbench.harness.engine.jobs import Job, Result
from fsdbench.harness.experiments import fidelity
from fsdbench.harness.experiments.pairs import PairRun
from fsdbench.harness.planning.experiment import Entry, Request
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.training.anchors import Anchor

INPUTS = {"real": "exact", "mixture": "mixture", "gaussian": "bgln-s", "diagonal": "bgln-s-var"}
"""The estimator whose draws supply each kind."""
GATES = ("real", "anchor", "bernoulli")


def plan(settings: fidelity.Fidelity, request: Request, seed: int) -> Iterator[Entry]:
    sources = {
        kind: Method.from_spec(name).with_samples(settings.samples) for kind, name in INPUTS.items()
    }
    anchor, runs = request.anchor(seed), settings.runs(request, seed)
    for inputs, source in sources.items():
        for gates in GATES:
            cell = Cell(anchor, request.distance, runs, inputs, gates, source, sources["diagonal"])
            choice: dict[str, Option] = {"inputs": inputs, "gates": gates}
            options = choice | {"samples": settings.samples}
            yield Entry(Method("ablation", options, source.code, choice), cell, "ablation")


@dataclass(frozen=True, eq=False)
class Cell(Job):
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
        return fidelity.cost_of_pairs(self.anchor, self.runs, self.input_source)

    def run(self, *needed: Result) -> Result:
        anchor = freeze(self.anchor.network(needed[0]))
        drawn = self._drawn(self.input_source, anchor, draw=0)
        probe = self._probe(anchor, drawn.inputs)
        rho = Distance(self.distance)
        pairs = fidelity.estimate_pairs(
            self.anchor,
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
