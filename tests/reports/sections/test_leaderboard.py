"""The leaderboard, and the advice that follows from it."""

import folders
from folders import CURVE, cost, fidelity, minimization, study_of

from fsdbench.reports.sections.leaderboard import (
    advise,
    equal_bytes_table,
    leaderboard,
    leaderboard_table,
    overview_table,
)


def test_the_advice_follows_the_tables_and_never_names_a_reference(tmp_path):
    folders.write(
        tmp_path,
        fidelity("exact", 1, keeps=True),
        fidelity("stored", 1.1, keeps=True),
        fidelity("silent", 1.2, keeps=None),
        fidelity("moments", 1 / 2),
        fidelity("crude", 3),
        minimization("none", [(0, 92, 0.01)]),
        minimization("crude", CURVE),
        cost("stored", 251_000, keeps=True),
    )
    advice = advise(study_of(tmp_path))
    assert [(one.question, one.name) for one in advice] == [
        ("To measure FSD", "stored"),
        ("To measure FSD, keeping no examples", "moments"),
        ("As a penalty", "crude"),
    ]
    assert "1.100" in advice[0].reason
    # The gradient's time is for fewer samples than the factor, so only a penalty has it.
    assert advice[0].price == "250 kB beyond the anchor, 1000 s to fit."


def test_the_overview_says_where_a_winner_had_no_rival(tmp_path):
    rivals = fidelity("stored", 1.1, keeps=True), fidelity("moments", 1.2)
    folders.write(tmp_path, fidelity("exact", 1, keeps=True), *rivals)
    (line,) = overview_table([study_of(tmp_path)]).lines
    assert line.cells[:2] == ["stored\n1.100", "moments\n1.200 (no rival scored)"]


def test_a_lead_that_the_paired_test_does_not_settle_is_called_unclear(tmp_path):
    factors = {"a": (1.1, 1.5), "b": (1.3, 1.4), "c": (2.2, 3)}
    folders.write(
        tmp_path, *(fidelity(n, f[s], seed=s) for n, f in factors.items() for s in (0, 1))
    )
    assert [(one.name, one.close) for one in advise(study_of(tmp_path))] == [("a", ["b"])]


def test_one_label_with_two_sets_of_options_gets_two_names(tmp_path):
    folders.write(
        tmp_path,
        fidelity("a", 2, options="rows=1,samples=4000"),
        cost("a", 2000, options="rows=1,samples=128"),
        fidelity("a", 3, options="rows=2,samples=4000"),
    )
    board = leaderboard(study_of(tmp_path)).fillna({"nbytes": 0})
    assert board[["name", "nbytes"]].values.tolist() == [["a (rows=1)", 2000], ["a (rows=2)", 0]]


def test_each_time_follows_the_scores_of_its_own_setting(tmp_path):
    timed = cost("stored", 251_000)
    timed.rows[0]["estimate_seconds"] = 0.03
    folders.write(tmp_path, fidelity("stored", 1.1), minimization("stored", CURVE), timed)
    table = leaderboard_table(study := study_of(tmp_path))
    assert table.headings[-4:] == ["Band", "Estimate", "Penalty FSD", "Gradient"]
    assert [table.lines[0].cells[i] for i in (-3, -1)] == ["30 ms", "2.0 ms"]
    measure, penalty = advise(study)
    assert "30 ms an estimate" in measure.price
    assert "2.0 ms a gradient as a penalty" in penalty.price


def test_stored_options_that_no_command_line_would_take_are_read(tmp_path):
    folders.write(tmp_path, *(fidelity("a", 2, options=f"layers=[x,{last}") for last in "yz"))
    assert leaderboard(study_of(tmp_path))["name"].nunique() == 2


def test_rivals_meet_at_equal_bytes_and_a_larger_one_has_no_place_there(tmp_path):
    sizes = {"big": (1.01, 600), "big[size=1]": (1.2, 150), "small": (1.1, 158), "odd": (1.5, 40)}
    pieces = [
        folders.fitted(label, [factor], nbytes=1000 * size, estimator=label.partition("[")[0])
        for label, (factor, size) in sizes.items()
    ]
    table = equal_bytes_table(study_of(folders.write(tmp_path, *pieces)))
    assert table.headings == ["154 kB"]
    assert [(line.name, *line.cells) for line in table.lines] == [
        ("small", "1.100"),
        ("big", "1.200"),
    ]
