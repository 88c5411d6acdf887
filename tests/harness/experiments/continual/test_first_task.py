"""Task 1 is trained once, and a stopped job goes on to the same numbers."""

import dataclasses
from collections import Counter

import pytest
import torch
from continual_setups import blob_setup
from torch import nn

from fsdbench.datasets import load_dataset
from fsdbench.estimators import fit
from fsdbench.harness.architectures import Architecture, ChannelsLast
from fsdbench.harness.engine import store as stores
from fsdbench.harness.engine.executor import execute
from fsdbench.harness.engine.store import JobStore
from fsdbench.harness.experiments.continual.experiment import ContinualRun
from fsdbench.harness.experiments.continual.first_task import FirstTask
from fsdbench.harness.experiments.continual.search import Budget, Point, Search, Tuned
from fsdbench.harness.experiments.continual.setup import ConfiguredMethod
from fsdbench.harness.learners import LEARNERS, interface
from fsdbench.harness.learners.replay import Replay
from fsdbench.harness.planning.selection import read_method
from fsdbench.harness.training import progress

SCHEDULE = {"epochs": 2, "first_epochs": 4, "first_lr": 0.02, "batch_size": 16, "size": 8}
BUDGET = Budget(3, [0.1, 10], 0.2, 0.5, distances=["kl"], only_strength=True)
S_FSVI = "s-fsvi[first_strength=0.5]"
PLAIN = [name for name, kind in LEARNERS.available().items() if kind.starts_plainly]


def network(data):
    hidden = nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout()
    return nn.Sequential(*hidden, nn.Linear(8, data.outputs)).double()


SETUP = dataclasses.replace(blob_setup(), architecture=Architecture("noisy", "", network))


def configured(spec):
    return ConfiguredMethod.of(read_method(spec), SCHEDULE, {})


def searched_run(spec):
    method = configured(spec)
    search = Search.of(SETUP, method, BUDGET) if method.is_penalized else None
    return ContinualRun(SETUP, method, search, "search")


def results(jobs, folder):
    """Each job's rows. None if any has failed."""
    (store := JobStore(folder)).open()
    if any(outcome.status != "done" for outcome in execute(jobs, store, 1).values()):
        return None
    return [store.read(job).rows for job in jobs]


class Steps(list):
    """For each step of any descent, its length and the values that it left."""

    stop = None


@pytest.fixture
def steps(monkeypatch):
    taken, descend = Steps(), interface.descend

    def watched(optimizer, objective, batches, count, **options):
        for step in descend(optimizer, objective, batches, count, **options):
            if len(taken) == taken.stop:
                taken.stop = None
                raise MemoryError
            taken.append((count, interface.flat(optimizer.param_groups[0]["params"]).tolist()))
            yield step

    monkeypatch.setattr(interface, "descend", watched)
    return taken


@pytest.mark.parametrize("spec", [*PLAIN, "ewc", "coreset"])
def test_the_shared_network_gives_the_state_that_a_method_reaches_alone(spec):
    setup, method = blob_setup(tasks=2), configured(spec)
    trained = FirstTask.plain(setup, method).run().tensors
    *_, (alone, _) = setup.stages(method.learner())
    *_, (shared, _) = setup.stages(method.learner(), trained=trained)
    torch.testing.assert_close(shared, alone, rtol=0, atol=0)


def test_s_fsvis_task_1_need_not_wait_for_its_search(steps, tmp_path):
    job = searched_run(S_FSVI)
    assert job.first_task.needs() == []
    (rows,), last = results([job], tmp_path), steps[-1]
    *_, (_, alone) = SETUP.stages(job.configured.learner(strength=rows[0]["strength"]))
    assert steps[-1] == last
    assert [row["accuracy"] for row in rows[-3:]] == [row["accuracy"] for row in alone]


@pytest.mark.parametrize("spec", ["si", "joint", S_FSVI, "ewc[keep_adam=true]"])
def test_a_method_that_learns_task_1_otherwise_shares_nothing(spec):
    assert FirstTask.plain(SETUP, configured(spec)) is None


def test_a_subclass_must_say_itself_that_it_starts_plainly(monkeypatch):
    monkeypatch.setattr(ConfiguredMethod, "kind", type("Mine", (Replay,), {}))
    assert FirstTask.plain(SETUP, configured("replay")) is None


