"""From the user's options to plans: the jobs of some experiments on one data set."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any, Self

from fsdbench.datasets import DATASETS
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.options import format_options, parse_spec
from fsdbench.estimators.distances.interface import Distance
from fsdbench.harness.engine.jobs import Job, Row
from fsdbench.harness.options import ProblemOptions, RunOptions
from fsdbench.harness.planning.experiment import EXPERIMENTS, Entry, Request, listed_experiments
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.problem import Problem, load_problem, preflight
from fsdbench.harness.planning.profiles import Profile, load_profile, profiles
from fsdbench.harness.planning.selection import choose_methods, read_method, require_device
from fsdbench.harness.runs.paper_outputs import Subset, subsets_of
from fsdbench.harness.runs.results import FormerNames, PieceName, held_pieces, published_folder
from fsdbench.harness.terminal import warn
from fsdbench.reports.folder.reading import piece_key


@dataclass(frozen=True)
class Plan:
    """The jobs that some experiments need for one request, and the rows that each gives."""

    request: Request
    experiments: list[str]
    entries: dict[tuple[str, int, str], Entry]
    """By table, seed and label."""
    settings: dict[str, Any]
    """The settings behind each table, for `run.json`."""
    remarks: list[str]

    @classmethod
    def of(cls, request: Request, subsets: Sequence[Subset]) -> Self:
        """Whatever one of the subsets wants."""
        names, profile = (
            list(dict.fromkeys(subset.experiment for subset in subsets)),
            request.profile,
        )
        plan = cls(request, names, {}, {"anchor": profile.settings["anchor"]}, [])
        for name in names:
            plan._add(name, [subset for subset in subsets if subset.experiment == name])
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

    def _add(self, name: str, subsets: Sequence[Subset]) -> None:
        profile = self.request.profile
        experiment, wanted = EXPERIMENTS.find(name).from_profile(profile), []
        methods = list(filter(experiment.admits, self.request.methods))
        if experiment.equalizes_bytes and "estimators" not in self.request.named:
            methods += map(read_method, profile.settings["methods"]["equal_bytes"])
        request = dataclasses.replace(self.request, methods=methods)
        seeds = request.seeds if methods else ()
        for seed in seeds:
            for entry in experiment.plan(request, seed):
                if any(subset.wants(entry.method, request) for subset in subsets):
                    wanted.append(entry)
                    rows_seed = seed if entry.seed is None else entry.seed
                    for table in (entry.table or name, *entry.further_tables):
                        self.entries[table, rows_seed, entry.method.label] = entry
                        self.settings[table] = EXPERIMENTS.get(table, experiment).record(profile)
        self.remarks.extend(experiment.remarks(request, wanted))


def make_plans(names: Sequence[str], options: RunOptions, plugins: Sequence[Path]) -> list[Plan]:
    """Plans these experiments, figures and tables; with no names, all that suit the problem.

    It loads and checks everything, so that bad input raises `FsdError` before any job.
    """
    profile = load_profile(options.profile)
    subsets = subsets_of(names or _default_experiments(profile, options))
    # A paired test needs the rivals on this machine's networks.
    held = held_pieces(options.out, not options.against) if options.missing else frozenset()
    if options.missing and options.published and not options.against:
        held |= held_pieces(published_folder())
    if held:
        warn(f"The pieces in {options.out} count as done, whatever code or settings made them.")
    named = options.estimators and (*options.estimators, *(options.against or ()))
    methods = choose_methods(named, plugins, learners=True)
    distance = None if options.distance is None else Distance(options.distance).name
    if not options.slurm:  # There, the jobs run on other machines.
        require_device(options.device)
    if options.estimators is not None:
        _require_places(methods, subsets)
    former = FormerNames.read(options.out, options.tuned_file)
    for method in methods:
        former.recognize(method.code.identity, method.code.former[:12])
    plans = []
    for (dataset, fixed_data), group in _groups(subsets, profile, options).items():
        is_extra = options.is_left_to_the_profile and dataset != profile.dataset
        if is_extra and named and not _is_asked_for(profile, dataset, methods):
            continue
        problem = _problem(ProblemOptions() if fixed_data else options, dataset, group, former)
        settings = profile.on(problem.kind)
        request = Request(
            settings,
            problem.data,
            problem.architecture,
            _methods(methods, settings, plugins, options.estimators is not None, is_extra),
            options.seeds or profile.seeds,
            distance or problem.data.distance,
            problem.weights,
            options,
            former.renamed,
        )
        if not problem.is_built_in:
            preflight(request.anchor(request.seeds[0]), request.distance)
            warn(f"The results are named {problem.data.name}.")
        for _, some in groupby(group, lambda one: EXPERIMENTS.find(one.experiment).runs_first):
            plan = Plan.of(request, list(some))
            plans.append(plan.without(held) if held else plan)
    warn(*dict.fromkeys(remark for plan in plans for remark in plan.remarks))
    return plans


def _default_experiments(profile: Profile, choice: ProblemOptions) -> list[str]:
    """All that suit the problem, without those that would be costly on it."""
    kinds = listed_experiments()
    if choice.is_left_to_the_profile:
        return list(kinds)
    for name, kind in kinds.items():
        # Such a data set has one task, which is too few for the other experiments.
        is_for_it = any(choice.dataset in p.datasets_of(name) for p in profiles().values())
        if kind.min_tasks == 1 and is_for_it:
            return [name]
    usual = [name for name, kind in kinds.items() if not kind.fixed_data]
    costly = [
        name
        for name in usual
        if kinds[name].only_if_named
        and (choice.has_own_parts or choice.dataset not in kinds[name].datasets(profile))
    ]
    warn(f"On this data or network, these run only if you name them: {', '.join(costly)}.")
    return [name for name in usual if name not in costly]


def _is_asked_for(profile: Profile, dataset: str, named: Sequence[Method]) -> bool:
    """A further data set with methods of its own, as text has, needs one that is just for it."""
    only = {parse_spec(spec)[0] for spec in profile.on(dataset).settings["methods"]["only"]}
    unusual = profile.on(profile.dataset).settings["methods"]["without"]
    return not only or any(m.name in only and (m.control or m.name in unusual) for m in named)


def _require_places(methods: Sequence[Method], subsets: Sequence[Subset]) -> None:
    """Each method that the user named must take subset in one of the experiments."""
    for method in methods:
        if not any(EXPERIMENTS.find(subset.experiment).admits(method) for subset in subsets):
            others = sorted(n for n, kind in listed_experiments().items() if kind.admits(method))
            noun = "experiments" if len(others) > 1 else "experiment"
            raise FsdError(f"{method.label} is for the {noun} {' and '.join(others)} only.")


def _problem(
    choice: ProblemOptions, dataset: str, subsets: Sequence[Subset], former: FormerNames
) -> Problem:
    """Loads it, checks that it has enough tasks, and names it as the result folder does."""
    problem = load_problem(choice, dataset)
    data = problem.data
    if choice.data_dir is not None and DATASETS[dataset].embedded:
        warn(f"{dataset} is embedded, so --data-dir is not read. See --profile and --dataset.")
    warn(*data.notes)
    for subset in subsets:
        if data.tasks < (needed := EXPERIMENTS.find(subset.experiment).min_tasks):
            raise FsdError(
                f"The experiment {subset.experiment} needs {needed} tasks or more, and "
                f"{dataset} has {data.tasks}."
            )
    former.recognize(data.name, *problem.former_names)
    if (name := former.in_folder(data.name)) == data.name:
        return problem
    return dataclasses.replace(problem, data=dataclasses.replace(data, name=name))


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


def _groups(
    subsets: Sequence[Subset], profile: Profile, choice: ProblemOptions
) -> dict[tuple[str, bool], list[Subset]]:
    """The subsets by data set, and by whether their experiment has `fixed_data`."""
    groups = defaultdict(list)
    for name, kind in sorted(EXPERIMENTS.available().items(), key=lambda item: item[1].order):
        asked = [subset for subset in subsets if subset.experiment == name]
        datasets = [profile.dataset if choice.dataset is None else choice.dataset]
        if choice.is_left_to_the_profile or kind.fixed_data:
            datasets = kind.datasets(profile)
        places = [(at, subset) for at in datasets for subset in asked if subset.covers(at)]
        # The user's data takes the paper's place, and so does a stand-in for Split CIFAR.
        placed = {subset.name for _, subset in places}
        places += [(datasets[0], subset) for subset in asked if subset.name not in placed]
        for dataset, subset in places:
            groups[dataset, kind.fixed_data].append(subset)
    return groups
