"""The factor of random estimators as a mean over many fits, on the pairs of `fidelity`.

    python tests/benchmarks/mean_factor.py permuted-mnist balanced coreset --distance kl --fits 20

`digits`, `wine` and `breast_cancer` are scikit-learn's tables, with the networks of the tests.
"""

import argparse
import sys
from pathlib import Path

import torch

from fsdbench.estimators import Unsupported, fit
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.experiments.fidelity import Fidelity
from fsdbench.harness.options import ProblemOptions
from fsdbench.harness.planning.experiment import Request
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.problem import load_problem
from fsdbench.harness.planning.profiles import load_profile

sys.path.append(str(Path(__file__).parents[1] / "support"))


def from_profile(given, seed, method):
    """The anchor, its data, the other networks, their true FSD, and the arguments of `fit`."""
    problem, store = (
        load_problem(ProblemOptions(data_dir=given.data_dir), given.data),
        JobStore(given.cache),
    )
    profile, distance = load_profile("standard").on(problem.kind), given.distance
    request = Request(profile, problem.data, problem.architecture, [method], [seed], distance)
    (entry,) = Fidelity.from_profile(profile).plan(request, seed)
    store.open()
    jobs = entry.job.anchor, *entry.job.runs
    for job in jobs:
        if not store.has(job):
            store.write(job, job.run(*map(store.read, job.needs())))
    anchor, (trained, *runs) = entry.job.anchor, map(store.read, jobs)
    models = [anchor.network(run, f"{n}/") for run in runs for n in range(len(run.rows))]
    truths = torch.tensor([row["true_fsd"] for run in runs for row in run.rows])
    return anchor.network(trained), anchor.examples(1), models, truths, entry.job.method.options


def from_table(given, seed, method):
    from tables import classifier

    options = method.with_samples(4000).options if method.options["samples"] else method.options
    return *classifier(given.data, seed), options


def factors(given, method):
    """One for each fit that is not refused."""
    problem = from_table if given.data in ("digits", "wine", "breast_cancer") else from_profile
    for seed in given.seeds:
        anchor, data, models, truths, options = problem(given, seed, method)
        options = options | {"distance": given.distance, "progress": False}
        for number in range(given.fits):
            try:
                summary = fit(method.name, anchor, data, seed=1000 * seed + number, **options)
            except Unsupported:
                continue
            with torch.no_grad():
                estimates = torch.tensor([summary(model, draw=0) for model in models])
            yield (estimates / truths).log().abs().quantile(0.5).exp().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("estimators", nargs="+")
    parser.add_argument("--distance", default="kl")
    parser.add_argument("--seeds", type=int, nargs="+", default=[20, 21, 22])
    parser.add_argument("--fits", type=int, default=5, help="For each seed.")
    parser.add_argument("--data-dir", type=Path)
    parser.add_argument("--cache", type=Path, default=Path(".benchmarks/pairs"))
    given = parser.parse_args()
    for spec in given.estimators:
        found = torch.tensor([*factors(given, Method.from_spec(spec))])
        error = found.std() / len(found) ** 0.5 if len(found) > 1 else torch.nan
        fits = f"{len(found)} of {given.fits * len(given.seeds)} fits"
        print(
            f"{given.data} {given.distance} {spec}: {found.mean():.4f} ± {error:.4f}, {fits}",
            flush=True,
        )


if __name__ == "__main__":
    main()
