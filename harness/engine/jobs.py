"""A job: a piece of work whose result depends on its fields and its code alone."""

import dataclasses
import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, TypeAlias

import numpy as np
import torch
from torch import Tensor

from fsdbench.datasets import TaskSequence
from fsdbench.harness.identity.sources import source_digest

Row: TypeAlias = dict[str, Any]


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

    @abstractmethod
    def run(self, *needed: Result) -> Result: ...

    def resume(self, checkpoint: Checkpoint, *needed: Result) -> Result:
        """`run`, for a job that can go on from where an earlier attempt was stopped."""
        return self.run(*needed)

    @cached_property
    def key(self) -> str:
        """A hash of the settings, the data's fingerprint, the source and the libraries."""
        kind = type(self)
        code = [kind.__qualname__, source_digest(kind), torch.__version__, np.__version__]
        return digest([code, _fields(self)])


def digest(value: object) -> str:
    """A hash of settings: plain values, dataclasses, data sets and jobs."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_identity).encode()).hexdigest()


def _identity(value: object) -> object:
    if isinstance(value, Job):
        return value.key
    if isinstance(value, TaskSequence):
        return [
            value.name,
            value.network,
            value.fingerprint,
            value.source,
            value.loss,
            value.multi_head,
        ]
    return _fields(value)


def _fields(value: Any) -> dict[str, object]:
    return {f.name: getattr(value, f.name) for f in dataclasses.fields(value) if f.compare}
