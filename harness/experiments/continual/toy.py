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
from fsdbench.harness.experiments.continual import experiment as continual
from fsdbench.harness.experiments.continual.jobs import ContinualJob
from fsdbench.harness.learners.interface import Diverged
from fsdbench.harness.planning.experiment import Entry
from fsdbench.harness.runs.run import Request

USES = ("continual",)

_BAYESIAN = ("s-fsvi", "vcl", "vcl-coreset", "fromp", "frcl", "var-gp")
_CURVE = (-2.4, 2.4, 121)
_PLANE = ((-3.0, 3.0, 37), (-2.5, 2.5, 31))
_PLANE_STAGES = (1, 2, 5)


@dataclass(frozen=True)
class Settings:
    continual: continual.Settings


def plan_request(settings: Settings, request: Request, seed: int) -> Iterator[Entry]:
    """A picture shows one seed. Estimators draw the curve, and Bayesian learners the plane."""
    if seed != request.seeds[0]:
        return
    table = "toy" if request.data.loss == "squared" else "uncertainty"
    methods = [m for m in request.methods if (m.name in _BAYESIAN) == (table == "uncertainty")]
    request = dataclasses.replace(request, methods=methods)
    for entry in continual.attempts(Drawing, settings.continual, request, seed):
        yield dataclasses.replace(entry, table=entry.table or table)


@dataclass(frozen=True, eq=False)
class Drawing(ContinualJob):
    """The training points, and the predictions on a grid after some of the tasks."""

    def run(self, *needed: Result) -> Result:
        course, learner = self.course, self.prepare(needed)[0]
        is_curve = course.data.loss == "squared"
        axes = [torch.linspace(*axis).double() for axis in ([_CURVE] if is_curve else _PLANE)]
        grid = torch.cartesian_prod(*axes).reshape(-1, len(axes))
        rows = []
        try:
            for task, (state, _) in enumerate(course.stages(learner, tested=lambda _: False), 1):
                rows += _rows("data", task, *course.data.examples(task, "train"))
                predict = course.predictor(learner, state, task)
                if predict is not None and (is_curve or task in _PLANE_STAGES):
                    outputs = predict(task, grid.float().to(course.device)).cpu()
                    if is_curve:
                        rows += _rows("function", task, grid, outputs)
                    else:
                        rows += _rows("prediction", task, grid, outputs.softmax(1)[:, 1])
        except Diverged:
            raise FsdError("Training diverged.") from None
        return Result(rows)


def _rows(kind: str, task: int, inputs: Tensor, values: Tensor) -> list[Row]:
    table = torch.column_stack([inputs.double(), values.double()]).round(decimals=4)
    return [
        {"kind": kind, "task": task, **dict(zip(("x", "y", "value"), line, strict=False))}
        for line in table.tolist()
    ]
