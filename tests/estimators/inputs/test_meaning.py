"""What outputs are taken for: their distance, their axis of classes, and the classes' order."""

import copy
from dataclasses import dataclass

import pytest
import torch
import transformers as T
from problems import mlp, moved
from torch import nn
from transformers_zoo import bert, gpt2, padded, sentences
from zoo import Apply

from fsdbench.estimators import Estimator, FsdError, drift, fit, load, register, true_fsd

ROWS = sentences()


def kl(old, new, axis):
    p, q = old.log_softmax(axis), new.log_softmax(axis)
    return (p.exp() * (p - q)).sum().item() / len(old)


@pytest.mark.parametrize(
    ("make", "options", "expected"),
    [
        (gpt2, {}, ("kl", "position")),
        (gpt2, {"layer": "ln_f"}, ("euclidean", "position")),
        (bert, {}, ("kl", "example")),
        (lambda: bert(num_labels=1), {}, ("euclidean", "example")),
        (lambda: bert(problem_type="regression"), {}, ("euclidean", "example")),
        (lambda: bert(problem_type="multi_label_classification"), {}, ("bernoulli-kl", "example")),
        (lambda: bert(T.BertForTokenClassification), {}, ("kl", "position")),
        (lambda: nn.Embedding(31, 31), {}, ("euclidean", "example")),
    ],
)
def test_a_model_says_what_it_is(make, options, expected):
    model = moved(anchor := make(), 0.05)
    found = drift(anchor, model, padded(ROWS), **options)
    assert (found.distance, found.per) == expected
    summary = fit("exact", anchor, padded(ROWS), **options)
    assert summary(model).item() == pytest.approx(found.mean, rel=1e-4)


def test_several_labels_are_read_from_the_model_or_from_any_batch():
    anchor, data = bert(num_labels=3), padded(ROWS) | {"labels": torch.eye(3).repeat(3, 1)}
    assert drift(anchor, anchor, data).distance == "bernoulli-kl"
    with pytest.raises(FsdError, match="'bernoulli-kl'"):
        true_fsd(
            *[bert(problem_type="multi_label_classification")] * 2, padded(ROWS), distance="kl"
        )
    labels = torch.eye(3).repeat(300, 1)
    labels[-1] = 1
    loader = torch.utils.data.DataLoader(list(zip(torch.randn(900, 4), labels, strict=True)), 50)
    with pytest.raises(FsdError, match="'bernoulli-kl'"):
        fit("coreset", mlp(4, 3), loader, distance="kl")


