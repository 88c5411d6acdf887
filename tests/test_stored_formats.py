"""What earlier releases wrote must open. Never regenerate these files."""

import copy
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
from architectures import build
from digits import ROOT
from disks import files_in
from problems import mlp
from safetensors.torch import load_file
from torch import nn
from zoo import Packed

from fsdbench.estimators import Penalty, load
from fsdbench.reports.build import build_report
from fsdbench.reports.core.scoring import read_chapters
from fsdbench.reports.folder.ownership import REPORT_RECORD, OwnedFiles
from fsdbench.reports.folder.reading import table_names

SUMMARIES = Path(__file__).parent / "fixtures" / "summaries-v1"
VALUES = json.loads((SUMMARIES / "values.json").read_text())


@pytest.mark.parametrize("name", VALUES)
def test_a_version_1_summary_gives_its_value(name):
    summary = load(SUMMARIES / f"{name}.safetensors", mlp(4, 5, 3))
    model = copy.deepcopy(summary.anchor)
    for parameter in model.parameters():
        parameter.data += 0.1
    assert (summary.name, summary.count) == (name, 20)
    # Sampled values are from 20,000 draws, which another torch may make differently.
    tolerance = 0.05 if name.startswith(("bgln-s", "mixture")) else 1e-9
    assert summary(model).item() == pytest.approx(VALUES[name], rel=tolerance)


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", ["ewc", "mixture", "coreset"])
def test_a_version_2_summary_gives_its_value(name):
    """The mixture has quantiles, and the coreset has ids and lengths."""
    folder = SUMMARIES.with_name("summaries-v2")
    network = Packed(True, True).double() if name == "coreset" else mlp(4, 5, 3, activation=nn.Tanh)
    summary = load(folder / f"{name}.safetensors", network)
    model = copy.deepcopy(summary.anchor)
    for parameter in model.parameters():
        parameter.data += 0.1
    expected = json.loads((folder / "values.json").read_text())[name]
    assert summary(model).item() == pytest.approx(expected, rel=0.05 if name == "mixture" else 1e-9)


DRAWING = json.loads((SUMMARIES.with_name("summaries-drawn") / "values.json").read_text())


@pytest.mark.parametrize("name", DRAWING)
def test_a_summary_of_each_version_of_a_method_gives_its_value(name):
    """A name ends in the method's version. The values are under `kl`, from 20,000 draws."""
    layers = nn.Embedding(12, 4), nn.Tanh(), nn.Linear(4, 12)
    is_text = name.startswith(("ngram", "self-sample"))
    network = nn.Sequential(*layers) if is_text else mlp(4, 5, 3).float()
    summary = load(SUMMARIES.with_name("summaries-drawn") / f"{name}.safetensors", network)
    model = copy.deepcopy(summary.anchor)
    for parameter in model.parameters():
        parameter.data *= 1.2
    assert summary(model).item() == pytest.approx(DRAWING[name], rel=0.02)


def test_a_version_1_result_folder_opens_whole(tmp_path):
    folder = shutil.copytree(SUMMARIES.parent / "results-v1", tmp_path / "results")
    build_report(folder)
    (chapter,) = read_chapters(folder)
    (study,) = chapter.studies
    assert set(study.scores) == {"fidelity", "minimization", "cost", "leaderboard"}
    assert {path.stem for path in folder.glob("figures/*")} >= {"figure-3a", "figure-3b", "cost"}
    for name, table in study.tables.items():
        assert len(table) == len(pd.read_csv(folder / f"tables/{name}.csv")) > 0
    assert not [note for note in chapter.notes if "run.json" in note.text]


def test_a_result_folder_with_several_fits_opens_whole():
    (chapter,) = read_chapters(SUMMARIES.parent / "results-fits")
    (study,) = chapter.studies
    scores = study.scores["fidelity"].set_index("name")
    assert dict(scores["fits"]) == {"coreset": 3, "weights": 1}
    assert dict(scores["nbytes"]) == {"coreset": 200 * 784 + 4 * 256, "weights": 0}
    assert scores["gradient_cosine"].between(0, 1).all()
    assert not chapter.notes


