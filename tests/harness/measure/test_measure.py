"""`fsdbench measure`, from the files to what it prints and writes."""

import gzip
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from digits import ROOT, idx
from disks import files_in, size_limit
from PIL import Image
from plugins import write_plugin
from scipy import stats

from fsdbench.harness.models.factories import ModelFactory

MODELS = """
import os
import torch
from torch import nn
from torch.nn import functional as F

print("importing")

class Net(nn.Module):
    def __init__(self, code="z", inputs=4):
        super().__init__()
        self.hidden, self.head, self.code = nn.Linear(inputs, 8), nn.Linear(8, 3), code
        self.unsaved = torch.rand(3)

    def forward(self, x):
        z = self.head(self.hidden(x).relu())
        return z if self.code == "z" else eval(self.code)

def normed():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))

def cnn(channels):
    return nn.Sequential(nn.Conv2d(channels, 2, 3), nn.ReLU(), nn.Flatten(), nn.Linear(72, 3))
"""
X = np.random.default_rng(0).normal(size=(150, 4)).astype("f4")
Y = X[:, :3].argmax(1)
STEPS = [f"step{number}.pt" for number in range(6)]


def write_checkpoints(factory):
    """`a.pt`, and steps ever further from it."""
    anchor = ModelFactory.parse(f"m.py:{factory}").build()
    torch.save(anchor.state_dict(), "a.pt")
    for number, name in enumerate(STEPS):
        moved = {
            key: value.detach() + 0.02 * 1.3**number * torch.randn_like(value)
            for key, value in anchor.named_parameters()
        }
        torch.save(anchor.state_dict() | moved, name)


def logits(name, inputs=X):
    """`Net`, in NumPy and double precision."""
    w = {key: value.double().numpy() for key, value in torch.load(name).items()}
    hidden = np.maximum(inputs @ w["hidden.weight"].T + w["hidden.bias"], 0)
    return hidden @ w["head.weight"].T + w["head.bias"]


def plain_fsd(name, inputs=X):
    return ((logits(name, inputs) - logits("a.pt", inputs)) ** 2).sum(1).mean() / 2


