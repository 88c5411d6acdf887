"""From what the user chose to runs that are known to be able to start: one for each data set."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from fsdbench.datasets import DATASETS
from fsdbench.estimators import FsdError
from fsdbench.harness.methods import Method
from fsdbench.harness.profiles import Profile
from fsdbench.harness.rehearsal import rehearse
from fsdbench.harness.run import Request
from fsdbench.harness.subjects import Choice, load_subject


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
) -> list[Request]:
    """Loads and checks everything, so that bad input raises `FsdError` before any job."""
    groups = defaultdict(list)
    for name in experiments:
        dataset = profile.dataset if choice.dataset is None else choice.dataset
        if choice.is_left_to_the_profile:
            dataset = profile.datasets.get(name, dataset)
        groups[dataset].append(name)
    requests = []
    for dataset, names in groups.items():
        subject = load_subject(choice, dataset)
        data = subject.data
        if choice.data_dir is not None and DATASETS[dataset].embedded:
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
        )
        if not subject.is_ours:
            if data.tasks < 2:
                raise FsdError(f"The experiments need a second task, and {dataset} has none.")
            cautions = rehearse(request.anchor(seeds[0]), distance)
            for note in (*cautions, f"The results are named {data.name}."):
                say(note)
            data = dataclasses.replace(data, notes=(*data.notes, *cautions))
        requests.append(dataclasses.replace(request, data=data))
    return requests
