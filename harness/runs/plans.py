"""A plan: the jobs that some experiments need for one request, and the rows that each gives."""

import dataclasses
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from fsdbench.estimators.basics.options import format_options
from fsdbench.harness.engine.jobs import Job, Row
from fsdbench.harness.planning.experiment import EXPERIMENTS, Entry, Request
from fsdbench.harness.runs.paper_outputs import Part
from fsdbench.harness.runs.results import PieceName
from fsdbench.reports.folder.reading import piece_key


@dataclass(frozen=True)
class Plan:
    request: Request
    experiments: list[str]
    entries: dict[tuple[str, int, str], Entry]
    """By table, seed and label."""
    settings: dict[str, Any]
    """Of each table, for `run.json`."""
    remarks: list[str]

    @classmethod
    def of(cls, request: Request, parts: Sequence[Part]) -> Self:
        """Whatever one of the parts wants."""
        names, profile = list(dict.fromkeys(part.experiment for part in parts)), request.profile
        plan = cls(request, names, {}, {"anchor": profile.settings["anchor"]}, [])
        for name in names:
            plan._add(name, [part for part in parts if part.experiment == name])
        return plan

    @property
    def jobs(self) -> list[Job]:
        return [entry.job for entry in self.entries.values()]

    @property
    def runs_first(self) -> bool:
        return all(EXPERIMENTS.find(name).runs_first for name in self.experiments)

    def columns(self, entry: Entry, seed: int) -> Row:
        """What each of the entry's rows begins with."""
        request, method = self.request, entry.method
        return {
            "profile": request.profile.name,
            "dataset": request.data.name,
            "distance": entry.distance or request.distance,
            "estimator": method.name,
            "label": method.label,
            "options": format_options(method.options),
            "headline": method.label == method.name,
            "seed": seed,
        }

    def without(self, held: Collection[PieceName]) -> Self:
        """A job that runs replaces all its pieces. So does a search that a missing piece needs."""
        missing = [
            entry.job
            for (table, seed, _), entry in self.entries.items()
            if (table, piece_key(self.columns(entry, seed))) not in held
        ]
        keys = {needed.key for job in missing for needed in (job, *job.needs())}
        entries = {name: entry for name, entry in self.entries.items() if entry.job.key in keys}
        return dataclasses.replace(self, entries=entries)

    def _add(self, name: str, parts: Sequence[Part]) -> None:
        profile, named = self.request.profile, "estimators" in self.request.named
        experiment, wanted = EXPERIMENTS.find(name).from_profile(profile), []
        methods = list(filter(experiment.admits, self.request.methods))
        request = dataclasses.replace(self.request, methods=methods)
        for seed in request.seeds if methods else ():
            for entry in experiment.plan(request, seed):
                if any(part.wants(entry.method, named) for part in parts):
                    wanted.append(entry)
                    rows_seed = seed if entry.seed is None else entry.seed
                    for table in (entry.table or name, *entry.further_tables):
                        self.entries[table, rows_seed, entry.method.label] = entry
                        self.settings[table] = EXPERIMENTS.get(table, experiment).record(profile)
        self.remarks.extend(experiment.remarks(request, wanted))
