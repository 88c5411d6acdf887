"""Toy problems on which the learned function can be drawn.

On `toy-curve` that is Figure 1. On `toy-plane` it is the S-FSVI poster's picture of uncertainty.
"""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from fsdbench.estimators import FsdError
from fsdbench.harness.engine.jobs import Result, Row
from fsdbench.harness.experiments.continual.experiment import Continual, ContinualJob
from fsdbench.harness.learners import LEARNERS
from fsdbench.harness.learners.interface import Diverged
from fsdbench.harness.planning.experiment import Entry, Request, register_experiment

_CURVE = (-2.4, 2.4, 121)
_PLANE = ((-3.0, 3.0, 37), (-2.5, 2.5, 31))
_PLANE_STAGES = (1, 2, 5)


@register_experiment("toy")
class Toy(Continual):
    """Functions learned on two small problems (Figure 1, and S-FSVI's uncertainty)."""

    order = 6
    fixed_data = True

    def plan(self, request: Request, seed: int) -> Iterator[Entry]:
        """Bayesian learners draw the plane, with one seed. The others draw the curve."""
        is_plane = request.data.loss != "squared"
        if is_plane and seed != request.seeds[0]:
            return
        methods = [
            method
            for method in request.methods
            if is_plane == (method.is_learner and LEARNERS.find(method.name).bayesian)
        ]
        table = "uncertainty" if is_plane else "toy"
        for entry in self.entries(Drawing, dataclasses.replace(request, methods=methods), seed):
            yield dataclasses.replace(entry, table=entry.table or table)


@dataclass(frozen=True, eq=False)
class Drawing(ContinualJob):
    """The training points, and the predictions on a grid after some of the tasks."""

    def run(self, *needed: Result) -> Result:
        setup, learner = self.setup, self.prepare(needed)[0]
        is_curve = setup.data.loss == "squared"
        axes = [torch.linspace(*axis).double() for axis in ([_CURVE] if is_curve else _PLANE)]
        grid = torch.cartesian_prod(*axes).reshape(-1, len(axes))
        rows = []
        try:
            for task, (state, _) in enumerate(setup.stages(learner, tested=lambda _: False), 1):
                rows += _drawn_rows("data", task, *setup.data.examples(task, "train"))
                predict = setup.predictor(learner, state, task)
                if predict is not None and (is_curve or task in _PLANE_STAGES):
                    outputs = predict(task, grid.float().to(setup.device)).cpu()
                    if is_curve:
                        rows += _drawn_rows("function", task, grid, outputs)
                    else:
                        rows += _drawn_rows("prediction", task, grid, outputs.softmax(1)[:, 1])
        except Diverged:
            raise FsdError("Training diverged.") from None
        return Result(rows)


def _drawn_rows(kind: str, task: int, inputs: Tensor, values: Tensor) -> list[Row]:
    table = torch.column_stack([inputs.double(), values.double()]).round(decimals=4)
    return [
        {"kind": kind, "task": task, **dict(zip(("x", "y", "value"), line, strict=False))}
        for line in table.tolist()
    ]
