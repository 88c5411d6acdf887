"""The cautions beside a study."""

import json

import folders
import pytest
from folders import ANCHOR, CURVE, cost, fidelity, minimization, notes_of, study_of

from fsdbench.reports.folder.reading import read_rows


@pytest.mark.parametrize(
    ("later", "run", "caution"),
    [
        ([fidelity("b", 2)], {}, None),
        ([fidelity("b", 2)], {"settings": {"anchor": 2}}, "different settings"),
        (
            [fidelity("a", 2, seed=2, source="b")],
            {},
            "from an earlier version of the method's code",
        ),
        ([fidelity("b", 2), fidelity("b", 2, seed=2)], {}, "a lack seeds"),
        ([cost("b", 2000, processor="other")], {}, "different processors"),
        ([cost("b", 2000, reference=0.002)], {}, "from 1.0 ms to 2.0 ms"),
        ([folders.failed(fidelity("a", 2), "Broke.")], {}, "from an earlier run"),
        ([fidelity("a", 2)], {"anchors": [ANCHOR | {"score": 95}]}, None),
        ([fidelity("a", 2)], {"anchors": [ANCHOR]}, "hardly learned task 1"),
        ([minimization("a", CURVE[:2])], {}, "edge"),
        ([minimization("a", CURVE[2:])], {}, "no strength reached"),
        ([minimization("a", [*CURVE, (1e3, None, None)])], {}, "diverged"),
    ],
)
def test_what_would_mislead_is_noted(tmp_path, later, run, caution):
    folders.write(tmp_path, fidelity("a", 2), cost("a", 2000))
    folders.write(tmp_path, *later, **run)
    assert [caution in note for note in notes_of(tmp_path)] == ([True] if caution else [])


@pytest.mark.parametrize(
    ("processor", "cautions"),
    [
        ("some CPU", ["cost and frontier timings: the same reference pass took from 1.0 ms to 4"]),
        (
            "other",
            ["only within one", "frontier timings: the same reference pass took from 2.0 ms"],
        ),
    ],
)
def test_tables_timed_on_two_processors_are_judged_apart(tmp_path, processor, cautions):
    row = {name: kind(1) for name, kind in folders.columns_of("frontier").items()} | {
        "at_edge": False
    }
    frontier = [
        folders.piece("frontier", label, [row | {"processor": processor, "reference_seconds": t}])
        for label, t in (("a", 0.002), ("b", 0.004))
    ]
    folders.write(tmp_path, cost("a", 2000), cost("b", 2000), *frontier)
    for caution, note in zip(cautions, notes_of(tmp_path), strict=True):
        assert caution in note


@pytest.mark.parametrize(
    ("sources", "mixed"),
    [
        (["0123456789ab", "v1"], False),
        (["v2", "v2"], False),
        (["0123456789ab", "ba9876543210"], True),
        (["0123456789ab", "v1", "ba9876543210"], True),
        (["v1", "v2"], True),
        (["0123456789ab", "v2"], True),
    ],
)
def test_version_1_is_the_same_code_as_a_hash(tmp_path, sources, mixed):
    pieces = [fidelity("a", 2, seed=seed, source=source) for seed, source in enumerate(sources)]
    expected = ["The seeds of a were run with different versions of its code."] * mixed
    path = folders.write(tmp_path, *pieces) / "run.json"
    manifest = json.loads(path.read_text())
    del manifest["latest_code"]  # As in the folders of earlier releases.
    path.write_text(json.dumps(manifest))
    assert notes_of(tmp_path) == expected


@pytest.mark.parametrize(
    ("old", "new", "is_stale"),
    [("0123", "4567", True), ("0123", "v2", True), ("v1", "v2", True), ("0123", "v1", False)],
)
def test_cells_of_earlier_code_are_left_out_until_they_are_run_again(tmp_path, old, new, is_stale):
    swept = fidelity("a b[size=1]", 2, source=old, estimator="a b")
    folders.write(tmp_path, swept, minimization("a b", CURVE, source=old), minimization("c", CURVE))
    folders.write(tmp_path, fidelity("a b", 3, source=new), plugins=["my file.py"])
    board = study_of(tmp_path).scores["leaderboard"].set_index("name")
    assert board["penalty_fsd"].isna()["a b"] == ("a b[size=1]" not in board.index) == is_stale
    assert len(read_rows(tmp_path, "minimization")) == 2 * len(CURVE)
    if is_stale:
        (note,) = notes_of(tmp_path)
        assert "`fsdbench run minimization --estimators 'a b' --seeds 1 --profile quick" in note
        assert ("--plugin 'my file.py'`" in note) == (new == "4567")
        again = fidelity("a b[size=1]", 2, source=new, estimator="a b")
        folders.write(tmp_path, again, minimization("a b", CURVE, source=new))
    assert notes_of(tmp_path) == []


def test_times_from_another_machine_are_compared_as_ratios_to_the_networks_pass(tmp_path):
    slow = cost("there", 2000, processor="other", reference=0.004)
    folders.write(tmp_path, cost("a", 2000), cost("b", 2000), slow)
    scores = study_of(tmp_path).scores["cost"].set_index("name")
    assert dict(scores["gradient_passes"]) == pytest.approx({"a": 2, "b": 2, "there": 0.5})
    assert scores["gradient_seconds"]["there"] == pytest.approx(0.0005)
