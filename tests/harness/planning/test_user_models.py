"""`fsdbench run` on the user's own model, data and anchor."""

import inspect
import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

from fsdbench.datasets import load_dataset
from fsdbench.datasets.readers.interface import ReadOptions
from fsdbench.estimators import FsdError, true_fsd
from fsdbench.harness.cli import app as cli
from fsdbench.harness.experiments import fidelity
from fsdbench.harness.experiments.fidelity import FinetuneRun
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.options import ProblemOptions
from fsdbench.harness.planning import profiles
from fsdbench.harness.planning.experiment import Request
from fsdbench.harness.planning.problem import load_problem
from fsdbench.harness.training.anchors import Anchor
from fsdbench.harness.training.loop import Training, constant_score, loss_of, score_of

MODELS = """
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

def mlp(outputs=3, inputs=5):
    return nn.Sequential(nn.Linear(inputs, 16), nn.ReLU(), nn.Linear(16, outputs))

def normed(tracked=True):
    norm = nn.BatchNorm1d(16, track_running_stats=tracked)
    layers = [nn.Linear(5, 16), norm, nn.ReLU(), nn.Dropout(0.2), nn.LazyLinear(3)]
    layers[0].bias.requires_grad_(False)
    return nn.Sequential(*layers).eval()

def tokens(ids):
    return nn.Sequential(nn.Embedding(ids, 4), nn.Flatten(), nn.Linear(20, 3))

def frozen():
    return mlp().requires_grad_(False)

class Odd(nn.Module):
    def __init__(self, code, outputs=3):
        super().__init__()
        self.body, self.code = mlp(outputs), code
        self.seeded, self.unseeded = torch.rand(3), torch.tensor(np.random.default_rng().random(3))

    def forward(self, x):
        z = self.body(x)
        return eval(self.code)
"""
X = np.random.default_rng(0).normal(size=(129, 5)).astype("f4")
CLASSES, TARGETS = X[:, :3].argmax(1), X[:, 0] - X[:, 1]


