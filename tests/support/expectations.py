"""Which plain form each estimator is held against."""

import factor_oracles
import layer_oracles
import oracles
import torch
from problems import NAMES, assert_same

from fsdbench.estimators import SampledEstimator, available, fit

PLAIN = {
    "exact": oracles.true_fsd,
    "coreset": oracles.true_fsd,
    "weights": lambda anchor, model, inputs, **_: oracles.step(anchor, model).square().sum() / 2,
    "ewc": oracles.ewc,
    "kfac": factor_oracles.kfac,
    "ekfac": factor_oracles.ekfac,
    "layerwise": factor_oracles.layerwise,
    "ntk": oracles.ntk,
    "laftr": layer_oracles.laftr,
}
BEYOND_CHAINS = [name for name in NAMES if not name.startswith("bgln-d")]
BEYOND_RELU = [name for name in NAMES if not name.startswith("bgln")]


def fit_small(name, anchor, data, **options):
    """`fit`, with few draws where inputs are drawn."""
    if name == "synthetic":
        return fit(name, anchor, data, **{"size": 5, "steps": 2} | options)
    drawn = name not in PLAIN and issubclass(available()[name], SampledEstimator)
    options = {"max_factor": None} | options if name == "mixture" else options
    options = {"size": 5} | options if name == "balanced" else options
    return fit(name, anchor, data, **({"samples": 5} if drawn else {}) | options)


def first_probe(summary):
    anchor, context = summary.selection.view(summary.anchor), summary.context.at(0)
    return summary.estimator.probe(summary.state, anchor, context)


def expected(summary, anchor, model, data, **distance):
    """The value of call 0. Of a sampled estimator, only the drawn inputs and masks are taken."""
    if summary.name in PLAIN:
        return PLAIN[summary.name](anchor, model, data[0], **distance)
    if summary.name.startswith("bgln-d"):
        return oracles.bgln(oracles.algorithm_2, summary.name, anchor, model, *data)
    probe = first_probe(summary)
    if probe.weights is not None:
        each = [oracles.true_fsd(anchor, model, row, **distance) for row in probe.inputs.split(1)]
        return (torch.stack(each) * probe.weights).mean()
    if probe.gates is None:
        return oracles.true_fsd(anchor, model, probe.inputs, **distance)
    masks = [gate.slope for gate in probe.gates]
    return layer_oracles.masked(anchor, model, probe.inputs, masks, **distance)


def assert_plain(name, anchor, model, data, **distance):
    """The estimator agrees with its plain form, in value and gradient."""
    summary = fit_small(name, anchor, data, **distance)
    assert_same(summary(model, draw=0), expected(summary, anchor, model, data, **distance), model)
