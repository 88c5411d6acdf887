"""From what the user chose to runs that are known to be able to start: one for each data set."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from fsdbench.datasets import DATASETS
from fsdbench.estimators import FsdError
from fsdbench.harness.experiments import EXPERIMENTS, LEARNING
from fsdbench.harness.experiments.continual import remarks
from fsdbench.harness.methods import Method
from fsdbench.harness.profiles import Profile
from fsdbench.harness.rehearsal import rehearse
from fsdbench.harness.run import Request, plan
from fsdbench.harness.subjects import Choice, load_subject
from fsdbench.harness.tuned import TunedValues


def plan_requests(
    experiments: Sequence[str],
    profile: Profile,
    choice: Choice,
    *,
    methods: Sequence[Method],
    seeds: Sequence[int],
    distance: str,
    device: str,
    plugins: Sequence[Path],
    say: Callable[[str], None],
    named: Collection[str] = (),
    tuned: TunedValues | None = None,
) -> list[Request]:
    """Loads and checks everything, so that bad input raises `FsdError` before any job."""
    idle = [method.label for method in methods if method.only_learns]
    if idle and "estimators" in named and not set(experiments) & set(LEARNING):
        raise FsdError(f"{idle[0]} is for the experiments continual and toy only.")
    requests = []
    for (dataset, is_toy), names in _groups(experiments, profile, choice).items():
        subject = load_subject(Choice() if is_toy else choice, dataset)
        data = subject.data
        if choice.data_dir is not None and DATASETS[dataset].embedded and not is_toy:
            say(f"{dataset} is embedded, so --data-dir is not read. See --profile and --dataset.")
        for note in data.notes:
            say(note)
        request = Request(
            names,
            profile.on(subject.kind),
            data,
            methods,
            seeds,
            distance,
            device,
            subject.architecture,
            subject.weights,
            plugins,
            named,
            tuned,
        )
        if not subject.is_ours:
            if data.tasks < 2:
                raise FsdError(f"The experiments need a second task, and {dataset} has none.")
            cautions = rehearse(request.anchor(seeds[0]), distance)
            for note in (*cautions, f"The results are named {data.name}."):
                say(note)
            data = dataclasses.replace(data, notes=(*data.notes, *cautions))
        if set(names) & set(LEARNING):  # Their planning finds options that do not fit.
            learning = [name for name in names if name in LEARNING]
            entries = plan(dataclasses.replace(request, experiments=learning))[0].values()
            if names == ["tuning"] and not entries and "estimators" in named:
                raise FsdError(f"On {dataset}, none of these methods has a strength to tune.")
            for remark in remarks(request, entries):
                say(remark)
        requests.append(dataclasses.replace(request, data=data))
    return requests


def default_experiments(profile: Profile, choice: Choice, say: Callable[[str], None]) -> list[str]:
    """All, except that a subject with no tuned values would first take a search for each method."""
    if choice.is_left_to_the_profile:
        return list(EXPERIMENTS)
    tuned = dataclasses.replace(choice, dataset=None).is_left_to_the_profile
    tuned = tuned and choice.dataset in profile.datasets_of("continual")
    if not tuned:
        say("The experiment continual runs on this data or network only if you name it.")
    return [name for name in EXPERIMENTS if name not in LEARNING or (tuned and name != "toy")]


def _groups(
    experiments: Sequence[str], profile: Profile, choice: Choice
) -> dict[tuple[str, bool], list[str]]:
    """The experiments by data set, and by whether that is a toy's, which no flag changes."""
    groups = defaultdict(list)
    for name in experiments:
        datasets = [profile.dataset if choice.dataset is None else choice.dataset]
        if choice.is_left_to_the_profile or name == "toy":
            datasets = profile.datasets_of(name)
        for dataset in datasets:
            groups[dataset, name == "toy"].append(name)
    return groups
