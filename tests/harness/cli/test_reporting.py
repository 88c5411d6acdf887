"""The commands that make one figure or table for a paper."""

import shlex

import folders


def test_the_command_that_an_error_names_gives_the_results(command, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("fsdbench.reports.build.draw", lambda *_: None)
    piece = folders.fidelity("ewc", 2, dataset="permuted-mnist-5k", source="v1")
    folder = folders.write(tmp_path / "my results", piece)
    drawing = ["figure", "factor-bytes", folder, "--estimators", "coreset[size=10|20]"]
    drawing += ["--out", tmp_path / "sizes.png"]
    refused = command(*drawing)
    assert "no results of coreset[size=10], coreset[size=20] for" in refused.err
    _, *words = shlex.split(refused.err.split("`")[1])
    assert command(*words, "--jobs", 1).status == 0
    assert (refused.status, command(*drawing).status) == (2, 0)


def test_a_table_is_printed_or_written_but_replaces_no_file(command, tmp_path):
    pieces = [folders.fidelity(label, factor) for label, factor in (("a", 2), ("b", 3), ("c", 1))]
    words = ["table", "fidelity", folders.write(tmp_path, *pieces), "--estimators", "a,b"]
    words += ["--name", "a=Ours", "--columns", "factor,seeds", "--bold", "--bare"]
    assert r"Ours & \textbf{\boldmath 2.00} & 1 " in command(*words).out
    out = tmp_path / "mine.md"
    assert command(*words, "--out", out).status == 0
    assert out.read_text().splitlines()[2:] == ["| Ours | **2.00** | 1 |", "| b | 3.00 | 1 |"]
    out.write_text("edited")
    assert (command(*words, "--out", out).status, out.read_text()) == (2, "edited")
    assert ".tex or .md" in command(*words, "--out", tmp_path / "mine.csv").err