@pytest.mark.parametrize("change", ["first_epochs=3", "first_lr=0.1", "batch_size=8", "decay=none"])
def test_another_schedule_has_another_first_network(change):
    specs = "ewc", "lwf[epochs=9,lr=0.5]", f"ewc[{change}]"
    usual, alike, other = (FirstTask.plain(SETUP, configured(spec)).key for spec in specs)
    assert usual == alike != other


def test_task_1_is_trained_once_for_the_runs_and_once_for_all_trials(steps, tmp_path, monkeypatch):
    fitted = []
    monkeypatch.setattr(
        "fsdbench.harness.learners.penalized.fit",
        lambda *given, **options: fitted.append(len(given[2].inputs)) or fit(*given, **options),
    )
    jobs = list(map(searched_run, ["finetune", "coreset", "lwf", "fromp", S_FSVI]))
    for job in jobs:  # As in separate commands.
        (rows,) = results([job], tmp_path)
        assert rows[0]["epochs"] == 2
    # Task 1 has 4 × 3 steps in a run, and 2 × 3 in a search. The later ones have 8, and 3 or 4.
    lengths = Counter(count for count, _ in steps)
    assert (lengths[12], lengths[6]) == (2 * 12, 2 * 6)  # The shared network's, and S-FSVI's.
    assert fitted.count(38) == 1  # Task 1 without its validation data.


@pytest.mark.parametrize("spec", ["bgln-s", S_FSVI, "s-fsvi"])
def test_sharing_changes_no_trial(spec, steps, tmp_path):
    search = searched_run(spec).tuned
    assert bool(search.needs()) == (spec != "s-fsvi")
    (shared,), last = results([search], tmp_path), steps[-1]
    assert search.run().rows == shared
    assert steps[-1] == last


@pytest.mark.parametrize(
    ("spec", "stop", "lost"),
    [
        ("finetune", 7, 0),  # In the shared network.
        ("finetune", 15, 0),
        ("joint", 9, 0),
        (S_FSVI, 4, 0),  # In the search's task 1.
        ("coreset", 6 + 7 + 3 + 2, 2),  # In task 3 of the second trial.
        ("coreset", 6 + 21 + 12 + 8 + 5, 5),  # In task 3 of the run.
    ],
)
def test_a_stop_loses_at_most_a_task(spec, stop, lost, steps, tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "SECONDS_PER_BYTE", 0)
    monkeypatch.setattr(progress, "SECONDS_BETWEEN_SAVES", 0)
    job = searched_run(spec)

    def in_turn(folder):
        return all(results([one], folder) for one in job.needs() if isinstance(one, Search)) and (
            results([job], folder)
        )

    whole, taken = in_turn(tmp_path / "whole"), steps[:]
    steps.clear()
    steps.stop = stop
    assert not in_turn(tmp_path / "stopped")
    assert in_turn(tmp_path / "stopped") == whole
    assert steps == taken[:stop] + taken[stop - lost :]
    assert not list((tmp_path / "stopped").glob("*.unfinished"))


def test_a_first_task_that_diverges_is_no_failure(tmp_path):
    job = ContinualRun(blob_setup(), configured("lwf[first_lr=1e300]"), Tuned(Point(1)), "user")
    assert results([job], tmp_path)[0][0]["diverged"]


def test_the_forecast_counts_task_1_once_and_s_fsvis_trunk_by_its_rows():
    def rows(spec):
        return ContinualRun(SETUP, configured(spec), None, "").cost().rows

    # A forecast takes task 2's size for the later ones.
    assert FirstTask.plain(SETUP, configured("finetune")).cost().rows == 4 * 48
    assert rows("finetune") == 2 * 2 * 56
    steps = [4 * 48 * (16 + 40), 2 * 56 * (16 + 8), 2 * 56 * (16 + 16)]
    assert rows("s-fsvi") == rows("s-fsvi[samples=50]") == sum(steps) / 16


def test_the_layout_of_cifars_network_changes_no_output_or_gradient():
    data = load_dataset("turned-mnist-5k")
    fast = Architecture.named("cifar-cnn").new(dataclasses.replace(data, shape=(3, 12, 14)), 0)
    assert isinstance(fast.double().eval(), ChannelsLast)
    images = torch.rand(3, 3, 12, 14).double()
    found = [net(images) for net in (fast, nn.Sequential(*fast))]
    torch.testing.assert_close(*found)
    gradients = [torch.autograd.grad(z.square().sum(), list(fast.parameters())) for z in found]
    torch.testing.assert_close(*gradients)
    torch.testing.assert_close(torch.vmap(fast)(images[:, None])[:, 0], found[1])
