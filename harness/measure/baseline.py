"""A baseline: a stored copy of the methods' deterministic metrics, and what differs from it."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from pydantic import BaseModel

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe
from fsdbench.estimators.basics.files import replacing
from fsdbench.harness.measure.fixed_problems import Metrics
from fsdbench.harness.planning.methods import Method

FORMAT_VERSION = 1

# Relative. Versions of torch split an operation differently, and a rounded weight can flip.
_TOLERANCES = {"flops": 0.02, "nbytes": 0.02, "spearman": 0.01}
_SCORE_TOLERANCE = 0.003


class Baseline(BaseModel, strict=True, extra="allow"):
    format_version: int
    estimators: dict[str, dict[str, dict[str, int | float | None]]]
    """By label and problem. Learners stand here too."""
    versions: dict[str, str] | None = None
    """Of the built-in methods. A file that has this table demands new ones for new numbers."""

    @classmethod
    def new(cls) -> Self:
        return cls(format_version=FORMAT_VERSION, estimators={})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            baseline = cls.model_validate(json.loads(path.read_bytes()))
        except FileNotFoundError:
            raise FsdError(f"There is no baseline {path}. Write one with --accept.") from None
        except ValueError as error:
            raise FsdError(f"{path} is not a baseline: {describe(error)}") from error
        if baseline.format_version > FORMAT_VERSION:
            raise FsdError(f"The baseline {path} is of a later format. Upgrade fsdbench.")
        return baseline

    def write(self, path: Path) -> None:
        self.estimators = dict(sorted(self.estimators.items()))
        content = self.model_dump(exclude_unset=True)
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")

    def changes(self, method: Method, found: dict[str, Metrics]) -> Iterator[str]:
        """For the better too: an improvement that is not accepted could be lost again unseen."""
        if method.label not in self.estimators:
            yield f"{method.label} is not in the baseline."
            return
        if self._version(method) not in (None, method.code.identity):
            yield f"{method.label} was {self._version(method)}, and is {method.code.identity}."
        for problem, name, text in self._differences(method, found):
            yield f"{method.label} on the {problem}{f': {name}' if name else ''} {text}."

    def lacks_new_version(self, method: Method, found: dict[str, Metrics]) -> bool:
        """Whether its numbers changed under the same version. FLOPs are no such numbers."""
        if self._version(method) != method.code.identity:
            return False
        return any(not name.endswith("flops") for _, name, _ in self._differences(method, found))

    def update(self, method: Method, found: dict[str, Metrics]) -> None:
        self.estimators[method.label] = found
        if self.versions is not None and method.is_built_in:
            self.versions[method.label] = method.code.identity

    def _version(self, method: Method) -> str | None:
        return (self.versions or {}).get(method.label)

    def _differences(
        self, method: Method, found: dict[str, Metrics]
    ) -> Iterator[tuple[str, str, str]]:
        """The problem, the metric if it is about one, and what happened."""
        for problem, metrics in found.items():
            expected = self.estimators.get(method.label, {}).get(problem, {})
            if bool(metrics) != bool(expected):
                yield problem, "", f"is {'no longer' if metrics else 'now'} refused"
                continue
            for name, value in metrics.items():
                before = expected.get(name)
                tolerance = _TOLERANCES.get(name.rpartition("_")[2], _SCORE_TOLERANCE)
                if value is None or before is None:
                    same = value is before
                else:
                    same = math.isclose(value, before, rel_tol=tolerance)
                if not same:
                    yield problem, name, f"was {_shown(before)}, and is {_shown(value)}"


def _shown(value: float | None) -> str:
    return "undefined" if value is None else f"{value:,}"
