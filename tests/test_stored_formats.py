"""What earlier releases wrote must open. Never regenerate these files."""

import copy
import json
from pathlib import Path

import pytest
from problems import mlp

from fsdbench.estimators import load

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
    tolerance = 0.05 if name.startswith("bgln-s") else 1e-9
    assert summary(model).item() == pytest.approx(VALUES[name], rel=tolerance)
