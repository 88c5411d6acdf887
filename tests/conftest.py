import pytest
import torch
from hypothesis import settings

from fsdbench.datasets import DATASETS
from fsdbench.estimators import available
from fsdbench.estimators.registry import REGISTERED
from fsdbench.harness.architectures import NETWORKS

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)


def pytest_collectstart():
    """Parameters that are drawn as a file is imported are the same in every process."""
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _isolated():
    """Every test starts from one seed, and takes its plugins away with it."""
    from fsdbench.estimators import discovery

    available()
    before = [(table, dict(table)) for table in (REGISTERED, DATASETS, NETWORKS)]
    torch.manual_seed(0)
    yield
    for table, entries in before:
        table.clear()
        table.update(entries)
    discovery._loaded_sources.clear()
