"""Verdicts on made-up measurements, where the right one is plain."""

import folders
import pandas as pd
import pytest
from folders import Page, continual, fidelity

from fsdbench.reports.build import build_report
from fsdbench.reports.claims.evidence import AUTHORS_SETTINGS
from fsdbench.reports.claims.rules import LEVEL, NOT_REPRODUCED, NOT_TESTED, REPRODUCED
from fsdbench.reports.claims.statements import CLAIMS, check_claims
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.papers.published import TABLE_4

TASKS = {"permuted-mnist": 10, "split-cifar": 6, "split-cifar-subset-0123abcd": 6}
THEIRS = "s-fsvi[variant=authors]"


def runs(label, accuracies, dataset="split-mnist", profile="standard", tasks=None, **keywords):
    """A seed for each accuracy. None diverges."""
    tasks = tasks or TASKS.get(dataset, 5)
    return [
        piece
        for seed, value in enumerate(accuracies)
        for piece in continual(
            label,
            [[value or 0] * learned for learned in range(1, tasks + 1)],
            diverged=value is None,
            seed=seed,
            dataset=dataset,
            profile=profile,
            **keywords,
        )
    ]


def checked(folder, *pieces):
    chapters = read_chapters(folders.write(folder, *pieces))
    return check_claims([study for chapter in chapters for study in chapter.studies])


@pytest.fixture
def finding(tmp_path):
    def first_row(claim, rule, *pieces, dataset=""):
        rows = checked(tmp_path, *pieces)
        rows = rows[(rows["claim"] == claim) & rows["rule"].str.contains(rule)]
        return rows[rows["dataset"].str.startswith(dataset)].iloc[0]

    return first_row


@pytest.mark.parametrize(
    ("ours", "rival", "verdict"),
    [
        ([99.1, 98.1, 97.1], [99, 98, 97], REPRODUCED),
        ([99, 98, 97], [99.1, 98.1, 97.1], NOT_REPRODUCED),
        ([99, 99, 96.9], [90, 90, 97], LEVEL),
        ([99, 98, 97], [99, 98, 97], LEVEL),
        ([99.4], [99], LEVEL),
        ([99.6], [99], REPRODUCED),
        ([99], [99.6], NOT_REPRODUCED),
        ([99.6, 99.7, 99.4], [99], LEVEL),
        ([None], [50], NOT_REPRODUCED),
        ([50], [None], REPRODUCED),
        ([None], [None], NOT_TESTED),
        ([99], [], NOT_TESTED),
    ],
)
def test_a_lead_counts_on_every_seed_or_beyond_the_noise(finding, ours, rival, verdict):
    row = finding("s-fsvi-leads", "fromp", *runs(THEIRS, ours), *runs("fromp", rival))
    assert row["verdict"] == verdict


@pytest.mark.parametrize(("value", "verdict"), [(99.05, REPRODUCED), (99.03, NOT_REPRODUCED)])
def test_a_published_accuracy_is_met_within_half_a_point(finding, value, verdict):
    row = finding("s-fsvi-accuracy", "99.54", *runs(THEIRS, [value] * 3))
    assert row["verdict"] == verdict
    assert row["measured"] == f"s-fsvi (authors' settings) {value} (3)†"


@pytest.mark.parametrize(("factor", "verdict"), [(1.2, REPRODUCED), (0.5, NOT_REPRODUCED)])
def test_the_smaller_factor_wins_on_either_side_of_the_truth(finding, factor, verdict):
    where = {"profile": "standard", "dataset": "permuted-mnist"}
    values = {"bgln-s": 1.1, "bgln-d": factor, "ntk": 1.5}
    pieces = [fidelity(label, value, **where) for label, value in values.items()]
    assert finding("closer-than-ntk", "", *pieces)["verdict"] == verdict


@pytest.mark.parametrize(("nbytes", "verdict"), [(99, REPRODUCED), (101, NOT_REPRODUCED)])
def test_less_memory_means_under_a_tenth(finding, nbytes, verdict):
    rivals = [*runs("fromp", [90], nbytes=1000), *runs("s-fsvi", [90], nbytes=5000)]
    row = finding("less-memory", "", *runs("bgln-s", [90], nbytes=nbytes), *rivals)
    assert row["verdict"] == verdict


@pytest.mark.parametrize(("ewc", "verdict"), [(99, NOT_REPRODUCED), (50, NOT_TESTED)])
def test_a_missing_rival_can_hide_no_defeat_and_make_no_win(finding, ewc, verdict):
    pieces = [*runs("bgln-s[variant=authors]", [90]), *runs("bgln-d", [90]), *runs("ewc", [ewc])]
    assert finding("beats-parametric", "", *pieces)["verdict"] == verdict


