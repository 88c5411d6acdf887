"""The job that takes one method through a task sequence. It resumes at a task boundary."""

from dataclasses import dataclass
from statistics import fmean

from fsdbench.estimators.basics.options import format_options
from fsdbench.harness.engine.costs import Cost
from fsdbench.harness.engine.jobs import Checkpoint, Job, Result, Row
from fsdbench.harness.experiments.continual.methods import ConfiguredMethod
from fsdbench.harness.experiments.continual.search import Search, Tuned, best_of
from fsdbench.harness.experiments.continual.setup import ContinualSetup
from fsdbench.harness.learners.interface import Diverged, Learner


@dataclass(frozen=True, eq=False)
class ContinualJob(Job):
    setup: ContinualSetup
    configured: ConfiguredMethod
    tuned: Tuned | Search | None
    """None: the method has no strength."""
    chosen_by: str

    def needs(self) -> list[Job]:
        return [self.tuned] if isinstance(self.tuned, Search) else []

    @property
    def title(self) -> str:
        return f"{self.configured.method.label} on {self.setup.data.name}, seed {self.setup.seed}"

    def cost(self) -> Cost:
        if isinstance(self.tuned, Tuned):
            return self.tuned.point.configure(self.configured).cost(self.setup)
        return self.configured.cost(self.setup)

    def prepare(self, needed: tuple[Result, ...]) -> tuple[Learner, Tuned | None]:
        tuned = best_of(needed[0].rows) if isinstance(self.tuned, Search) else self.tuned
        learner = (
            self.configured.learner() if tuned is None else tuned.point.learner(self.configured)
        )
        return learner, tuned


@dataclass(frozen=True, eq=False)
class ContinualRun(ContinualJob):
    """One row of `continual`, and the accuracy matrix."""

    def run(self, *needed: Result) -> Result:
        return self.resume(Checkpoint(), *needed)

    def resume(self, checkpoint: Checkpoint, *needed: Result) -> Result:
        learner, tuned = self.prepare(needed)
        setup, saved = self.setup, checkpoint.read()
        matrix, tasks = list(saved.rows), setup.scenario.tasks
        state = {name: tensor.to(setup.device) for name, tensor in saved.tensors.items()}
        stages = setup.stages(learner, state, matrix[-1]["learned"] if matrix else 0)
        del state, saved
        try:
            for state, rows in stages:
                matrix += rows
                if rows[0]["learned"] < tasks:
                    checkpoint.write(Result(matrix, state))
            outcome = {"diverged": False, **summarize(matrix)}
        except Diverged:
            outcome = {
                "diverged": True,
                **dict.fromkeys(("accuracy", "backward_transfer", "nbytes")),
            }
        choice = dict.fromkeys(("strength", "penalty_distance", "temperature"))
        if tuned is not None:
            choice = {name: tuned.point.columns[name] for name in choice}
        used = self.configured if tuned is None else tuned.point.configure(self.configured)
        row = {
            "method": self.configured.method.name,
            "scenario": "multi-head" if setup.data.multi_head else "single-head",
            "network": setup.architecture.name,
            "tasks": tasks,
            "epochs": learner.epochs,
            **choice,
            "chosen_by": self.chosen_by,
            "at_edge": tuned is not None and tuned.at_edge,
            **outcome,
            "lr": learner.lr,
            "rate_searched": tuned is not None and tuned.point.lr is not None,
            "authors": tuned is not None and tuned.point.authors,
            "used_options": format_options(used.shown.options),
        }
        cells = [{"table": "continual_matrix", **cell} for cell in matrix]
        return Result([{"table": "continual", **row}, *cells])


def summarize(matrix: list[Row]) -> Row:
    """With R[i, j] the accuracy on task j after task i, and T tasks (Appendix E.2):

    accuracy = mean of R[T, j];  backward transfer = mean over j < T of R[T, j] − R[j, j].
    """
    r = {(cell["learned"], cell["task"]): cell["accuracy"] for cell in matrix}
    last = matrix[-1]["learned"]
    known = last > 1 and None not in r.values()
    return {
        "accuracy": fmean(r[last, j] for j in range(1, last + 1)),
        "backward_transfer": fmean(r[last, j] - r[j, j] for j in range(1, last)) if known else None,
        "nbytes": matrix[-1]["nbytes"],
    }