@pytest.fixture
def measure(command, tmp_path, monkeypatch, capfd):
    """Runs in a folder with a model, checkpoints and data. A flag given again overrules."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.py").write_text(MODELS)
    write_checkpoints("Net")
    np.savez("d.npz", x_train=X, y_train=Y, x_test=-X[:40], y_test=Y[:40])
    capfd.readouterr()

    def call(*more, others=STEPS[:1], estimators="exact"):
        subject = ["--model", "m.py:Net", "--anchor", "a.pt", "--data", "d.npz"]
        return command("measure", *subject, "--estimators", estimators, "--other", *others, *more)

    return call


def records(done, status=0):
    assert done.status == status, done.err
    return json.loads(done.out)


def test_json_has_every_pair_and_the_truth_of_a_plain_computation(measure):
    rows = records(measure("--json", others=STEPS[:2], estimators="exact,ntk[size=150],laftr"))
    assert [(row["estimator"], row["other"]) for row in rows] == [
        (estimator, other) for estimator in ("exact", "ntk", "laftr") for other in STEPS[:2]
    ]
    for row in rows:
        truth = plain_fsd(row["other"])
        slack = 1e-4 if row["estimator"] == "exact" else 0.3
        assert row["true_fsd"] == pytest.approx(truth, rel=1e-4)
        assert row["estimate"] == pytest.approx(truth, rel=slack)
        assert row["ratio"] == pytest.approx(row["estimate"] / row["true_fsd"])
        assert (row["status"], row["spearman"]) == ("done", None)


def test_kl_at_a_temperature_on_the_test_split_in_double_precision(measure):
    flags = ["--distance", "kl", "--temperature", 2, "--split", "test", "--float64"]
    (row,) = records(measure("--json", *flags))
    p, q = (np.exp(logits(name, -X[:40]) / 2) for name in ("a.pt", STEPS[0]))
    expected = stats.entropy(p, q, axis=1).mean()
    assert [row["true_fsd"], row["estimate"]] == pytest.approx([expected] * 2, rel=1e-9)


def test_the_table_shows_the_same_numbers_and_nothing_of_the_users_printing(measure):
    (row,) = records(measure("--json", estimators="coreset[size=9]"))
    done = measure(estimators="coreset[size=9]")
    lines = done.out.splitlines()
    (heading,) = (line for line in lines if line.startswith("step0.pt: true FSD "))
    ((_, estimate, ratio),) = (line.split() for line in lines if "coreset[size=9]" in line)
    shown = [float(text) for text in (heading.split()[-1], estimate, ratio)]
    assert shown == pytest.approx([row["true_fsd"], row["estimate"], row["ratio"]], rel=2e-3)
    assert "need 5 checkpoints" in done.out
    assert ("importing" in done.out, "importing" in done.err, done.status) == (False, True, 0)


def test_enough_checkpoints_give_correlations_and_figure_3a(measure, tmp_path):
    others = ["a.pt", "step*.pt", STEPS[0]]
    rows = records(measure("--json", "--out", "out", others=others, estimators="weights"))
    assert [row["other"] for row in rows] == ["a.pt", *STEPS]
    assert (rows[0]["true_fsd"], rows[0]["ratio"]) == (0, None)
    truth, estimate = (np.array([r[name] for r in rows[1:]]) for name in ("true_fsd", "estimate"))
    expected = {
        "spearman": stats.spearmanr(truth, estimate)[0],
        "kendall": stats.kendalltau(truth, estimate)[0],
        "factor": np.exp(np.median(abs(np.log(estimate / truth)))),
    }
    assert expected["spearman"] < 0.99
    for found in (rows[1], pd.read_csv("out/measure_scores.csv").iloc[0]):
        assert {name: found[name] for name in expected} == pytest.approx(expected)
    assert list(pd.read_csv("out/measure.csv")["estimate"][1:]) == pytest.approx(estimate)
    assert json.loads((tmp_path / "out/measure.json").read_text())["rows"] == rows
    with Image.open("out/figure-3a.png") as figure:
        assert len(figure.getcolors(2**24)) > 10
    assert f"{expected['spearman']:.4f}" in measure(others=STEPS, estimators="weights").out

    assert measure("--out", "out", others=STEPS[:4]).status == 0
    assert set(files_in(tmp_path / "out")) == {"measure.json", "measure.csv", ".fsdbench-measure"}


def test_a_number_depends_on_the_seed_but_not_on_what_else_is_measured(measure):
    alone = records(measure("--json", estimators="bgln-s"))[0]["estimate"]
    crowd = records(measure("--json", others=STEPS[1::-1], estimators="coreset,bgln-s"))
    assert crowd[-1]["estimate"] == alone
    assert records(measure("--json", "--seed", 1, estimators="bgln-s"))[0]["estimate"] != alone


@pytest.mark.parametrize(("spec", "count"), [("bgln-s", 77), ("bgln-s[samples=5]", 5)])
def test_samples_in_brackets_overrule_the_flag(measure, spec, count):
    (row,) = records(measure("--json", "--samples", 77, estimators=spec))
    assert f"samples={count}" in row["options"]


def test_a_plugin_is_measured_and_one_that_fails_to_import_is_named(measure, tmp_path):
    write_plugin(tmp_path / "good.py", rows=10, estimate="print('a'); os.write(1, b'b')")
    (tmp_path / "bad.py").write_text("import absent_package")
    for plugins, status in [(["good.py"], 0), (["bad.py", "good.py"], 1)]:
        done = measure("--json", *(f"--plugin={name}" for name in plugins), estimators="first-rows")
        (row,) = records(done, status)
        assert row["estimate"] == pytest.approx(plain_fsd(STEPS[0], X[:10]), rel=1e-4)
        assert ("bad.py" in done.err) == bool(status)


@pytest.mark.parametrize(
    ("code", "outcome", "message"),
    [
        ({"summarize": "1 / 0"}, "failed", "ZeroDivisionError"),
        ({"estimate": "raise SystemExit(7)"}, "failed", "SystemExit"),
        ({"estimate": "value = value * torch.nan"}, "failed", "nan"),
        ({"estimate": "model.head.bias.data += 1; model.train(); 1 / 0"}, "failed", "Zero"),
        ({"summarize": "raise Unsupported('No ReLU, please.')"}, "skipped", "No ReLU, please."),
    ],
)
def test_an_estimator_that_stops_costs_the_others_nothing(
    measure, tmp_path, code, outcome, message
):
    write_plugin(tmp_path / "p.py", **code)
    done = measure("--json", "--plugin", "p.py", estimators="first-rows,exact")
    stopped, exact = records(done, status=int(outcome == "failed"))
    assert (stopped["status"], stopped["estimate"]) == (outcome, None)
    assert message in stopped["message"]
    assert exact["estimate"] == pytest.approx(plain_fsd(STEPS[0]), rel=1e-4)
    table = measure("--plugin", "p.py", estimators="first-rows").out
    assert f"{outcome.capitalize()}: first-rows. {stopped['message']}" in table


def test_without_classes_a_class_wise_estimator_is_a_skip(measure):
    np.savez("real.npz", x=X, y=X[:, 0])
    np.save("bare.npy", X)
    for data in ("real.npz", "bare.npy"):
        (row,) = records(measure("--json", "--data", data, estimators="bgln-s-cw"))
        assert (row["status"], "label" in row["message"]) == ("skipped", True)


def test_each_checkpoint_is_measured_in_eval_mode_with_its_own_statistics(measure):
    write_checkpoints("normed")
    torch.save(torch.load("a.pt") | {"1.running_mean": torch.ones(8)}, "b.pt")
    (row,) = records(measure("--json", "--model", "m.py:normed", others=["b.pt"]))
    shift = torch.load("a.pt")["3.weight"].sum(1)
    expected = float(shift.square().sum()) / 2
    assert [row["true_fsd"], row["estimate"]] == pytest.approx([expected] * 2, rel=1e-4)


def test_double_precision_checkpoints_are_not_rounded(measure):
    state = {key: value.double() for key, value in torch.load("a.pt").items()}
    torch.save(state | {"head.bias": state["head.bias"] + 1e-9}, "b.pt")
    (row,) = records(measure("--json", others=["b.pt"]))
    assert row["true_fsd"] == pytest.approx(1.5e-18, rel=1e-4, abs=0)


@pytest.mark.parametrize(("code", "key"), [("x, z", 1), ("dict(h=x, logits=z)", "logits")])
def test_one_of_several_outputs(measure, code, key):
    (row,) = records(measure("--json", "--model", f"m.py:Net('{code}')", "--output-key", key))
    assert row["true_fsd"] == pytest.approx(plain_fsd(STEPS[0]), rel=1e-4)


def test_a_spreadsheets_table_gives_the_arrays_result(measure, tmp_path):
    frame = pd.DataFrame(X, columns=["a", "b", "Größe", "d"]).assign(**{" The Kind": Y})
    text = "Measurements\r\n\r\n" + frame.to_csv(sep=";", decimal=",", lineterminator="\r\n")
    (tmp_path / "t.csv").write_bytes(text.encode("cp1252"))
    done = measure("--json", "--data", "t.csv", "--target", "the kind", estimators="bgln-d-cw")
    assert records(done) == records(measure("--json", estimators="bgln-d-cw"))
    assert "decimal marks" in done.err


@pytest.mark.parametrize(("model", "channels"), [("cnn(3)", 3), ("cnn(1)", 1), ("Net('z', 64)", 1)])
def test_images_in_every_format_give_the_result_of_the_tensor(measure, tmp_path, model, channels):
    write_checkpoints(model)
    pixels = np.random.default_rng(0).integers(256, size=(9, 8, 8, channels), dtype=np.uint8)
    np.save("ready.npy", pixels.transpose(0, 3, 1, 2).astype("f4") / 255)
    pixels = pixels.squeeze()
    np.savez("stored.npz", images=pixels)
    (tmp_path / "stored.gz").write_bytes(gzip.compress(idx(pixels)))
    (tmp_path / "folder").mkdir()
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"folder/{number}.png")
    expected = records(measure("--json", "--model", f"m.py:{model}", "--data", "ready.npy"))
    for data in ("stored.npz", "stored.gz", "folder"):
        done = measure("--json", "--model", f"m.py:{model}", "--data", data)
        assert records(done) == expected
        assert "Divided uint8 pixels by 255" in done.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--anchor absent.pt", "no checkpoint absent.pt"),
        ("--other absent*.pt", "no checkpoint absent*.pt"),
        ("--other m.py", "m.py is not a checkpoint"),
        ("--other nan.pt", "nan.pt holds NaN or infinity in 'head.bias'"),
        ("--model m.py:normed", "a.pt does not fit the model"),
        ("--model m.py", "FILE.py:FACTORY"),
        ("--model m.py:Net('z,z')", "--output-key"),
        ("--model m.py:Net('z,z') --output-key 2", "--output-key"),
        ("--model m.py:Net('z.argmax(1)')", "raw outputs"),
        ("--model m.py:Net('z.log()')", "no finite distance"),
        ("--model m.py:Net('F.dropout(z)')", "random in eval mode"),
        ("--model m.py:Net('z+self.unsaved')", "state_dict() lacks"),
        ("--model m.py:Net('z-z.mean(0)')", "rest of its batch"),
        ("--model m.py:Net('z.softmax(1)') --distance kl", "second softmax"),
        ("--model m.py:Net('z[:,0]') --distance kl", "two or more logits"),
        ("--data absent.csv", "no data file absent.csv"),
        ("--data a.pt", "Name the inputs with --array"),
        ("--data wide.npy", "name it with --target"),
        ("--data wide.npy --target last --split test", "no test split"),
        ("--estimators ntkk", "Did you mean 'ntk'"),
        ("--estimators ntk[sise=3]", "Did you mean 'size'"),
        ("--plugin absent.py", "no plugin file"),
        ("--distance l2", "Unknown distance"),
        ("--split val", "Unknown split"),
        ("--mean a,b", "--mean takes numbers"),
        ("--out a.pt/results", "Cannot write"),
        ("--samples 0", "--samples"),
    ],
)
def test_a_wrong_call_or_input_exits_2_and_names_the_cause(measure, arguments, message):
    torch.save(torch.load("a.pt") | {"head.bias": torch.full([3], torch.nan)}, "nan.pt")
    np.save("wide.npy", np.column_stack([X, Y]))
    done = measure(*arguments.split())
    assert (done.status, done.out) == (2, "")
    assert message in done.err
    assert "Traceback" not in done.err


def test_a_checkpoint_that_training_overwrites_meanwhile_is_refused(measure, tmp_path):
    write_plugin(tmp_path / "p.py", summarize="torch.save(torch.load('step3.pt'), 'step0.pt')")
    done = measure("--plugin", "p.py", others=STEPS[:2], estimators="first-rows")
    assert (done.status, "step0.pt changed during" in done.err) == (2, True)


def test_the_users_text_stays_text(measure, tmp_path):
    names = ["=1+1.pt", "[red]b[b]:smile:.pt", "\x1b[2Jc.pt", "d\nFailed.pt", 'e,"é".pt']
    for source, name in zip(STEPS, names, strict=False):
        shutil.copy(source, name)
    shutil.copy("d.npz", data := r"$\frac{$模型.npz")
    done = measure("--out", "out", "--data", data, others=names)
    assert done.status == 0, done.err
    spelled = [names[0], names[1], r"\x1b[2Jc.pt", r"d\nFailed.pt", names[4]]
    assert all(f"\n{name}: true FSD" in done.out for name in spelled)
    assert "\x1b" not in done.out + done.err
    assert list(pd.read_csv("out/measure.csv")["other"]) == ["'=1+1.pt", *spelled[1:]]
    rows = json.loads((tmp_path / "out/measure.json").read_text())["rows"]
    assert [row["other"] for row in rows] == names
    assert (tmp_path / "out/figure-3a.pdf").read_bytes().startswith(b"%PDF")


class TestOut:
    EARLIER = ROOT / "tests/fixtures/measure-v1"

    @pytest.mark.parametrize("after_a_measurement", [False, True])
    @pytest.mark.parametrize("name", ["measure.csv", "measure.json", "figure-3a.pdf"])
    def test_a_users_file_stops_it_before_any_work(
        self, measure, tmp_path, name, after_a_measurement
    ):
        if after_a_measurement:
            assert measure("--out", ".").status == 0
        mine = (self.EARLIER / name).read_bytes() if name != "measure.json" else b"{}"
        (tmp_path / name).write_bytes(mine)
        before = files_in(tmp_path)
        done = measure("--out", ".")
        assert (done.status, files_in(tmp_path)) == (2, before)
        assert f"would replace {name}" in done.err
        assert "Measuring" not in done.err

    def test_its_own_input_is_refused_under_any_name(self, measure, tmp_path):
        measure("--out", "out")
        (tmp_path / "link.csv").symlink_to("out/measure.csv")
        done = measure("--out", "out", "--data", "link.csv")
        assert done.status == 2
        assert "measure.csv is an input" in done.err

    def test_files_without_a_record_are_replaced_and_kept(self, measure, tmp_path):
        out = shutil.copytree(self.EARLIER, tmp_path / "out")
        assert "kept in out/replaced-1" in measure("--out", "out").err
        assert files_in(out / "replaced-1") == files_in(self.EARLIER)
        assert sorted(path.name for path in out.glob("[mf]*")) == ["measure.csv", "measure.json"]

    def test_a_full_disk_keeps_the_earlier_results(self, measure, tmp_path):
        measure("--out", "out")
        before = files_in(tmp_path / "out")
        with size_limit(3000):
            done = measure("--out", "out", others=STEPS[:4], estimators="exact,weights")
        assert (done.status, files_in(tmp_path / "out")) == (2, before)
        assert "Cannot write out/measure.json" in done.err

    def test_a_failure_keeps_the_earlier_values(self, measure, tmp_path):
        for code, status in (("", 0), ("raise MemoryError", 1), ("raise MemoryError", 1)):
            plugin = write_plugin(tmp_path / "p.py", summarize=code)
            done = measure("--out", "out", "--plugin", plugin, estimators="first-rows")
            assert done.status == status
        assert list(pd.read_csv("out/replaced-1/measure.csv")["status"]) == ["done"]
        assert not (tmp_path / "out/replaced-2").exists()


def test_an_estimators_warning_is_kept_with_the_results(measure, tmp_path):
    (tmp_path / "m.py").write_text(
        MODELS.replace("nn.Linear(8, 3), code", "nn.Linear(8, 300), code")
    )
    write_checkpoints("Net")
    assert "ewc: The exact curvature" in measure("--out", "out", estimators="ewc").err
    assert "Set probes=32" in (tmp_path / "out/measure.json").read_text()
