"""From what the user chose to runs that are known to be able to start: one for each data set."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

import torch

from fsdbench.datasets import DATASETS
from fsdbench.estimators import FsdError
from fsdbench.harness.experiments import EXPERIMENTS, LEARNING, REMOVING
from fsdbench.harness.experiments.continual.experiment import remarks
from fsdbench.harness.experiments.continual.tuned import TunedValues
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.preflight import preflight
from fsdbench.harness.planning.problem import Choice, load_problem
from fsdbench.harness.planning.profiles import Profile, profiles
from fsdbench.harness.runs.paper_outputs import Part
from fsdbench.harness.runs.results import PieceName
from fsdbench.harness.runs.run import Request, plan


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
    parts: Sequence[Part] = (),
    held: Collection[PieceName] = (),
) -> list[Request]:
    """Loads and checks everything, so that bad input raises `FsdError` before any job.

    An experiment that has `parts` is narrowed to those.
    """
    for method in methods if "estimators" in named else ():
        if not any(map(method.takes_part_in, experiments)):
            own = sorted(filter(method.takes_part_in, EXPERIMENTS))
            places = f"experiment{'s' * (len(own) > 1)} {' and '.join(own)}"
            raise FsdError(f"{method.label} is for the {places} only.")
    if "distance" in named and (removing := [name for name in experiments if name in REMOVING]):
        say(
            f"In {' and '.join(removing)}, the distance follows from the loss, not from --distance."
        )
    requests = []
    for (dataset, is_toy), own_parts in _groups(experiments, parts, profile, choice).items():
        names = list(dict.fromkeys(part.experiment for part in own_parts))
        subject = load_problem(Choice() if is_toy else choice, dataset)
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
            own_parts,
            held,
        )
        if data.tasks < 2 and set(names) - set(REMOVING):
            raise FsdError(
                f"The experiments need a second task, and {dataset} has none. Only influence and "
                "mislabels do without."
            )
        if "mislabels" in names and data.loss != "cross-entropy":
            raise FsdError(f"mislabels needs classes, but {data.name} has the {data.loss} loss.")
        if not subject.is_ours:
            here = device if torch.cuda.is_available() else "cpu"  # A login node has no GPU.
            anchor = dataclasses.replace(request.anchor(seeds[0]), device=here)
            cautions = preflight(anchor, distance)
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
    """All that suit the subject, without those that would be costly on it.

    Continual learning would first take a search for each method, where none has a tuned value.
    """
    if choice.is_left_to_the_profile:
        return list(EXPERIMENTS)
    for name in REMOVING:
        if any(choice.dataset in own.datasets_of(name) for own in profiles().values()):
            return [name]
    say("The experiments influence and mislabels run on this data only if you name them.")
    tuned = dataclasses.replace(choice, dataset=None).is_left_to_the_profile
    tuned = tuned and choice.dataset in profile.datasets_of("continual")
    if not tuned:
        say("The experiment continual runs on this data or network only if you name it.")
    return [
        name
        for name in EXPERIMENTS
        if name not in (*LEARNING, *REMOVING) or (tuned and name == "continual")
    ]


def _groups(
    experiments: Sequence[str], parts: Sequence[Part], profile: Profile, choice: Choice
) -> dict[tuple[str, bool], list[Part]]:
    """The work by data set, and by whether that is a toy's, which no flag changes."""
    groups = defaultdict(list)
    for name in experiments:
        own = [part for part in parts if part.experiment == name] or [Part(name)]
        datasets = [profile.dataset if choice.dataset is None else choice.dataset]
        if choice.is_left_to_the_profile or name == "toy":
            datasets = profile.datasets_of(name)
        places = [(at, part) for at in datasets for part in own if part.covers(at)]
        # The user's own data takes the paper's place, and so does a stand-in for Split CIFAR.
        placed = {part.name for _, part in places}
        places += [(datasets[0], part) for part in own if part.name not in placed]
        for dataset, part in places:
            groups[dataset, name == "toy"].append(part)
    return groups
