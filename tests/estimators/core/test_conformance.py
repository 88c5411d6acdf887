import pytest
from plugins import write_plugin
from problems import FOR_TOKENS, NAMES

from fsdbench.estimators import create, load_plugin
from fsdbench.estimators.checks.conformance import check
from fsdbench.estimators.distances import DISTANCES


def keep_distances(*names):
    for name in DISTANCES.available().keys() - names:
        del DISTANCES[name]


@pytest.mark.parametrize("name", [*NAMES, *FOR_TOKENS, "exact[samples=32]", "ntk[samples=32]"])
def test_every_estimator_conforms(name):
    """Most meet just two distances: one with a fixed Hessian, and one without."""
    if name not in ("coreset", "ewc", "kfac", "ntk"):
        keep_distances("euclidean", "kl")
    quicker = {"synthetic": {"steps": 4}, "mixture": {"tuning_steps": 2}}
    findings = check(estimator := create(name, **quicker.get(name, {})))
    assert [finding for finding in findings if finding.status == "failed"] == []
    passed = [finding for finding in findings if finding.status == "passed"]
    distances = {"euclidean"} if name.startswith("bgln-d") else DISTANCES.keys()
    assert {finding.distance for finding in passed if finding.check == "gradient"} == distances
    hides = any(finding.check.startswith("hides") for finding in passed)
    assert hides == (estimator.keeps_examples is False)


def failures(tmp_path, **code):
    load_plugin(write_plugin(tmp_path / "plugin.py", **code))
    keep_distances("euclidean")
    return {finding.check for finding in check(create("first-rows")) if finding.status == "failed"}


def test_a_sound_plugin_passes(tmp_path):
    assert failures(tmp_path) == set()


@pytest.mark.parametrize(
    ("code", "caught_by"),
    [
        ({"estimate": "value = value + 1e-6"}, "zero at the anchor"),
        ({"estimate": "value = value * 0"}, "finite"),
        ({"estimate": "value = value.sqrt()"}, "finite"),
        ({"estimate": "value = value * float('nan')"}, "finite"),
        ({"estimate": "value = (value + value.detach()) / 2"}, "gradient"),
        ({"estimate": "value = value.detach()"}, "gradient"),
        ({"estimate": "value = value * torch.rand(())"}, "same seed"),
        ({"summarize": "inputs = inputs + os.urandom(1)[0] + os.urandom(1)[0] / 256"}, "same seed"),
        ({"summarize": "inputs = torch.stack([x.mean(0) for x, _ in data])"}, "batch size"),
        ({"estimate": "model[0].weight.grad = None"}, "caller untouched"),
        ({"estimate": "model.register_forward_hook(lambda *_: None)"}, "caller untouched"),
        ({"estimate": "model.train()"}, "caller untouched"),
        ({"estimate": "model[0].bias.data += 1e-3"}, "caller untouched"),
        ({"estimate": "__import__('numpy').random.rand()"}, "caller untouched"),
        (
            {
                "preamble": "hidden = {}",
                "summarize": "hidden['scale'] = inputs.std()",
                "estimate": "value = value * hidden['scale']",
            },
            "save and load",
        ),
        ({"summarize": "raise KeyError('oops')"}, "fits"),
        ({"summarize": "return {'rows': 3}"}, "fits"),
        ({"summarize": "raise Unsupported('never')"}, "fits"),
        ({"estimate": "value = value[None]"}, "fits"),
    ],
)
def test_each_check_catches_its_fault(tmp_path, code, caught_by):
    assert caught_by in failures(tmp_path, **code)
