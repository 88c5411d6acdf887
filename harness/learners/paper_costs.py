"""The memory costs that the BGLN paper states (Table 1, Appendix E.1), in stored numbers."""

from collections.abc import Callable
from dataclasses import dataclass

from fsdbench.datasets import Examples
from fsdbench.estimators import Estimator, State, Summary
from fsdbench.estimators.curvature.gauss_newton import CurvatureEstimator
from fsdbench.estimators.layerwise import Layerwise
from fsdbench.estimators.tracing.gating import record_gates
from fsdbench.harness.engine.jobs import Row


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
    """The formula and its bytes at the network's precision; blank where the paper has none."""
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


def paper_datapoints(estimator: Estimator, state: State) -> int | None:
    """As Figure 2 counts: each stored example, and two for a Gaussian, however large it is.

    None for a plugin that may keep examples in a form of its own.
    """
    if estimator.keeps_examples is False:
        gaussian = "share" in state and state.keys() & {"mean", "components"}
        return 2 * len(state["share"]) if gaussian else 0
    if isinstance(estimator, CurvatureEstimator | Layerwise):
        return 0
    stored = state.get("inputs", state.get("codes"))
    return None if stored is None or not estimator.keeps_examples else len(stored)
