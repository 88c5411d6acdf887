"""Task 1 as a job of its own, for the methods and trials that learn it alike.

That is so where it has its own schedule, `first_epochs`. Split CIFAR's first task has twice as many
images as the other five together.
"""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from fsdbench.harness.engine.jobs import Checkpoint, Cost, Job, Result
from fsdbench.harness.experiments.continual.setup import ConfiguredMethod, ContinualSetup
from fsdbench.harness.learners.interface import Diverged
from fsdbench.harness.planning.selection import read_method


@dataclass(frozen=True, eq=False)
class FirstTask(Job):
    """A method's state after task 1. It is empty if training diverged."""

    setup: ContinualSetup
    configured: ConfiguredMethod

    @classmethod
    def plain(cls, setup: ContinualSetup, configured: ConfiguredMethod) -> Self | None:
        """The training that the method shares with all others that start plainly, if it does."""
        options: dict[str, Any] = configured.options
        is_plain = vars(configured.kind).get("starts_plainly") and not options.get("keep_adam")
        if not is_plain or options.get("first_epochs") is None:
            return None
        schedule = {key: options[key] for key in ("batch_size", "decay", "least_steps")}
        lr = options.get("first_lr") or options["lr"]
        schedule |= {"epochs": options["first_epochs"], "lr": lr}
        return cls(setup, ConfiguredMethod.of(read_method("finetune"), schedule, {}))

    @classmethod
    def for_any_strength(cls, setup: ContinualSetup, configured: ConfiguredMethod) -> Self | None:
        """With the method's summary of the task. None if the strength may change the state."""
        if cls.plain(setup, configured) or configured.options.get("first_strength") is not None:
            return cls(setup, configured)
        return None

    @property
    def title(self) -> str:
        method, setup = self.configured.method, self.setup
        whose = "the shared network" if method.name == "finetune" else method.label
        return f"task 1 of {whose} on {setup.data.name}, seed {setup.seed}"

    def needs(self) -> list[Job]:
        return [plain] if (plain := self.plain(self.setup, self.configured)) else []

    def cost(self) -> Cost:
        first = dataclasses.replace(self.setup, tasks=1)
        return self.configured.cost(first, trained=bool(self.needs()))

    def run(self, *needed: Result) -> Result:
        return self.resume(Checkpoint(), *needed)

    def resume(self, checkpoint: Checkpoint, *needed: Result) -> Result:
        stages = self.setup.stages(
            self.configured.learner(),
            tested=lambda _: False,
            trained=needed[0].tensors if needed else None,
            checkpoint=checkpoint,
        )
        try:
            return Result(tensors=next(stages)[0])
        except Diverged:  # Whoever needs it then trains, and finds the same.
            return Result()
