"""Raw tables and `run.json`, whole and damaged."""

import json

import folders
import pytest
from folders import fidelity, notes_of

from fsdbench.estimators import FsdError
from fsdbench.reports.build import build_report
from fsdbench.reports.folder.reading import read_manifest, read_rows


class TestReading:
    @pytest.fixture
    def table(self, tmp_path):
        return folders.write(tmp_path, fidelity("a", 2)) / "tables/fidelity.csv"

    def test_windows_line_ends_a_byte_order_mark_and_empty_rows(self, table, tmp_path):
        expected = read_rows(tmp_path, "fidelity")
        table.write_text(
            table.read_text().replace("True", "TRUE") + ",,\n", "utf-8-sig", newline="\r\n"
        )
        assert read_rows(tmp_path, "fidelity") == expected

    def test_spaces_and_capitals_in_the_header(self, table, tmp_path):
        expected = read_rows(tmp_path, "fidelity")
        table.write_text(table.read_text().replace(",", ", ").replace("seed", "Seed"))
        assert read_rows(tmp_path, "fidelity") == expected

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda content: content.replace(",", ";"), "between commas"),
            (lambda content: "", "between commas"),
            (lambda content: content.replace(",0.2\n", ",0,2\n"), "line 2 has 14 cells"),
            (lambda content: content.replace(",0.2\n", ",\n"), "line 2: estimate must be a finite"),
            (lambda content: content.replace(",0.2\n", ",nan\n"), "not 'nan'"),
            (lambda content: content[:-2], "cut short"),
            (lambda content: content + content.splitlines(True)[1], "twice"),
        ],
    )
    def test_a_damaged_table_is_refused(self, table, tmp_path, edit, message):
        table.write_text(edit(table.read_text()))
        with pytest.raises(FsdError, match=message):
            build_report(tmp_path)

    def test_lost_rows_are_noted(self, table, tmp_path):
        table.write_text("".join(table.read_text().splitlines(True)[:-1]))
        assert "does not have the rows that run.json lists for a" in notes_of(tmp_path)[0]

    @pytest.mark.parametrize(
        ("edit", "message"),
        [
            (lambda manifest: manifest | {"format_version": 2}, "version 2.*Upgrade"),
            (lambda manifest: manifest | {"runs": {}}, "lacks the run"),
            (lambda manifest: manifest | {"pieces": [{}]}, "damaged"),
            (lambda manifest: [], "damaged"),
        ],
    )
    def test_a_damaged_or_newer_manifest_is_refused(self, table, tmp_path, edit, message):
        (tmp_path / "run.json").write_text(json.dumps(edit(read_manifest(tmp_path))))
        with pytest.raises(FsdError, match=message):
            build_report(tmp_path)

    @pytest.mark.parametrize(
        ("key", "value", "message"),
        [
            ("seed", "1", r"pieces\.0\.seed is not valid\. Input should be a valid integer"),
            ("status", "lost", "'done', 'skipped' or 'failed'"),
            ("experiment", "../notes", r"pieces\.0\.experiment is not valid"),
        ],
    )
    def test_a_wrong_field_is_named(self, table, tmp_path, key, value, message):
        manifest = read_manifest(tmp_path)
        manifest["pieces"][0][key] = value
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        with pytest.raises(FsdError, match=message):
            read_manifest(tmp_path)

    def test_unknown_keys_are_kept_through_a_later_run(self, table, tmp_path):
        manifest = read_manifest(tmp_path) | {"remark": {"old": "new"}}
        for record in (*manifest["pieces"], *manifest["runs"].values()):
            record["remark"] = [1]
        (tmp_path / "run.json").write_text(json.dumps(manifest))
        assert read_manifest(tmp_path) == manifest
        later = read_manifest(folders.write(tmp_path, fidelity("b", 2), threads=2))
        assert (later["remark"], later["pieces"][0]["remark"]) == ({"old": "new"}, [1])
