"""A job: a piece of work whose result depends on its fields and its code alone.

For `--dry-run`, a job states its cost in rows of a plain training step.
"""

import dataclasses
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property, lru_cache
from typing import Any, ClassVar, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fsdbench.datasets import TaskSequence
from fsdbench.estimators.basics.registry import is_built_in
from fsdbench.estimators.distances import DISTANCES
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.identity.code import Code
from fsdbench.harness.identity.imports import library_versions

FORWARD = 0.25
"""What a row costs if it needs no gradient."""

STEP_ROWS = 128
"""The rows of the training step in which estimators state their `call_cost`."""

OVERHEAD = 1.5
"""What gathering batches, checking and testing usually multiply a step's time by."""


class Cost(NamedTuple):
    """As much work as plain training of this network on this many rows of the data."""

    rows: float
    data: TaskSequence
    architecture: Architecture
    overhead: float = OVERHEAD


@lru_cache(maxsize=32)
def task_size(data: TaskSequence, task: int) -> int:
    """Its training examples. Tasks are slow to make, so the second stands for all later ones."""
    return task_size(data, 2) if task > 2 else len(data.examples(task, "train").inputs)


Row: TypeAlias = dict[str, Any]

_code_of = cache(Code.of)

# What fsdbench's own jobs compute with, pretrained models included. `Code` has the user's.
_LIBRARIES = (
    *("torch", "numpy", "scipy", "sklearn", "torchvision"),
    *("transformers", "timm", "peft", "sentence_transformers"),
)


@dataclass(frozen=True)
class Result:
    rows: list[Row] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)


class Checkpoint:
    """Where a long job leaves what it has done so far. This one keeps nothing."""

    def read(self) -> Result:
        """What was written last, or an empty result."""
        return Result()

    def write(self, progress: Result) -> None:
        """May do nothing, if little work would be lost."""

    def part(self, name: str) -> "Checkpoint":
        """Another place, for a part of the work. It lasts no longer than this one."""
        return Checkpoint()

    def clear(self) -> None:
        """Forget what was written, here and in the parts."""


@dataclass(frozen=True, eq=False)
class Job(ABC):
    alone: ClassVar[bool] = False
    """Whether the job takes timings, and so must have the machine to itself."""

    @property
    @abstractmethod
    def title(self) -> str:
        """A few words for progress and error messages."""

    def needs(self) -> Sequence["Job"]:
        """The jobs whose results `run` takes. Each must be among this job's fields."""
        return ()

    def cost(self) -> Cost | None:
        """Its work for `--dry-run`, without that of the jobs that it needs. None: not known."""
        return None

    @abstractmethod
    def run(self, *needed: Result) -> Result: ...

    def resume(self, checkpoint: Checkpoint, *needed: Result) -> Result:
        """`run`, for a job that can go on from where an earlier attempt was stopped."""
        return self.run(*needed)

    @cached_property
    def key(self) -> str:
        """A hash of the settings, the data's fingerprint, the code and the libraries' versions."""
        settings = json.dumps(_fields(self), sort_keys=True, default=_identity)
        # Settings hold a distance by its name, and a search may choose a built-in one.
        distances = [
            kind
            for name, kind in DISTANCES.available().items()
            if is_built_in(kind) or json.dumps(name) in settings
        ]
        code = [_code_of(kind).key for kind in (type(self), *distances)]
        return digest([type(self).__qualname__, code, _versions(), settings])


@cache
def _versions() -> list[str]:
    return [torch.__version__, np.__version__, *library_versions(_LIBRARIES)]


def digest(value: object) -> str:
    """A hash of settings: plain values, dataclasses, data sets and jobs."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_identity).encode()).hexdigest()


def _identity(value: object) -> object:
    if isinstance(value, Job):
        return value.key
    if isinstance(value, TaskSequence):
        names = ("name", "network", "fingerprint", "source", "loss", "multi_head")
        return [getattr(value, name) for name in names]
    return _fields(value)


def _fields(value: Any) -> dict[str, object]:
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