NETWORKS = {
    "convolution": (lambda: [nn.Conv1d(4, 4, 1)], 1),
    "transposed": (lambda: [nn.ConvTranspose1d(4, 3, 1)], 1),
    "enlarged": (lambda: [nn.Conv1d(4, 8, 3, padding=1), nn.Upsample(scale_factor=2)], 1),
    "log-probabilities": (lambda: [nn.Conv1d(4, 4, 1), nn.LogSoftmax(1)], 1),
    "linear": (lambda: [nn.Linear(4, 4)], -1),
    "linear, then turned": (lambda: [nn.Linear(4, 4), Apply(lambda z: z.mT)], 1),
    "convolution, then turned": (lambda: [nn.Conv1d(4, 4, 1), Apply(lambda z: z.mT)], -1),
    "normalized": (lambda: [nn.Linear(4, 6), nn.LayerNorm(6)], -1),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_the_last_layer_shows_the_class_axis(name):
    (layers, axis), x = NETWORKS[name], torch.randn(5, 4, 4).double()
    model = moved(anchor := nn.Sequential(*layers()).double())
    expected = pytest.approx(kl(anchor(x), model(x), axis))
    assert true_fsd(anchor, model, x, distance="kl") == expected
    assert fit("exact", anchor, x, distance="kl")(model).item() == expected


def test_labels_show_it_where_no_layer_does_and_otherwise_it_must_be_named():
    anchor = nn.Sequential(nn.Linear(4, 15), nn.Unflatten(1, (3, 5))).double()
    model, x = moved(anchor), torch.randn(6, 4).double()
    with pytest.raises(FsdError, match="class_axis"):
        true_fsd(anchor, model, x, distance="kl")
    for axis, places in ((1, 5), (-1, 3)):
        expected = pytest.approx(kl(anchor(x), model(x), axis))
        assert true_fsd(anchor, model, x, distance="kl", class_axis=axis) == expected
        assert (
            true_fsd(anchor, model, (x, torch.randint(3, (6, places))), distance="kl") == expected
        )


def test_the_top_class_of_a_segmentation_is_along_its_channels():
    model, x = moved(anchor := nn.Conv2d(3, 4, 1), 0.5), torch.randn(5, 3, 6, 6)
    same = anchor(x).argmax(1) == model(x).argmax(1)
    assert drift(anchor, model, x).agreement == pytest.approx(same.double().mean().item())


@pytest.mark.parametrize("distance", ["kl", "bernoulli-kl", "probability"])
def test_probabilities_are_refused_and_small_logits_are_not(distance):
    logits, x = nn.Linear(4, 3), torch.randn(8, 4)
    logits.weight.data *= 0.01
    logits.bias.data.fill_(0.5)
    squashed = nn.Sequential(logits, nn.Sigmoid())
    with pytest.raises(FsdError, match="anchor's outputs are probabilities"):
        fit("coreset", squashed, x, distance=distance)
    with pytest.raises(FsdError, match="model's outputs are probabilities"):
        true_fsd(logits, squashed, x, distance=distance)
    model = moved(squashed)
    expected = true_fsd(logits, model[0], x, distance=distance)
    assert true_fsd(squashed, model, x, distance=distance, layer="0") == expected > 0


def test_classes_are_matched_by_name(tmp_path):
    anchor, order = bert(id2label={0: "Yes", 1: "No", 2: "Maybe"}), [2, 0, 1]
    model = copy.deepcopy(anchor)
    for parameter in model.classifier.parameters():
        parameter.data = parameter.data[order]
    model.config.id2label = {0: "maybe", 1: "yes", 2: "no"}
    fit("coreset", anchor, padded(ROWS)).save(tmp_path / "summary")
    found = [
        true_fsd(anchor, model, padded(ROWS)),
        load(tmp_path / "summary", anchor)(model).item(),
    ]
    assert found == pytest.approx([0, 0], abs=1e-9)
    with pytest.raises(FsdError):
        fit("ewc", anchor, padded(ROWS))(model)
    model.config.id2label = {0: "perhaps", 1: "yes", 2: "no"}
    with pytest.raises(FsdError, match="cannot be matched by name"):
        true_fsd(anchor, model, padded(ROWS))


def test_cosine_is_one_minus_the_cosine():
    model, x = moved(anchor := mlp(4, 6)), torch.randn(9, 4).double()
    expected = (1 - torch.cosine_similarity(anchor(x), model(x))).mean().item()
    assert true_fsd(anchor, model, x, distance="cosine") == pytest.approx(expected)
    near = moved(anchor, 1e-5, only=["0.bias"])
    truth = true_fsd(anchor, near, x, distance="cosine")
    assert fit("kfac", anchor, x, distance="cosine")(near).item() == pytest.approx(truth, rel=1e-3)


def test_an_option_that_is_named_like_an_argument_of_fit():
    @register("chunked")
    @dataclass(frozen=True)
    class Chunked(Estimator):
        batch_size: int = 32

        def summarize(self, anchor, data, context):
            return {"rows": torch.tensor(len(next(iter(data))[0]))}

        def estimate(self, state, anchor, model, context):
            return torch.zeros(())

    anchor, x = mlp(4, 3), torch.randn(20, 4)
    with pytest.raises(FsdError, match=r"'chunked\[batch_size=7\]'"):
        fit("chunked", anchor, x, batch_size=7)
    summary = fit("chunked[batch_size=7]", anchor, x, batch_size=5)
    assert (summary.options, int(summary.state["rows"])) == ({"batch_size": 7}, 5)


@pytest.mark.filterwarnings("ignore")
def test_a_network_that_hides_its_weights_shows_its_classes_by_their_number():
    anchor, x = mlp(4, 6, 3).float(), torch.randn(5, 7, 4)
    model = moved(anchor)
    expected = pytest.approx(kl(anchor(x), model(x), -1), rel=1e-4)
    assert true_fsd(torch.jit.script(anchor), model, x, distance="kl") == expected
