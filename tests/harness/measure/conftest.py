import json

import pytest


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def drift_command(command, capfd):
    def call(*words):
        capfd.readouterr()
        done = command("drift", *words, "--json")
        assert done.status == 0, done.err
        return json.loads(done.out)

    return call
