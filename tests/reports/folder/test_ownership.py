"""Only files that we wrote are replaced or removed, and each whole or not at all."""

import os
import stat
from itertools import count
from pathlib import Path

import pytest
from disks import files_in, size_limit

from fsdbench.estimators import FsdError
from fsdbench.reports.folder.ownership import OwnedFiles

OLD = {"figures/gone.pdf": b"/Creator (Matplotlib", "index.html": b"<title>fsdbench\nold\n"}
NEW = {"exports/added.tex": b"added", "index.html": b"<title>fsdbench\nnew\n"}


@pytest.fixture
def write(tmp_path):
    def call(contents, folder=tmp_path):
        written = OwnedFiles(folder, ".record", OLD | NEW).replace_all(contents)
        found = files_in(folder)
        assert found.pop(".record")
        return found, written.notes

    return call


def put(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def test_ours_are_replaced_or_removed_and_keep_their_permissions(write, tmp_path):
    write(OLD)
    (tmp_path / "index.html").chmod(0o640)
    assert write(NEW) == (NEW, [])
    assert stat.S_IMODE((tmp_path / "index.html").stat().st_mode) == 0o640


def test_an_edited_or_foreign_file_stays_and_ours_goes_beside_it(write, tmp_path):
    write(OLD)
    edited = {name: content + b"edited" for name, content in OLD.items()}
    mine = edited | {"exports/added.tex": b"% Needs \\usepackage", "index.new.html": b"mine"}
    put(tmp_path, mine)
    beside = {"exports/added.new.tex": b"added", "index.new2.html": NEW["index.html"]}
    for _ in range(2):
        found, notes = write(NEW)
        assert found == mine | beside
        assert len(notes) == 2
        assert "index.new2.html" in notes[1]
    put(tmp_path, OLD)  # The edits are undone.
    (tmp_path / "exports/added.tex").unlink()
    assert write(NEW) == (NEW | {"index.new.html": b"mine"}, [])


@pytest.mark.parametrize("kind", ["link", "broken link", "folder", "pipe"])
def test_what_is_no_plain_file_is_the_users(write, tmp_path, kind):
    write(OLD, out := tmp_path / "out")
    for name in OLD:
        moved = (out / name).rename(tmp_path / Path(name).name)
        if kind.endswith("link"):
            (out / name).symlink_to(moved if kind == "link" else tmp_path / "absent")
        else:
            {"folder": os.mkdir, "pipe": os.mkfifo}[kind](out / name)
    before = [(out / name).lstat() for name in OLD]
    assert write(NEW, out)[0]["index.new.html"] == NEW["index.html"]
    assert [(out / name).lstat().st_ino for name in OLD] == [found.st_ino for found in before]
    assert (tmp_path / "index.html").read_bytes() == OLD["index.html"]
    assert not (tmp_path / "absent").exists()


def test_without_a_record_what_looks_like_ours_is_copied_first(write, tmp_path):
    mine = {"exports/added.tex": b"mine", "replaced-1/index.html": b"mine"}
    put(tmp_path, OLD | mine)
    copies = {f"replaced-2/{name}": content for name, content in OLD.items()}
    found, notes = write(NEW)
    assert found == NEW | mine | copies | {"exports/added.new.tex": b"added"}
    assert "replaced-2" in notes[-1]


def test_the_record_outlives_gits_line_ends_and_conflicts(write, tmp_path):
    write(OLD)
    put(tmp_path, {n: text.replace(b"\n", b"\r\n") for n, text in files_in(tmp_path).items()})
    with (tmp_path / ".record").open("ab") as record:
        record.write(b"=======\n0123456789abcdef index.html\n>>>>>>> \xff\n")
    assert write(NEW) == (NEW, [])


def test_a_record_reaches_nothing_outside_its_folder(write, tmp_path):
    write(OLD, out := tmp_path / "out")
    record = out / ".record"
    record.write_text(record.read_text().replace("figures/", "../"))
    moved = (out / "figures/gone.pdf").rename(tmp_path / "gone.pdf")
    write(NEW, out)
    assert moved.exists()


@pytest.mark.parametrize("has_record", [True, False])
def test_wherever_the_process_is_killed_the_next_one_knows_its_files(write, tmp_path, has_record):
    last = {"index.html": b"last"}
    for steps in count():
        write(OLD, folder := tmp_path / str(steps))
        if not has_record:
            (folder / ".record").unlink()
        calls, states = count(), []

        def watched(step, calls=calls, states=states, folder=folder, steps=steps):
            def call(*arguments, **keywords):
                if next(calls) == steps:
                    states.append(files_in(folder))  # What a kill would leave, with no clean-up.
                return step(*arguments, **keywords)

            return call

        with pytest.MonkeyPatch.context() as patch:
            for name in ("replace", "unlink"):
                patch.setattr(Path, name, watched(getattr(Path, name)))
            write(NEW, folder)
        if not states:
            break
        put(killed := tmp_path / f"killed-{steps}", states[0])
        assert states[0]["index.html"] in (OLD["index.html"], NEW["index.html"])
        found, _ = write(NEW | last, killed)
        copies = {found.pop(name) for name in list(found) if name.startswith("replaced-")}
        assert found == NEW | last
        assert copies == (set() if has_record else set(OLD.values()))
    assert steps >= 5


def test_a_full_disk_changes_nothing_and_the_file_is_named(write, tmp_path):
    write(OLD)
    before = files_in(tmp_path)
    with pytest.raises(FsdError, match=r"index\.html: File too large"), size_limit(1000):
        write(NEW | {"index.html": bytes(2000)})
    assert files_in(tmp_path) == before
