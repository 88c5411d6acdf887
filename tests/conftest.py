import gc
import sys

import pytest
import torch
from hypothesis import settings

import fsdbench.harness.cli.listing  # noqa: F401  It imports every registry.
from fsdbench.estimators.basics import plugins
from fsdbench.estimators.basics.registry import REGISTRIES

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collectstart():
    """Parameters that are drawn as a file is imported are the same in every process."""
    torch.manual_seed(0)


def pytest_collection_finish():
    """The collector would otherwise walk over all of torch and transformers, again and again."""
    gc.freeze()


@pytest.fixture(autouse=True)
def _isolated():
    """Every test starts from one seed, and takes its plugins and accelerate's settings with it."""
    plugins.broken_plugins()
    before = [(table, dict(table)) for table in REGISTRIES]
    torch.manual_seed(0)
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)
    plugins._loaded_sources.clear()
    if accelerate := sys.modules.get("accelerate.state"):
        accelerate.AcceleratorState._reset_state(True)