def test_a_report_without_a_record_is_redrawn_and_nothing_in_it_is_lost(tmp_path):
    for name in ("results-v1", "report-v1"):
        shutil.copytree(SUMMARIES.parent / name, tmp_path, dirs_exist_ok=True)
    mine = ["figures/figure-3a--edited.pdf", "exports/table-1.tex"]
    shutil.copy(tmp_path / "figures/figure-3a.pdf", tmp_path / mine[0])
    shutil.copy(tmp_path / "exports/cost.tex", tmp_path / mine[1])
    with (tmp_path / "exports/fidelity.tex").open("a") as file:
        file.write("% An edit.")
    before = files_in(tmp_path)
    assert build_report(tmp_path).page == tmp_path / "index.html"
    after = files_in(tmp_path)
    assert all(after[name] == before[name] for name in mine)
    assert all(
        old in (after[name], after.get(f"replaced-1/{name}")) for name, old in before.items()
    )
    assert b"An edit" not in after["exports/fidelity.tex"]
    assert not [name for name in after if ".new" in name]


def test_the_published_report_is_as_its_record_says():
    published = ROOT / "docs/results"
    raw = {"run.json", REPORT_RECORD, *(f"tables/{name}.csv" for name in table_names(published))}
    drawn = {name for name in files_in(published) if not name.startswith(".cache/")} - raw
    assert set(OwnedFiles(published, REPORT_RECORD).recorded()) == drawn


def test_the_published_scores_follow_from_the_published_measurements(tmp_path, monkeypatch):
    monkeypatch.setattr("fsdbench.reports.build.draw", lambda *_: None)
    published = ROOT / "docs/results"
    folder = shutil.copytree(published, tmp_path / "results")
    build_report(folder)
    derived = [path.name for path in (folder / "tables").glob("*_scores.csv")]
    assert sorted(derived) == sorted(path.name for path in published.glob("tables/*_scores.csv"))
    assert len(derived) >= 8
    for table in [*derived, "leaderboard.csv", "claims.csv"]:
        found, expected = (pd.read_csv(at / "tables" / table) for at in (folder, published))
        pd.testing.assert_frame_equal(found[expected.columns], expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("version", "value"), [(1, 0.0017306816411792702), (2, 0.3491914090901676)]
)
def test_a_saved_penalty_gives_its_value(version, value):
    """The first has a masked summary, and the second has one pool for two summaries."""
    penalty = Penalty()
    penalty.load_state_dict(load_file(SUMMARIES.with_name(f"penalty-v{version}.safetensors")))
    penalty(mlp(4, 5, 3))
    model = copy.deepcopy(penalty.summaries[0].anchor)
    for parameter in model.parameters():
        parameter.data += 0.1
    assert penalty(model).item() == pytest.approx(value, rel=1e-9)
    assert penalty.samples == {1: None, 2: 12}[version]


def test_a_saved_penalty_goes_on_adapting_to_its_target():
    penalty = Penalty()
    penalty.load_state_dict(load_file(SUMMARIES.with_name("penalty-v3.safetensors")))
    with torch.no_grad():
        penalty(mlp(4, 5, 3))
    model = copy.deepcopy(penalty.summaries[0].anchor).requires_grad_()
    for parameter in model.parameters():
        parameter.data += 0.1
    assert [penalty(model).item() for _ in range(2)] == pytest.approx(
        [0.06624027148656433, 0.0776199866660859], rel=1e-9
    )


@pytest.mark.parametrize("name", ["convbert", "bert answers", "wav2vec2"])
def test_a_version_3_summary_gives_its_value(name):
    """Rows that run one by one, tokens as classes, and frames of unequal number."""
    folder = SUMMARIES.with_name("summaries-v3")
    summary = load(folder / f"{name.split()[-1]}.safetensors", build(name)[0].double())
    model = copy.deepcopy(summary.anchor)
    for parameter in model.parameters():
        parameter.data *= 1.1
    expected = json.loads((folder / "values.json").read_text())[name]
    assert summary(model).item() == pytest.approx(expected, rel=1e-6)