@pytest.fixture
def own(command, tiny, tmp_path, monkeypatch):
    """Runs in a folder with `m.py` and a few data files. Draws no figure."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fsdbench.harness.runs.run.show_report", lambda *_: None)
    overrides = profiles.profiles()["quick"].overrides["own"]
    overrides["anchor"] |= {"least_steps": 40, "lr": 0.02}
    overrides["minimization"] |= {"least_steps": 20, "lr": 0.02}
    (tmp_path / "m.py").write_text(MODELS)
    files = {
        "classes": (X, CLASSES),
        "from-1": (X, CLASSES + 1),
        "yes-no": (X, TARGETS > 0),
        "targets": (X, TARGETS),
        "narrow": (X[:, :4], CLASSES),
        "few": (X[:9], CLASSES[:9]),
        "ids": ((abs(X) * 3).astype(int), CLASSES),
    }
    for name, (inputs, labels) in files.items():
        np.savez(f"{name}.npz", x_train=inputs, y_train=labels)
    np.save("bare.npy", X)

    def call(experiments, model, data, *more, jobs=1):
        problem = ["--model", f"m.py:{model}", "--data", data if "." in data else f"{data}.npz"]
        return command("run", *experiments.split(), *problem, "--jobs", jobs, *more)

    return call


def table(name):
    return pd.read_csv(f"results/tables/{name}.csv")


def test_a_classifier_with_batchnorm_dropout_and_lazy_and_frozen_parts(own):
    """Its 129 rows leave a batch of one, on which BatchNorm cannot train."""
    done = own("fidelity minimization cost", "normed", "classes", "--estimators", "exact")
    assert done.status == 0, done.err
    pairs = table("fidelity")
    assert pairs["dataset"].str.fullmatch("m-normed-on-classes-[0-9a-f]{8}").all()
    assert list(pairs["estimate"]) == pytest.approx(list(pairs["true_fsd"]), rel=1e-3)
    assert table("minimization").query("estimator == 'none'")["accuracy"].iloc[-1] > 55
    assert len(table("cost")) == 1


def test_running_statistics_are_learned_on_task_1_and_then_kept(own, tmp_path):
    problem = load_problem(ProblemOptions(data=tmp_path / "classes.npz", model="m.py:normed"), "")
    anchor = Anchor(problem.data, Training(2, 0.01, 64), 0, "cpu", problem.architecture)
    trained = anchor.run()
    pairs = FinetuneRun(anchor, "euclidean", 2, 0.01, [3], 64).run(trained)
    assert trained.tensors["1.running_mean"].abs().min() > 0
    same = {n for n, old in trained.tensors.items() if torch.equal(old, pairs.tensors[f"0/{n}"])}
    assert same == {"0.bias", "1.running_mean", "1.running_var", "1.num_batches_tracked"}


@pytest.mark.parametrize("model", ["mlp(1)", "Odd('z[:, 0]', 1)"])
def test_regression_from_a_table_is_scored_by_r_squared(own, tmp_path, model):
    pd.DataFrame(X, columns=list("abcde")).assign(price=TARGETS).to_csv("=homes.csv", index=False)
    done = own("minimization", model, "=homes.csv", "--target", "price", "--estimators", "exact")
    assert done.status == 0, done.err
    (run,) = json.loads((tmp_path / "results/run.json").read_text())["runs"].values()
    assert (run["score"], run["anchors"][0]["score"] > 90) == ("R²", True)
    free = table("minimization").query("estimator == 'none'").iloc[-1]
    assert free["target_accuracy"] == pytest.approx(free["accuracy"] - 2)
    assert free["dataset"].startswith("m-")


@pytest.mark.parametrize(
    ("model", "data", "more"),
    [
        ("mlp(1)", "yes-no", ["--loss", "binary"]),
        ("tokens(20)", "ids", []),
        ("mlp", "classes", ["--float64", "--distance", "kl"]),
    ],
)
def test_other_kinds_of_problem(own, model, data, more):
    done = own("fidelity", model, data, "--estimators", "exact", *more)
    assert done.status == 0, done.err
    pairs = table("fidelity")
    close = 1e-9 if "--float64" in more else 1e-3
    assert list(pairs["estimate"]) == pytest.approx(list(pairs["true_fsd"]), rel=close)


def test_a_given_anchor_is_not_trained_and_the_truth_is_over_the_whole_file(own, tmp_path):
    factory = ModelFactory.parse("m.py:mlp")
    torch.save({"state_dict": (given := factory.build()).state_dict()}, "a.pt")
    np.savez("next.npz", x_train=-X, y_train=CLASSES)
    later = (tmp_path / "next.npz",)
    choice = ProblemOptions(
        data=tmp_path / "classes.npz", later=later, model="m.py:mlp", anchor="a.pt"
    )
    problem = load_problem(choice, "")
    anchor = Anchor(
        problem.data, Training(1, 1, 9), 0, "cpu", problem.architecture, problem.weights
    )
    methods, quick = [fidelity.Method.from_spec("ewc")], profiles.load_profile("quick")
    request = Request(
        quick, problem.data, problem.architecture, methods, [0], weights=problem.weights
    )
    (entry,) = fidelity.Fidelity([2, 3], [0.01], [2], 64, 10).plan(request, 0)
    (departure,) = entry.job.runs
    pairs = departure.run(anchor.run())
    expected = true_fsd(given, anchor.network(pairs, "0/"), X)
    assert pairs.rows[0]["true_fsd"] == pytest.approx(expected, rel=1e-5)


def test_a_later_table_must_agree_with_the_first_in_columns_and_classes(own, tmp_path):
    first = pd.DataFrame(X, columns=list("abcde")).assign(y=np.array(list("pqr"))[CLASSES])
    first.to_csv("first.csv", index=False)

    def later(frame, **options):
        frame.to_csv("later.csv", index=False)
        files = {"data": tmp_path / "first.csv", "later": (tmp_path / "later.csv",)}
        choice = ProblemOptions(**files, model="m.py:mlp", target="y", **options)
        return load_problem(choice, "").data.parts[1]["train"]

    assert later(first.query("y != 'p'")).labels.tolist() == CLASSES[CLASSES > 0].tolist()
    assert set(later(first.assign(y=np.where(CLASSES, "t", "s"))).labels) == {0, 1}
    with pytest.raises(FsdError, match=r"Input 2 is 'c' in .*later\.csv, but 'b'.*--columns"):
        later(first[list("yacbde")])
    assert (later(first[list("yacbde")], columns=["a,b,c,d,e"]).inputs == X).all()


def test_other_data_models_and_anchors_get_other_names_and_a_moved_file_does_not(own, tmp_path):
    def names(*more):
        assert own("fidelity", "mlp", "classes", "--estimators", "weights", *more).status == 0
        return table("fidelity")["dataset"].nunique()

    assert names() == 1
    (tmp_path / "moved").mkdir()
    np.savez_compressed("moved/classes.npz", x_train=X, y_train=CLASSES)
    assert names("--data", "moved/classes.npz") == 1
    np.savez("classes.npz", x_train=X[1:], y_train=CLASSES[1:])
    assert names() == 2
    (tmp_path / "m.py").write_text(MODELS.replace("ReLU", "Tanh"))
    assert names() == 3
    for count in (4, 5):
        torch.save(ModelFactory.parse("m.py:mlp").build().state_dict(), "a.pt")
        assert names("--anchor", "a.pt") == count


def test_workers_give_the_main_processs_numbers(own, tmp_path):
    for jobs in (1, 2):
        done = own("fidelity", "normed", "classes", "--estimators", "ntk", "--out", jobs, jobs=jobs)
        assert done.status == 0, done.err
    first, second = ((tmp_path / f"{n}/tables/fidelity.csv").read_text() for n in (1, 2))
    assert first == second


def test_a_worker_refuses_a_model_that_was_edited_meanwhile(own, tmp_path, monkeypatch):
    problem = load_problem(
        ProblemOptions(data=tmp_path / "classes.npz", model="m.py:mlp(3, 5)"), ""
    )
    (tmp_path / "m.py").write_text(MODELS.replace("ReLU", "Tanh"))
    monkeypatch.setattr("fsdbench.harness.planning.problem.os.getpid", lambda: -1)
    with pytest.raises(Exception, match="edited during the run"):
        problem.architecture.new(problem.data, 0)


def test_a_second_task_that_teaches_nothing_is_a_skip(own):
    profiles.profiles()["quick"].overrides["own"]["minimization"]["lr"] = 1e-9
    done = own("minimization", "mlp", "classes", "--estimators", "ewc")
    assert (done.status, done.err.count("gains nothing")) == (0, 3)


@pytest.mark.parametrize(
    ("model", "data", "more", "message"),
    [
        ("mlp", "narrow", "", "does not take torch.float32 examples of shape 4"),
        ("mlp", "from-1", "", "scores 3 classes, but the labels go up to 3"),
        ("mlp", "targets", "", "one output for each label"),
        ("mlp", "targets", "--loss cross-entropy", "whole numbers"),
        ("mlp", "classes", "--loss mse", "Unknown loss"),
        ("mlp(1)", "classes", "--loss binary", "0 or 1"),
        ("mlp(1)", "classes", "--loss cross-entropy", "a score per class"),
        ("mlp(1)", "yes-no", "", "--loss binary"),
        ("mlp(1)", "targets", "--distance kl", "Use 'euclidean'"),
        ("mlp", "bare.npy", "", "without labels"),
        ("mlp", "few", "", "9 examples"),
        ("mlp", "classes", "--later from-1.npz", "go up to 3"),
        ("tokens(9)", "ids", "", "index out of range"),
        ("frozen", "classes", "", "frozen"),
        ("normed(False)", "classes", "", "rest of its batch"),
        ("Odd('F.dropout(z)')", "classes", "", "random in eval mode"),
        ("Odd('z + self.unseeded.float()')", "classes", "", "state_dict() lacks"),
        ("Odd('z + self.seeded')", "classes", "--anchor odd.pt", "state_dict() lacks"),
        ("Odd('z, z')", "classes", "", "tuple"),
        ("Odd('z.detach()')", "classes", "", "training step"),
        ("Odd('z.log()')", "classes", "", "NaN"),
        ("Odd('z.softmax(1)')", "classes", "--distance kl", "second softmax"),
        ("mlp", "classes", "--anchor odd.pt:absent", "absent"),
        ("mlp", "classes", "--dataset permuted-mnist", "--data or --dataset, not both"),
        ("mlp", "classes", "--key model", "--key has no effect without --anchor"),
    ],
)
def test_what_does_not_fit_exits_2_before_any_job(own, tmp_path, model, data, more, message):
    torch.save(ModelFactory.parse("m.py:Odd('z')").build().state_dict(), "odd.pt")
    done = own("fidelity", model, data, *more.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--data classes.npz", "needs a network"),
        ("--target y", "--target has no effect without --data"),
        ("--model m.py:mlp", "fails on examples of shape (784,)"),
        ("--network small-cnn --data classes.npz", "takes images"),
        ("--network mlp-2x10", "Did you mean 'mlp-2x100'"),
    ],
)
def test_so_do_flags_that_do_not_go_together(own, command, arguments, message):
    done = command("run", *arguments.split())
    assert done.status == 2
    assert message in done.err


def test_run_has_a_flag_for_every_way_to_read_a_file():
    assert set(vars(ReadOptions())) <= set(inspect.signature(cli.run).parameters)


def test_losses_and_scores_by_hand():
    outputs, targets = torch.tensor([[1.0], [-1.0], [3.0]]), torch.tensor([1.0, 0.0, 2.0])
    assert loss_of("squared", outputs, targets) == pytest.approx(2 / 6)
    assert score_of("squared", outputs, 2 * targets) == pytest.approx(100 * (1 - 3 / 8))
    assert score_of("binary", outputs, torch.tensor([1, 0, 0])) == pytest.approx(200 / 3)
    classes, words = load_dataset("permuted-mnist-5k"), load_dataset("text-tiny")
    assert constant_score(classes, torch.tensor([2, 0, 2, 2])) == 75
    assert constant_score(words, torch.tensor([[2, 0, 0, 2]])) == pytest.approx(50)
    logits = torch.tensor([[0.8, 0.2], [0.8, 0.2]]).log()
    assert score_of("cross-entropy", logits, torch.tensor([0, 1]), "likelihood") == pytest.approx(
        40
    )
    scores, labels = torch.randn(2, 4, 3), torch.randint(3, (2, 4))
    expected = nn.functional.cross_entropy(scores.transpose(1, 2), labels)
    assert loss_of("cross-entropy", scores, labels) == pytest.approx(expected)
