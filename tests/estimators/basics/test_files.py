"""Writing one file, as `Summary.save`, `tune` and `baseline` do, and several together."""

import os
import stat

import pytest
import torch
from disks import files_in, size_limit
from problems import labelled, mlp
from safetensors.torch import save_file

from fsdbench.estimators import FsdError, fit, load
from fsdbench.estimators.basics.files import SCRATCH_PATTERN, replace_together, replacing


@pytest.fixture
def summary():
    return fit("weights", mlp(4, 5, 3), labelled())


def test_a_full_disk_keeps_the_earlier_file(summary, tmp_path):
    summary.save(tmp_path / "task")
    before = files_in(tmp_path)
    with pytest.raises(FsdError, match="task: File too large"), size_limit(100):
        summary.save(tmp_path / "task")
    assert files_in(tmp_path) == before


def test_a_link_and_permissions_stay(summary, tmp_path):
    (target := tmp_path / "target").touch(0o600)
    (link := tmp_path / "link").symlink_to(target)
    summary.save(link)
    assert link.is_symlink()
    assert stat.S_IMODE(target.stat().st_mode) == 0o600
    assert load(target, summary.anchor).name == "weights"


@pytest.mark.parametrize("save", [save_file, torch.save])
def test_a_summary_replaces_a_models_weights_only_when_told_to(summary, tmp_path, save):
    save(summary.anchor.state_dict(), path := tmp_path / "model")
    before = path.read_bytes()
    with pytest.raises(FsdError, match="overwrite=True"):
        summary.save(path)
    assert path.read_bytes() == before
    summary.save(path, overwrite=True)
    for _ in range(8):  # The header's keys come in any order.
        path.write_bytes(path.read_bytes()[:-9])
        summary.save(path)
    assert load(path, summary.anchor).name == "weights"


@pytest.mark.parametrize("name", ["pipe", "folder", "file/task", "loop"])
def test_what_cannot_be_a_file_is_refused(summary, tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    with pytest.raises(FsdError, match=f"Cannot write .*{name}"):
        summary.save(tmp_path / name)
    assert files_in(tmp_path) == {"file": b""}


def test_together_a_link_is_replaced_and_its_target_is_untouched(tmp_path):
    (target := tmp_path / "target").write_bytes(b"theirs")
    (link := tmp_path / "link").symlink_to(target)
    replace_together([(link, b"ours")])
    assert files_in(tmp_path) == {"target": b"theirs", "link": b"ours"}


def test_together_only_the_leftovers_of_the_same_files_are_removed(tmp_path):
    longest, leftovers = "a" * 255, []
    for name in (longest, "other"):
        with replacing(tmp_path / name) as scratch:
            scratch.touch()
        scratch.touch()  # As if the process had been killed.
        leftovers.append(scratch)
    replace_together([(tmp_path / longest, b"new")])
    assert list(tmp_path.glob(SCRATCH_PATTERN)) == leftovers[1:]
