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
