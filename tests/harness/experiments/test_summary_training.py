"""Merging and repair, against plain PyTorch."""

import copy
import dataclasses

import pytest
import torch
from planning import anchor_on, entries_of
from torch.nn.functional import cross_entropy

from fsdbench.datasets import Task, load_dataset
from fsdbench.datasets.given import given_tasks
from fsdbench.estimators import FsdError, Unsupported
from fsdbench.harness.architectures import Architecture
from fsdbench.harness.experiments import repair
from fsdbench.harness.experiments.merging import Expert, Merge, Tuned, Untuned
from fsdbench.harness.experiments.repair import Compressed, Repair, Repaired
from fsdbench.harness.planning.methods import Method
from fsdbench.harness.planning.profiles import load_profile
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import Training

EXACT = Method.from_spec("exact[samples=32]")


def blobs(multi_head=False, test_shift=0):
    """Three tasks, whose three classes lie in other places."""
    generator, tasks = torch.Generator().manual_seed(0), []
    for _ in range(3):
        labels, centres = torch.arange(300) % 3, torch.randn(3, 6, generator=generator)
        inputs = centres[labels] + 0.7 * torch.randn(300, 6, generator=generator)
        tasks.append(
            Task(inputs[:200], labels[:200], inputs[200:], (labels[200:] + test_shift) % 3)
        )
    return given_tasks("blobs", "mlp-2x100", tasks, multi_head=multi_head)


def experts_on(data):
    """Their jobs, and the results that a job on them needs."""
    anchor = Anchor(data, Training(3, 1e-2, 50), 1, "cpu", Architecture.named(data.network))
    experts = [Expert(anchor, task, Training(8, 3e-3, 50), 0.2) for task in (2, 3)]
    base = anchor.run()
    return experts, [base, *(expert.run(base) for expert in experts)]


@torch.no_grad()
def expected_rows(experts, needed, combine):
    """Each task's test accuracy and true FSD, for weights that are combined by name."""
    anchor, weights = experts[0].anchor, [result.tensors for result in needed]
    model = anchor.initial_network()
    model.load_state_dict({k: combine(*(one[k] for one in weights)) for k in weights[0]})
    for expert, its_weights in zip(experts, needed[1:], strict=True):
        inputs, labels = anchor.data.examples(expert.task, "test")
        outputs, target = model(inputs), anchor.network(its_weights)(inputs)
        yield (outputs.argmax(1) == labels).sum().item()
        yield (outputs - target).square().sum(1).mean().item() / 2


def found_rows(result):
    return [row[column] for row in result.rows for column in ("test_accuracy", "true_fsd")]


def test_the_rivals_rows_are_those_of_their_formulas():
    experts, needed = experts_on(blobs())
    average = Untuned(experts, "euclidean", "plain-average").run(*needed)
    expected = expected_rows(experts, needed, lambda _, a, b: (a + b) / 2)
    assert found_rows(average) == pytest.approx(list(expected), rel=1e-4)
    tuned = Tuned(experts, "euclidean", "task-arithmetic", [0.2, 0.6, 1.0], 2).run(*needed)
    scale = tuned.rows[0]["scale"]
    expected = expected_rows(experts, needed, lambda w, a, b: w + scale * (a + b - 2 * w))
    assert found_rows(tuned) == pytest.approx(list(expected), rel=1e-4)


@pytest.mark.parametrize("name", ["task-arithmetic", "ties"])
def test_the_test_labels_do_not_choose_the_scale(name):
    runs = [experts_on(blobs(test_shift=shift)) for shift in (0, 1)]
    right, wrong = (Tuned(e, "euclidean", name, [0.2, 1.0], 2).run(*n).rows[0] for e, n in runs)
    assert right["scale"] == wrong["scale"]
    assert right["test_accuracy"] > 60 > wrong["test_accuracy"]


def test_validation_examples_are_kept_from_the_expert():
    (expert, _), _ = experts_on(blobs())
    training, validation = ({tuple(x.tolist()) for x in part.inputs} for part in expert.split())
    assert (len(training), len(validation), len(training | validation)) == (160, 40, 200)


