"""Nothing that fewer than ten different examples decide can be read from a summary."""

import pytest
import torch
from expectations import first_probe
from plugins import write_plugin
from problems import labelled, mlp
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers_zoo import gpt2

from fsdbench.estimators import (
    Batches,
    FarOffWarning,
    Unsupported,
    create,
    fit,
    load_plugin,
)
from fsdbench.estimators.checks.conformance import _check_leaks
from fsdbench.estimators.inputs.tokens import TokenRows
from fsdbench.estimators.statistics.screening import Screened, value_range

pytestmark = pytest.mark.filterwarnings("ignore::fsdbench.estimators.FarOffWarning")

GAUSSIAN = [
    *(f"{name}[max_factor=none]" for name in ("bgln-s", "bgln-s-var", "bgln-s-cw", "mixture")),
    "synthetic[steps=5,max_factor=none]",
]


def screen(inputs, labels=None, rows=512, **options):
    data = Batches((inputs, labels), inputs.dtype, inputs.device, rows)
    parts = list(Screened(data, **options))
    return torch.cat([x for x, _ in parts]), None if labels is None else torch.cat(
        [y for _, y in parts]
    )


def likeness(rows, secret):
    return (
        torch.corrcoef(torch.cat([secret[None], rows.to(secret)]))[0, 1:].nan_to_num().abs().max()
    )


@pytest.mark.parametrize("rows", [10, 12, 20, 50, 3000])
@pytest.mark.parametrize("columns", [1, 4, 200])
def test_ordinary_data_stays_as_it_is(rows, columns):
    for _ in range(5):
        inputs = torch.randn(rows, columns) * 10 ** torch.randn(columns)
        assert torch.equal(screen(inputs)[0], inputs)


@pytest.mark.parametrize("rows", [1, 7, 512])
def test_far_rows_go_and_far_values_are_clipped_in_any_unit(rows):
    inputs = torch.randn(1000, 100) * 10 ** (2 * torch.randn(100))
    planted = inputs.clone()
    planted[0] *= 3
    planted[1, 5] = 1e30
    found = screen(planted, rows=rows)[0]
    assert torch.equal(found[1:], inputs[2:])
    assert found[0, 5] == planted[:, 5].topk(10).values[-1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["bgln-d", "bgln-s-cw", "synthetic[steps=1]"])
def test_data_is_refused_if_what_is_left_out_makes_up_much_of_the_fsd(name):
    """For a linear model, the FSD is in proportion to the inputs' mean square."""
    anchor, inputs = nn.Linear(200, 20, bias=False), torch.randn(1000, 200)
    data = inputs, torch.zeros(1000)
    inputs[0] *= 5
    fit(name, anchor, data)
    inputs[0] *= 2.5
    with pytest.warns(FarOffWarning, match=r"factor of 1\.[12]") as caught:
        fit(name, anchor, data)
    assert caught[0].filename == __file__
    inputs[0] *= 5
    with pytest.raises(Unsupported, match=r"factor of [4-6]\..*balanced.*max_factor=None"):
        fit(name, anchor, data)
    fit(name, anchor, data, max_factor=None)


def test_what_counts_is_the_fsd_and_not_the_inputs_variance():
    anchor, inputs = nn.Linear(2, 20), torch.randn(1000, 2)
    nn.init.zeros_(anchor.bias)
    inputs[0, 0] = 1000
    with pytest.raises(Unsupported, match="unusual examples"):
        fit("bgln-s", anchor, inputs)
    ignoring = nn.Sequential(nn.ConstantPad1d((-1, 1), 0), anchor)
    fit("bgln-s", ignoring, inputs)


