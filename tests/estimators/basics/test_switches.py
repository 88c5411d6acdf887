"""torch's switches for the precision of float32 products."""

import pytest
import torch

from fsdbench.estimators.basics.precision import full_precision
from fsdbench.harness.engine.worker import fixed_conditions
from fsdbench.harness.models.factories import ModelFactory

SETTINGS = [
    "torch.backends.fp32_precision = 'tf32'",
    "torch.backends.fp32_precision = 'ieee'",
    "torch.backends.cudnn.conv.fp32_precision = 'ieee'",
    "torch.backends.cudnn.fp32_precision = 'tf32'",
    "torch.backends.cuda.matmul.fp32_precision = 'tf32'",
    "torch.backends.mkldnn.matmul.fp32_precision = 'bf16'",
    "torch.backends.mkldnn.conv.fp32_precision = 'bf16'",
    "torch.set_float32_matmul_precision('medium')",
    "torch.backends.cuda.matmul.allow_tf32 = True",
    "torch.backends.cudnn.allow_tf32 = True",
]


def switches():
    cudnn, mkldnn = torch.backends.cudnn, torch.backends.mkldnn
    owners = [torch.backends, torch.backends.cuda.matmul, cudnn, cudnn.conv, cudnn.rnn]
    found = [o.fp32_precision for o in (*owners, mkldnn.matmul, mkldnn.conv, mkldnn.rnn)]
    for read in (torch.get_float32_matmul_precision, lambda: cudnn.allow_tf32):
        try:
            found.append(read())
        except RuntimeError:
            found.append("mixed")
    return found


@pytest.fixture(autouse=True)
def _restored():
    before = switches()
    with full_precision():
        yield
    assert switches() == before


@pytest.mark.parametrize("conditions", [full_precision, fixed_conditions])
@pytest.mark.parametrize("setting", SETTINGS)
def test_a_setting_is_off_within_and_back_afterwards(setting, conditions):
    exec(setting)
    before = switches()
    with conditions():
        assert set(switches()) <= {"none", "ieee", "highest", False}
        exec(SETTINGS[0])
        exec(SETTINGS[4])
    assert switches() == before


@pytest.mark.parametrize("setting", SETTINGS)
def test_what_a_model_file_sets_does_not_outlast_it(setting, tmp_path):
    source = f"import torch\n{setting}\ndef net():\n    {setting}\n    return torch.nn.Linear(2, 2)"
    (tmp_path / "model.py").write_text(source)
    before = switches()
    ModelFactory.parse(f"{tmp_path}/model.py:net").build()
    assert switches() == before
