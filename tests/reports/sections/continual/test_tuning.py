"""What the report says about the search behind a result."""

import re

import folders
import pytest
from folders import Page, continual, tuning

from fsdbench.reports.build import build_report
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.sections.continual.tuning import Tuning

pytestmark = pytest.mark.usefixtures("undrawn")


def page_of(folder, *pieces):
    return Page(build_report(folders.write(folder, *pieces)).page).text


@pytest.mark.parametrize(
    ("tested", "tasks", "warned"), [(88.4, 2, True), (88.6, 2, False), (80, 1, False)]
)
def test_a_result_far_below_its_best_trial_gets_a_warning(tmp_path, tested, tasks, warned):
    search = tuning("ewc", [(0.1, "kl", 1, 70), (1, "kl", 1, 90), (10, "kl", 1, 70)])
    search.rows[:] = [row | {"tasks": tasks} for row in search.rows]
    text = page_of(tmp_path, *continual("ewc", [[99], [tested] * 2]), search)
    assert ("below the best validation trial: ewc" in text) == warned


def test_a_cell_from_the_earlier_search_is_marked_beside_newer_ones(tmp_path):
    old = continual("ewc", [[99], [81, 81]])
    assert "‡" not in page_of(tmp_path / "old", *old)
    new = continual("osla", [[99], [92, 92]], run={"rate_searched": True, "lr": 0.005})
    plain = continual("finetune", [[99], [50, 50]], run={"chosen_by": ""})
    text = page_of(tmp_path / "mixed", *old, *new, *plain)
    assert [f"{value}.00 (1)‡" in text for value in (81, 92, 50)] == [True, False, False]
    assert "‡ From an earlier" in text
    assert "rate 0.005" in text


@pytest.mark.parametrize("only_strength", [False, True])
def test_a_search_of_the_strength_alone_may_be_a_benchmarks_full_one(only_strength, tmp_path):
    settings = {"continual": {"tuning": {"only_strength": only_strength}}}
    cifar = continual("ewc", [[99], [71, 71]], dataset="split-cifar")
    folders.write(tmp_path, *cifar, settings=settings)
    text = page_of(tmp_path, *continual("osla", [[99], [92, 92]], run={"rate_searched": True}))
    assert bool(re.search(r"71\.00 \(1\)†?‡", text)) != only_strength


def test_the_terminal_shows_a_search_until_its_method_has_run(tmp_path):
    def printed(*pieces):
        (chapter,) = read_chapters(folders.write(tmp_path, *pieces))
        tables = list(Tuning().for_terminal(chapter))[1:]
        return {line.name: line.cells[0].split()[0] for table in tables for line in table.lines}

    searches = tuning("ewc", [(1, "kl", 1, 90)]), tuning("ntk", [(1, "kl", 1, 80)])
    assert printed(*searches) == {"ewc": "90.00", "ntk": "80.00"}
    assert printed(*continual("ewc", [[99], [91, 91]])) == {"ntk": "80.00"}
    assert printed(*continual("ntk", [[99], [81, 81]])) == {}


@pytest.mark.parametrize("copy", ["subset", "unofficial"])
def test_the_command_for_a_copy_of_cifar_names_the_benchmark(copy, tmp_path):
    folders.write(
        tmp_path, *continual("ewc", [[99], [9, 9]], dataset=f"split-cifar-{copy}-0123abcd")
    )
    assert folders.study_of(tmp_path).command("continual", ["ewc"]).endswith(" split-cifar`")