def test_the_check_changes_no_draw():
    anchor, inputs = mlp(10, 2), torch.randn(1000, 10)
    inputs[0] *= 8
    states = [fit("synthetic", anchor, inputs, steps=1, max_factor=f).state for f in (9, None)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize("name", GAUSSIAN)
@pytest.mark.parametrize(("size", "copies"), [(2.5, 1), (1000, 1), (8, 25), (1, 200)])
def test_no_direction_or_draw_follows_one_example(name, size, copies):
    inputs, labels = torch.randn(1000, 100), torch.arange(1000) % 2
    inputs[:copies] = secret = size * torch.randn(100)
    drawn = first_probe(fit(name, mlp(100, 3), (inputs, labels), samples=4000)).inputs
    leading = torch.linalg.svd(drawn - drawn.mean(0), full_matrices=False).Vh[:3]
    assert likeness(torch.cat([leading, drawn.mean(0, True)]), secret) < 0.5
    assert likeness(drawn, secret) < 0.6
    assert likeness(drawn.var(0)[None], secret.square()) < 0.5


@pytest.mark.parametrize("name", ["bgln-d", "bgln-d-cw"])
def test_a_column_that_few_examples_use_is_no_key_to_them(name):
    inputs, labels = torch.randn(400, 30), torch.arange(400) % 2
    inputs[:, :2] = 0
    inputs[0, 0] = 1
    inputs[1:80:2, 1] = inputs[0, 1] = 1  # Usual in class 1, but not in class 0.
    covariances = fit(name, mlp(30, 3), (inputs, labels)).state["covariance"]
    assert not covariances[:, 0].any()
    assert covariances[-1, 1].any()
    assert name == "bgln-d" or not covariances[0, 1].any()


@pytest.mark.parametrize(
    ("sizes", "merged"),
    [([30, 20, 1], [31, 20]), ([30, 6, 5], [30, 11]), ([3, 30, 20, 2], [35, 20]), ([1] * 12, [12])],
)
def test_small_classes_are_merged(sizes, merged):
    labels = 7 * torch.arange(len(sizes)).repeat_interleave(torch.tensor(sizes))
    found = screen(torch.randn(len(labels), 3), labels, by_class=True)[1]
    assert found.unique(return_counts=True)[1].tolist() == merged


def test_copies_do_not_make_a_class_large():
    inputs, labels = labelled(200)
    inputs[:15], labels[:15] = inputs[0].clone(), 1
    assert len(fit("bgln-d-cw", mlp(4, 3), (inputs, labels)).state["share"]) == 3


@pytest.mark.parametrize("name", GAUSSIAN)
def test_data_that_cannot_be_hidden_is_refused(name):
    with pytest.raises(Unsupported, match=r"10 different.* of 9 "):
        fit(name, mlp(4, 3), (torch.randn(9, 4).repeat(20, 1), torch.zeros(180)))
    with pytest.raises(Unsupported, match="Use balanced"):
        fit(name, mlp(40, 3), (torch.eye(40), torch.zeros(40)))


def test_a_range_has_no_examples_value():
    inputs = torch.arange(100.0)[:, None] * torch.tensor([1, -1])
    low, high = value_range([inputs, inputs[-1:].repeat(20, 1)], per_channel=False)
    assert (low.tolist(), high.tolist()) == ([4.5, -94.5], [94.5, -4.5])


@pytest.mark.parametrize("rows", [1, 9, 29])
def test_the_header_of_few_examples_does_not_depend_on_them(rows):
    spans = [fit("ewc", mlp(5, 2), torch.randn(rows, 5).repeat(40, 1)).spans for _ in range(2)]
    assert spans[0] == spans[1]


@pytest.mark.parametrize("batch_size", [1, 512])
def test_the_header_has_no_row_and_no_trace_of_an_outlier(batch_size):
    inputs = torch.randn(200, 1).double() * torch.rand(5)
    inputs[:9] = 1e9 * torch.rand(9, 5)
    (span,) = fit("weights", mlp(5, 2), inputs, batch_size=batch_size).spans
    ends = torch.tensor([span.low, span.high], dtype=torch.float64)
    assert not torch.isin(ends, inputs).any()
    assert (ends[0] < ends[1]).all()
    assert ends.abs().max() < 3


@pytest.mark.parametrize("count", [8, 60])
def test_the_header_has_nothing_of_the_longest_texts_tail(count):
    short = torch.randint(3, 20, (count - 1, 5)).tolist()
    spans = [
        fit("weights", gpt2(), {"input_ids": [*short, [*[3] * 5, *tail]]}).spans
        for tail in torch.randint(3, 20, (2, 9)).tolist()
    ]
    assert spans[0] == spans[1]


def language_model():
    return nn.Sequential(nn.Embedding(100, 4), nn.Linear(4, 100))


@pytest.mark.parametrize("name", ["ngram", "ngram[min_count=1]", "self-sample"])
def test_the_state_does_not_depend_on_the_words_or_copies_of_a_rare_text(name):
    anchor, common = language_model(), torch.randint(1, 20, (300, 12))
    states = [
        fit(
            name, anchor, torch.cat([common, (40 + torch.randperm(60)[:12]).repeat(copies, 1)])
        ).state
        for copies in (1, 50)
    ]
    torch.testing.assert_close(*states, rtol=0, atol=0)


@pytest.mark.parametrize(("texts", "is_kept"), [(9, False), (10, True)])
def test_a_phrase_needs_ten_different_texts(texts, is_kept):
    ids, phrase = torch.randint(1, 40, (300, 12)), torch.tensor([3, 17, 29, 8])
    ids[:texts, :4] = ids[:texts, 8:] = phrase
    drawn = first_probe(fit("ngram", language_model(), ids, samples=4000)).inputs
    assert (drawn.unfold(1, 4, 1) == phrase).all(2).sum().gt(60) == is_kept


def test_rare_words_become_any_id_between_the_frequent_ones():
    ids = torch.tensor([10, 90]).repeat(200, 3)
    ids[:, 2] = torch.arange(200) % 40 + 20
    ids[:, 4] = torch.arange(200) // 5 + 20
    ids[:, 2:5:2] += 1000 * (torch.arange(2) + 1)
    summary = fit("ngram", nn.Sequential(nn.Embedding(3000, 2), nn.Linear(2, 2)), ids, samples=2000)
    drawn = first_probe(summary).inputs
    assert summary.state["ids"].tolist() == [-1, 10, 90]
    assert drawn.unique().tolist() == list(range(10, 91))


def test_a_length_needs_ten_texts():
    texts = [torch.randint(3, 9, (n,)).tolist() for n in [5] * 40 + [7] * 20 + [12]]
    summary = fit("ngram", gpt2(), {"input_ids": texts})
    layout = TokenRows.of(summary.selection.view(summary.anchor))
    assert layout.read(first_probe(summary).inputs)[1].sum(1).unique().tolist() == [5, 7]
    assert not summary.state["pattern"][:, 1, 7:].any()


def test_a_shuffled_loader_loses_its_outlier_in_every_pass():
    inputs = torch.randn(500, 20)
    inputs[3] *= 100
    loader = DataLoader(TensorDataset(inputs), 32, shuffle=True)
    expected = torch.cat([inputs[:3], inputs[4:]]).double().var(0, correction=0)
    summary = fit("bgln-d-var", mlp(20, 2), loader, max_factor=None)
    torch.testing.assert_close(summary.state["variance"][0], expected)


STORED = {
    "a range": ("inputs = torch.stack([every.amin(0), every.amax(0)])", "an outlier"),
    "a direction": (
        "inputs = torch.linalg.svd(every.flatten(1), False).Vh[:2].reshape(2, *every.shape[1:])",
        "an outlier",
    ),
    "class means": (
        "inputs = torch.stack([every[labels == k].mean(0) for k in labels.unique()])",
        "a class of one",
    ),
    "screened class means": (
        "every, labels = map(torch.cat, zip(*screen(data, anchor, context, by_class=True)));"
        "inputs = torch.stack([every[labels == k].mean(0) for k in labels.unique()])",
        None,
    ),
    "screened ranges": (
        "every = torch.cat([x for x, _ in screen(data, anchor, context)]);"
        "inputs = torch.stack([every.amin(0), every.amax(0)])",
        None,
    ),
}
TEXTS = {
    "all words": "inputs = every.unique()[:, None].repeat(1, 12)",
    "the commonest text": (
        "rows, counts = every.unique(dim=0, return_counts=True);"
        "inputs = rows[counts.argsort()[-2:]]"
    ),
}


def failures(tmp_path, code, takes_text):
    start = (
        "every, labels = map(torch.cat, zip(*data))\n"
        f"        if every.is_floating_point() == {takes_text}: raise Unsupported('no')\n        "
    )
    preamble = (
        "import functools; from fsdbench.estimators import screened\n"
        "screen = functools.partial(screened, max_factor=None)"
    )
    load_plugin(write_plugin(tmp_path / "plugin.py", preamble=preamble, summarize=start + code))
    findings = list(_check_leaks(create("first-rows"), "euclidean"))
    assert len(findings) == 2
    return {f.check for f in findings if f.status == "failed" and "planted" in f.message}, findings


@pytest.mark.parametrize("kept", STORED)
def test_the_check_finds_a_plugins_leak(kept, tmp_path):
    code, leak = STORED[kept]
    failed, findings = failures(tmp_path, code, takes_text=False)
    assert f"hides {leak}" in failed if leak else {f.status for f in findings} == {"passed"}


@pytest.mark.parametrize("kept", TEXTS)
def test_the_check_finds_a_plugins_text(kept, tmp_path):
    assert "hides a repeated text" in failures(tmp_path, TEXTS[kept], takes_text=True)[0]


@pytest.mark.parametrize("name", ["ewc[probes=1]", "kfac[probes=1]", "layerwise"])
def test_exact_curvature_shows_examples_and_so_claims_nothing(name):
    assert create(name).keeps_examples is None
    assert "failed" in {finding.status for finding in _check_leaks(create(name), "euclidean")}
