"""`fsdbench baseline` and `fsdbench compare`. All times here are made up."""

import json

import numpy as np
import pytest
from digits import ROOT
from folders import continual, cost, failed, fidelity, influence, piece, write
from plugins import write_plugin

from fsdbench.estimators.core.interface import ESTIMATORS
from fsdbench.harness.learners import LEARNERS


@pytest.mark.parametrize(
    ("file", "methods"), [("baseline.json", ESTIMATORS), ("baseline-learners.json", LEARNERS)]
)
def test_every_method_matches_the_committed_baseline(command, file, methods):
    done = command("baseline", path := ROOT / "tests" / file)
    assert done.status == 0, f"{done.out}`make accept` does that."
    versions = {name: f"v{vars(kind)['version']}" for name, kind in methods.available().items()}
    assert json.loads(path.read_text())["versions"] == versions


@pytest.mark.parametrize(
    ("file", "name", "metric", "needs_version"),
    [
        ("baseline.json", "weights", "factor", True),
        ("baseline.json", "weights", "value_flops", False),
        ("baseline-learners.json", "si", "loss_1", True),
    ],
)
def test_new_numbers_of_a_built_in_method_need_a_new_version(
    command, tmp_path, monkeypatch, file, name, metric, needs_version
):
    content = json.loads((ROOT / "tests" / file).read_text())
    content["estimators"][name]["mlp"][metric] *= 1.05
    (path := tmp_path / file).write_text(before := json.dumps(content))
    arguments = ["baseline", path, "--estimators", name]
    done = command(*arguments, "--accept")
    assert (done.status, path.read_text() == before) == (needs_version, needs_version)
    assert ("raise `version`" in done.out) == needs_version
    assert (f"Saved {path}." in done.out) != needs_version
    monkeypatch.setattr((ESTIMATORS | LEARNERS)[name], "version", 2)
    assert f"{name} was v1, and is v2" in command(*arguments).out
    assert [command(*arguments, *more).status for more in (["--accept"], [])] == [0, 0]


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        ({"estimate": "value = 1.02 * value"}, {"factor", "ratio"}),
        (
            {"estimate": "model(state['inputs'])"},
            {"first_value_flops", "value_flops", "gradient_flops"},
        ),
        ({"summarize": "return {'inputs': inputs, 'more': inputs}"}, {"nbytes"}),
    ],
)
def test_a_plugins_baseline_names_a_change_until_it_is_accepted(command, tmp_path, edit, named):
    arguments = ["baseline", tmp_path / "base.json", "--plugin", write_plugin(tmp_path / "p.py")]
    assert "--accept" in command(*arguments).err
    assert [command(*arguments, *more).status for more in (["--accept"], [])] == [0, 0]
    before = arguments[1].read_text()
    assert list(json.loads(before)["estimators"]) == ["first-rows"]
    write_plugin(tmp_path / "p.py", **edit)
    done = command(*arguments)
    assert (done.status, arguments[1].read_text()) == (1, before)
    assert {line.split()[4] for line in done.out.splitlines() if " on the mlp" in line} == named
    assert [command(*arguments, *more).status for more in (["--accept"], [])] == [0, 0]


@pytest.mark.parametrize("content", ["{", "[]", '{"format_version": 1, "estimators": {"ewc": 1}}'])
def test_somebody_elses_file_is_not_overwritten(command, tmp_path, content):
    (path := tmp_path / "base.json").write_text(content)
    assert (command("baseline", path, "--accept").status, path.read_text()) == (2, content)


def rounds(seed, machine=1.0, slowdown=1.0, count=12):
    """Times and the reference's. Each is off by about 15%, and one in ten is thrice as long."""
    random = np.random.RandomState(seed)
    noise = np.exp(random.normal(0, 0.15, (2, count))) * (1 + 2 * (random.rand(2, count) < 0.1))
    return machine * noise * [[2e-3 * slowdown], [1e-3]]


def timings(label, *arguments, **keywords):
    rows = [
        {"work": "gradient", "round": number, "seconds": own, "reference_seconds": beside}
        for number, (own, beside) in enumerate(rounds(*arguments, **keywords).T)
    ]
    return piece("timings", label, rows)


@pytest.fixture
def compare(command, tmp_path_factory):
    def call(old, new, *flags):
        folders = (write(tmp_path_factory.mktemp("results"), *own) for own in (old, new))
        return command("compare", *folders, *flags)

    return call


def regressed(done):
    lines = [line for line in done.out.splitlines() if line.startswith("Regressed: ")]
    assert done.status == bool(lines)
    return [line.removeprefix("Regressed: ") for line in lines]


def test_a_slower_machine_raises_no_alarm_and_a_slower_estimator_does(compare):
    old = [timings("a", 0), timings("b", 1)]
    for seed in range(2, 12):
        assert not regressed(compare(old, [timings("a", seed, machine=seed), timings("b", 1)]))
    new = [timings("a", 2, machine=0.3, slowdown=2), timings("b", 3, slowdown=0.5)]
    (line,) = regressed(done := compare(old, new))
    assert line.startswith("a (digits, quick, euclidean): the gradient takes")
    assert "Improved: b" in done.out
    assert not regressed(compare(old, new, "--slowdown", 3))