@pytest.mark.parametrize("multi_head", [False, True])
def test_a_merge_lowers_each_tasks_true_fsd_as_its_estimate_says(multi_head):
    experts, needed = experts_on(blobs(multi_head))
    start = Untuned(experts, "euclidean", "plain-average").run(*needed).rows
    merged = Merge(experts, "euclidean", EXACT, 60).run(*needed).rows
    assert merged[0]["estimate_before"] == pytest.approx(sum(r["true_fsd"] for r in start), rel=0.2)
    for before, after in zip(start, merged, strict=True):
        assert after["true_fsd"] < 0.5 * before["true_fsd"]
        assert (after["nbytes"], after["keeps_examples"]) == (160 * 6 * 4, True)


@pytest.mark.parametrize("multi_head", [False, True])
def test_weight_space_merges_to_the_plain_average(multi_head):
    experts, needed = experts_on(blobs(multi_head))
    merged = Merge(experts, "euclidean", Method.from_spec("weights"), 20).run(*needed)
    average = Untuned(experts, "euclidean", "plain-average").run(*needed)
    assert found_rows(merged) == pytest.approx(found_rows(average), rel=1e-3)


@pytest.fixture
def repaired(monkeypatch):
    """From a job and the anchor's result to its row, and the model before and after."""

    def call(job, weights):
        models, train = [], repair.trained

        def watched(model, *arguments, **options):
            models.extend([copy.deepcopy(model), model])
            return train(model, *arguments, **options)

        monkeypatch.setattr(repair, "trained", watched)
        return job.run(weights).rows[0], *models

    return call


def test_a_repaired_network_is_as_sparse_as_it_was(repaired):
    (expert, _), (weights, *_) = experts_on(blobs())
    given = expert.anchor, "euclidean", "pruned", 0.9
    row, before, after = repaired(Repaired(*given, EXACT, 40), weights)
    assert row["true_fsd"] < 0.2 * Compressed(*given).run(weights).rows[0]["true_fsd"]
    assert [int((after[place].weight == 0).sum()) for place in (0, 2, 4)] == [540, 9000, 0]
    assert torch.equal(after[2].weight == 0, before[2].weight == 0)


def test_a_repaired_language_model_still_has_three_bits(repaired):
    anchor = anchor_on("text-tiny", Training(2, 1e-2, 64))
    weights, given = anchor.run(), (anchor, "kl", "quantized", 3.0)
    row, before, after = repaired(
        Repaired(*given, Method.from_spec("exact[samples=8]"), 15), weights
    )
    assert row["true_fsd"] < 0.9 * Compressed(*given).run(weights).rows[0]["true_fsd"]
    old = before.state_dict()
    changed = {
        k.rpartition(".")[2] for k, new in after.state_dict().items() if not new.equal(old[k])
    }
    assert changed == {"scale", "offset"}
    for group in after.blocks[0].dense[3].weight.detach().reshape(-1, 64):
        steps = (group - group.min()) * 7 / (group.max() - group.min())
        torch.testing.assert_close(steps, steps.round(), atol=1e-3, rtol=0)
    inputs, labels = anchor.examples(1, "test")
    loss = cross_entropy(after(inputs).flatten(0, 1), labels.flatten()).item()
    assert (row["test_loss"], row["positions"]) == pytest.approx((loss, 32), rel=1e-4)
    with pytest.raises(Unsupported, match="ewc needs a model with the anchor's own parameters"):
        Repaired(*given, Method.from_spec("ewc"), 2).run(weights)


@pytest.mark.parametrize(("family", "level"), [("pruned", 3), ("quantized", 0.5), ("shrunk", 0.5)])
def test_a_compression_that_has_no_meaning_is_refused(family, level):
    with pytest.raises(FsdError, match="repair needs the family"):
        Repair(10, 10, family, level)


@pytest.mark.parametrize("experiment", ["merging", "repair"])
def test_plugins_join_the_profiles_methods_and_named_ones_replace_them(experiment):
    profile = load_profile("quick").on("permuted-mnist-5k")
    data, ntk = load_dataset("permuted-mnist-5k"), Method.from_spec("ntk")
    plugin = dataclasses.replace(Method.from_spec("laftr"), is_built_in=False)

    def labels(*named):
        entries = entries_of([experiment], profile, data, [ntk, plugin], named=named)
        return {entry.method.label for entry in entries.values() if entry.method.control is None}

    assert labels() == {*profile.settings[experiment]["methods"], "laftr", "exact"}
    assert labels("estimators") == {"ntk", "laftr", "exact"}
