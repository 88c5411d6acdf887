"""scikit-learn's tables, each with a network that separates its classes almost perfectly."""

from functools import cache

import torch
from problems import mlp, moved
from sklearn import datasets
from torch import nn

from fsdbench.estimators import fit, true_fsd


@cache
def classifier(name, seed=0):
    """The anchor, its data, models near it, and their true KL."""
    inputs, labels = map(torch.tensor, getattr(datasets, f"load_{name}")(return_X_y=True))
    inputs = inputs / 16 if name == "digits" else (inputs - inputs.mean(0)) / inputs.std(0)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        anchor = mlp(inputs.shape[1], 32, int(labels.max()) + 1)
        optimizer = torch.optim.Adam(anchor.parameters(), 0.01)
        for _ in range(300):
            optimizer.zero_grad()
            nn.functional.cross_entropy(anchor(inputs), labels).backward()
            optimizer.step()
        models = [moved(anchor, scale) for scale in (0.003, 0.01, 0.03) * 4]
    truths = torch.tensor([true_fsd(anchor, model, inputs, distance="kl") for model in models])
    return anchor, (inputs, labels), models, truths


def factor_of(summary, models, truths):
    estimates = torch.tensor([summary(model, draw=0).item() for model in models])
    return (estimates / truths).log().abs().mean().exp().item()


def mean_factor(problem, estimator, **options):
    anchor, data, models, truths = problem
    return factor_of(fit(estimator, anchor, data, distance="kl", **options), models, truths)
