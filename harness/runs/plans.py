"""A plan: the jobs that some experiments need for one request, and the rows that each gives."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import torch

from fsdbench.datasets import DATASETS
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.options import format_options
from fsdbench.harness.engine.jobs import Job, Row
from fsdbench.harness.identity.names import Names
from fsdbench.harness.planning.experiment import EXPERIMENTS, Entry, Request, listed_experiments
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.preflight import preflight
from fsdbench.harness.planning.problem import Choice, load_problem
from fsdbench.harness.planning.profiles import Profile, profiles
from fsdbench.harness.planning.selection import read_method
from fsdbench.harness.runs.paper_outputs import Subset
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
    def of(cls, request: Request, parts: Sequence[Subset]) -> Self:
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

    def _add(self, name: str, parts: Sequence[Subset]) -> None:
        profile = self.request.profile
        experiment, wanted = EXPERIMENTS.find(name).from_profile(profile), []
        methods = list(filter(experiment.admits, self.request.methods))
        request = dataclasses.replace(self.request, methods=methods)
        for seed in request.seeds if methods else ():
            for entry in experiment.plan(request, seed):
                if any(part.wants(entry.method, request) for part in parts):
                    wanted.append(entry)
                    rows_seed = seed if entry.seed is None else entry.seed
                    for table in (entry.table or name, *entry.further_tables):
                        self.entries[table, rows_seed, entry.method.label] = entry
                        self.settings[table] = EXPERIMENTS.get(table, experiment).record(profile)
        self.remarks.extend(experiment.remarks(request, wanted))


def plan_requests(
    parts: Sequence[Subset],
    profile: Profile,
    choice: Choice,
    *,
    methods: Sequence[Method],
    seeds: Sequence[int],
    distance: str,
    device: str,
    plugins: Sequence[Path],
    say: Callable[[str], None],
    names: Names,
    named: Collection[str] = (),
    tuned: Path | None = None,
    held: Collection[PieceName] = (),
) -> list[Plan]:
    """Loads and checks everything, so that bad input raises `FsdError` before any job.

    The `held` pieces need not be run. `Request` explains the other arguments.
    """
    for method in methods if "estimators" in named else ():
        if not any(EXPERIMENTS.find(part.experiment).admits(method) for part in parts):
            others = sorted(n for n, kind in listed_experiments().items() if kind.admits(method))
            places = f"experiment{'s' * (len(others) > 1)} {' and '.join(others)}"
            raise FsdError(f"{method.label} is for the {places} only.")
    plans = []
    for (dataset, fixed_data), group in _groups(parts, profile, choice).items():
        problem = load_problem(Choice() if fixed_data else choice, dataset, names)
        data = problem.data
        if choice.data_dir is not None and DATASETS[dataset].embedded and not fixed_data:
            say(f"{dataset} is embedded, so --data-dir is not read. See --profile and --dataset.")
        for note in data.notes:
            say(note)
        for part in group:
            if data.tasks < (needed := EXPERIMENTS.find(part.experiment).min_tasks):
                raise FsdError(
                    f"The experiment {part.experiment} needs {needed} tasks or more, and "
                    f"{dataset} has {data.tasks}."
                )
        is_extra = choice.is_left_to_the_profile and dataset != profile.dataset
        request = Request(
            profile.on(problem.kind),
            data,
            problem.architecture,
            _methods(methods, profile.on(problem.kind), plugins, "estimators" in named, is_extra),
            seeds,
            distance if "distance" in named else data.distance,
            device,
            problem.weights,
            plugins,
            named,
            tuned,
            names,
        )
        request = request if problem.is_built_in else _checked(request, say)
        for _, some in groupby(group, lambda part: EXPERIMENTS.find(part.experiment).runs_first):
            plan = Plan.of(request, list(some))
            plans.append(plan.without(held) if held else plan)
    for remark in dict.fromkeys(remark for plan in plans for remark in plan.remarks):
        say(remark)
    return plans


def default_experiments(profile: Profile, choice: Choice, say: Callable[[str], None]) -> list[str]:
    """All that suit the problem, without those that would be costly on it."""
    kinds = listed_experiments()
    if choice.is_left_to_the_profile:
        return list(kinds)
    for name, kind in kinds.items():
        # Such a data set has one task, which is too few for the other experiments.
        is_for_it = any(choice.dataset in p.datasets_of(name) for p in profiles().values())
        if kind.min_tasks == 1 and is_for_it:
            return [name]
    only_data = dataclasses.replace(choice, dataset=None).is_left_to_the_profile
    usual = [name for name, kind in kinds.items() if not kind.fixed_data]
    costly = [
        name
        for name in usual
        if kinds[name].only_if_named
        and not (only_data and choice.dataset in kinds[name].datasets(profile))
    ]
    say(f"On this data or network, these run only if you name them: {', '.join(costly)}.")
    return [name for name in usual if name not in costly]


def _methods(
    methods: Sequence[Method],
    profile: Profile,
    plugins: Sequence[Path],
    named: bool,
    is_extra: bool,
) -> Sequence[Method]:
    """Those that run on one data set: the ones that were `named`, or else the profile's choice.

    `is_extra`: the profile added this data set. If it has a list of methods, as text has, no other
    joins them, since a plugin that was written for images would fail on it.
    """
    choice = profile.settings["methods"]
    only = [read_method(spec, plugins) for spec in choice["only"]]
    if only and is_extra:
        return [m for m in methods if m.name in {o.name for o in only}] if named else only
    if named:
        return methods
    return [
        *only,
        *(m for m in methods if not (m.is_built_in and (only or m.name in choice["without"]))),
    ]


def _checked(request: Request, say: Callable[[str], None]) -> Request:
    data, device = request.data, request.device
    here = device if torch.cuda.is_available() else "cpu"  # A login node has no GPU.
    anchor = dataclasses.replace(request.anchor(request.seeds[0]), device=here)
    preflight(anchor, request.distance)
    say(f"The results are named {data.name}.")
    return request


def _groups(
    parts: Sequence[Subset], profile: Profile, choice: Choice
) -> dict[tuple[str, bool], list[Subset]]:
    """The parts by data set, and by whether their experiment has `fixed_data`."""
    groups = defaultdict(list)
    for name, kind in sorted(EXPERIMENTS.available().items(), key=lambda item: item[1].order):
        asked = [part for part in parts if part.experiment == name]
        datasets = [profile.dataset if choice.dataset is None else choice.dataset]
        if choice.is_left_to_the_profile or kind.fixed_data:
            datasets = kind.datasets(profile)
        places = [(at, part) for at in datasets for part in asked if part.covers(at)]
        # The user's data takes the paper's place, and so does a stand-in for Split CIFAR.
        placed = {part.name for _, part in places}
        places += [(datasets[0], part) for part in asked if part.name not in placed]
        for dataset, part in places:
            groups[dataset, kind.fixed_data].append(part)
    return groups