def test_a_change_must_be_both_large_and_significant(compare):
    small = compare([timings("a", 0, count=500)], [timings("a", 1, slowdown=1.2, count=500)])
    few = compare([timings("a", 0, count=2)], [timings("a", 1, slowdown=9, count=2)])
    assert regressed(small) == regressed(few) == []
    assert ("Unclear" in small.out, "Unclear" in few.out) == (False, True)


def test_accuracy_bytes_and_failures_are_named(compare):
    matrix = [[99] * tasks for tasks in range(1, 9)]
    worse = [*matrix[:-1], [90 + task for task in range(8)]]
    old = [fidelity(name, 1.02) for name in "abc"] + [cost("d", 1000), *continual("e", matrix)]
    new = [fidelity("a", 1.1, options="new=default"), fidelity("b", 1.025)]
    new += [failed(fidelity("c", 1), "Oops."), cost("d", 1100), *continual("e", worse)]
    done = compare(old, new)
    found = {line[0]: line for line in regressed(done)}
    assert set(found) == set("acde")
    assert "from 1.020 to 1.100" in found["a"]
    assert found["c"].endswith("failed. Oops.")
    assert "nbytes went from 1,000 to 1,100" in found["d"]
    assert "from 99.00 to 93.50" in found["e"]
    assert "times are not compared" in done.out


def test_noise_on_an_estimate_that_was_far_off_anyway(compare):
    noisy = fidelity("a", 0.01)
    for number, row in enumerate(noisy.rows):
        row["estimate"] *= (2 + number / 10) ** (-1) ** number
    assert any("scatter" in line for line in regressed(compare([fidelity("a", 0.01)], [noisy])))


def test_nothing_in_common_is_an_error(compare):
    done = compare([fidelity("a", 1)], [fidelity("a", 9, seed=2)])
    assert done.status == 2
    assert "nothing in common" in done.err


def test_benchmark_files(command, tmp_path):
    for name, slowdown in (("old", 1), ("new", 2)):
        seconds, reference = rounds(slowdown, slowdown=slowdown).tolist()
        own = {"name": "x[y]", "stats": {"data": seconds}, "extra_info": {"reference": reference}}
        (tmp_path / name).write_text(json.dumps({"benchmarks": [own]}))
    assert regressed(command("compare", tmp_path / "old", tmp_path / "new"))[0].startswith("x[y]")
    (tmp_path / "cut").write_text((tmp_path / "old").read_text()[:-9])
    for other in ("cut", "absent", ""):
        assert command("compare", tmp_path / "old", tmp_path / other).status == 2
    (tmp_path / "other").write_text("{}")
    assert "lacks the key 'benchmarks'" in command("compare", *[tmp_path / "other"] * 2).err


def test_real_folders_hold_what_compare_reads(run, command, tmp_path):
    assert run("cost", "--estimators", "weights").status == 0
    done = command("compare", tmp_path / "out", tmp_path / "out")
    assert (done.status, done.out) == (0, "0 of 7 comparisons regressed.\n")


@pytest.mark.parametrize(("accuracy", "is_flagged"), [(50, True), (97, False)])
def test_a_collapse_on_too_few_tasks_for_a_test(compare, accuracy, is_flagged):
    old, new = (continual("a", [[99], [last, 99]]) for last in (99, accuracy))
    assert bool(regressed(compare(old, new))) == is_flagged


def test_influence_that_now_diverges(compare):
    (line,) = regressed(compare([influence("a")], [influence("a", lost=2)]))
    assert "diverged points went from 0 to 2" in line


@pytest.mark.parametrize("kept", [0, 3])
def test_a_table_that_lost_rows_hides_no_regression(command, tmp_path, kept):
    old, new = (write(tmp_path / str(f), fidelity("a", f), cost("a", 1000)) for f in (1, 2))
    table = new / "tables/fidelity.csv"
    table.write_text("".join(table.read_text().splitlines(keepends=True)[:kept]))
    if not kept:
        table.unlink()
    done = command("compare", old, new)
    assert done.status == 2
    assert "fidelity.csv does not have the rows that run.json lists for a" in done.err


@pytest.mark.parametrize(
    ("estimate", "cause"), [("value = value * float('nan')", "finite"), ("{}['x']", "KeyError")]
)
def test_a_broken_plugin_gets_no_baseline(command, tmp_path, estimate, cause):
    plugin = write_plugin(tmp_path / "p.py", estimate=estimate)
    done = command("baseline", tmp_path / "base.json", "--plugin", plugin, "--accept")
    assert (done.status, (tmp_path / "base.json").exists()) == (2, False)
    assert "first-rows failed" in done.err
    assert cause in done.err


def test_a_baseline_of_a_plugin_that_is_not_loaded(command, tmp_path):
    (path := tmp_path / "base.json").write_text('{"format_version": 1, "estimators": {"x": {}}}')
    assert "needs its --plugin" in command("baseline", path).err