@pytest.mark.parametrize(
    ("where", "verdict"),
    [
        ({"dataset": "split-cifar"}, REPRODUCED),
        ({"dataset": "split-cifar", "profile": "quick"}, NOT_TESTED),
        ({"dataset": "split-cifar-subset-0123abcd"}, NOT_TESTED),
        ({"dataset": "split-cifar-unofficial-0123abcd", "tasks": 6}, REPRODUCED),
    ],
)
def test_stand_ins_settle_nothing(finding, where, verdict):
    pieces = [*runs("bgln-s-cw", [80], **where), *runs("bgln-s", [70], **where)]
    assert finding("class-wise-helps", "", *pieces, dataset="split-cifar")["verdict"] == verdict


def test_the_paper_profile_comes_before_the_standard_one(finding):
    pieces = [*runs("s-fsvi", [50]), *runs("s-fsvi", [99.9], profile="paper")]
    row = finding("s-fsvi-accuracy", "99.54", *pieces)
    assert (row["profile"], row["verdict"]) == ("paper", REPRODUCED)


def test_the_authors_settings_speak_for_a_method_and_other_options_do_not(finding):
    values = {
        "s-fsvi": 90,
        "s-fsvi[epochs=1]": 20,
        AUTHORS_SETTINGS["permuted-mnist"]["s-fsvi"]: 96,
    }
    pieces = [p for label, value in values.items() for p in runs(label, [value], "permuted-mnist")]
    row = finding("s-fsvi-accuracy", "95.76", *pieces)
    assert (row["measured"], row["verdict"]) == ("s-fsvi (authors' settings) 96.00 (1)", REPRODUCED)


def test_s_fsvi_does_not_lead_vcl_by_a_weight_that_the_search_missed(finding):
    values = {THEIRS: 94, "vcl-coreset": 87, "vcl-coreset[strength=1.0]": 97}
    pieces = [p for label, value in values.items() for p in runs(label, [value], "permuted-mnist")]
    row = finding("s-fsvi-leads", "above vcl-coreset", *pieces, dataset="permuted-mnist")
    assert row["verdict"] == NOT_REPRODUCED


@pytest.mark.usefixtures("undrawn")
def test_the_page_and_the_table_have_every_claim(tmp_path):
    report = build_report(folders.write(tmp_path, *runs(THEIRS, [50])))
    table, page = pd.read_csv(tmp_path / "tables/claims.csv"), Page(report.page)
    assert list(table["claim"].unique()) == [claim.key for claim in CLAIMS]
    assert list(table["verdict"][table["verdict"] != NOT_TESTED]) == [NOT_REPRODUCED]
    assert all(claim.statement in page.text for claim in CLAIMS)
    assert "Fails for s-fsvi against 99.54 less 0.5." in page.text


def test_a_paper_run_of_other_methods_erases_no_verdict(finding):
    pieces = [*runs(THEIRS, [50]), *runs("mine", [99.9], profile="paper")]
    assert finding("s-fsvi-accuracy", "99.54", *pieces)["verdict"] == NOT_REPRODUCED


def test_rivals_that_diverged_say_nothing_of_memory(finding):
    pieces = [*runs("bgln-s", [90]), *runs("fromp", [None]), *runs("s-fsvi", [None])]
    assert finding("less-memory", "", *pieces)["verdict"] == NOT_TESTED


@pytest.mark.parametrize(("lost", "verdict"), [(0, REPRODUCED), (5, NOT_REPRODUCED)])
def test_points_that_diverged_count_against_a_method(tmp_path, lost, verdict):
    pieces = [
        folders.influence("bgln-d", lost, dataset=name, profile="standard")
        for name in TABLE_4["bgln-d"]
    ]
    claims = checked(tmp_path, *pieces).set_index("claim")
    assert claims["verdict"]["influence-correlates"] == verdict


def test_without_the_authors_protocol_a_shortfall_is_not_tested(finding):
    row = finding("s-fsvi-accuracy", "99.54", *runs("s-fsvi", [50] * 3))
    assert row["verdict"] == NOT_TESTED
    assert row["reason"].startswith("The authors' protocol was not run.")


@pytest.mark.parametrize(("searched", "verdict"), [(True, NOT_REPRODUCED), (False, REPRODUCED)])
def test_a_rival_whose_search_tried_its_authors_settings_counts_at_its_best(
    finding, searched, verdict
):
    rival = runs("fromp", [99], run={"rate_searched": searched})
    pieces = [*runs(THEIRS, [95]), *runs("fromp[variant=authors]", [90]), *rival]
    assert finding("s-fsvi-leads", "fromp", *pieces)["verdict"] == verdict


@pytest.mark.parametrize(
    ("distance", "verdict"), [("euclidean", NOT_REPRODUCED), ("probability", NOT_TESTED)]
)
def test_a_stored_run_of_the_softmax_form_does_not_speak_for_the_paper(finding, distance, verdict):
    pieces = runs("bgln-s[variant=authors]", [50], options=f"distance={distance}")
    assert finding("bgln-accuracy", "bgln-s .* 99.64", *pieces)["verdict"] == verdict
