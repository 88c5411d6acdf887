from collections import Counter

import pytest
import torch
from problems import NAMES, assert_same, labelled, mlp, moved
from safetensors.torch import load_file, save_file
from torch import nn

from fsdbench.estimators import (
    FsdError,
    Summary,
    Unsupported,
    estimate_together,
    fit,
    load,
    self_influence,
    total_nbytes,
    true_fsd,
)
from fsdbench.estimators.basics.archive import read_archive, write_archive


@pytest.fixture
def anchor():
    return mlp(4, 5, 3)


# 43 parameters, 4 inputs, 5 gates, 3 classes, 60 rows; BGLN keeps a share per group as well.
@pytest.mark.parametrize(
    ("name", "numbers"),
    [
        ("weights", 0),
        ("ewc", 43),
        ("kfac", 5**2 + 5**2 + 6**2 + 3**2),
        ("exact", 60 * 4),
        ("ntk[size=10]", 10 * 4),
        ("bgln-d", 1 + 5 + 4 + 16),
        ("bgln-s-var", 1 + 5 + 4 + 4),
        ("bgln-s-cw", 3 * (1 + 5 + 4 + 16)),
        ("bgln-s-coreset[size=10]", 1 + 5 + 10 * 4),
    ],
)
def test_bytes_are_what_the_file_holds(anchor, name, numbers, tmp_path):
    summary = fit(name, anchor, labelled())
    summary(anchor)
    summary.save(tmp_path / "s")
    assert (summary.anchor_nbytes, summary.nbytes) == (8 * 43, 8 * (43 + numbers))
    assert sum(tensor.nbytes for tensor in load_file(tmp_path / "s").values()) == summary.nbytes


@pytest.mark.parametrize("reuse", [1, 3, 16, 20])
def test_each_probe_serves_reuse_calls_and_never_two_in_a_row(anchor, reuse):
    model, summary = moved(anchor), fit("bgln-s", anchor, labelled(), reuse=reuse)
    values = [summary(model).item() for _ in range(summary.estimator.cycle)]
    held = summary.working_nbytes
    values += [summary(model).item() for _ in range(summary.estimator.cycle)]
    assert set(Counter(values).values()) == {reuse}
    assert all(values[k] != values[k - 1] for k in range(1, len(values)))
    assert summary.working_nbytes == held > 0


def test_draw_repeats_a_call_without_advancing(anchor):
    model, data = moved(anchor), labelled()
    summary = fit("bgln-s", anchor, data)
    ahead = summary(model, draw=1)
    assert summary.calls == 0
    assert summary(model) != ahead == summary(model)
    assert fit("bgln-s", anchor, data, seed=1)(model, draw=1) != ahead
    with pytest.raises(FsdError, match="draw"):
        summary(model, draw=-1)


@pytest.mark.parametrize("name", NAMES)
def test_the_anchor_may_go_on_training(anchor, name):
    data, model = labelled(), moved(anchor)
    summary = fit(name, anchor, data)
    expected = summary(model, draw=0)
    anchor.load_state_dict(model.state_dict())
    data[0].zero_()
    assert summary(anchor, draw=0) == expected > 0


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
@pytest.mark.parametrize("name", NAMES)
def test_the_callers_modes_leave_no_trace(anchor, name, mode):
    anchor, data = anchor.float(), labelled()
    model = moved(anchor)
    with mode():
        summary = fit(name, anchor, data)
        inside = summary(model, draw=0).item()
    assert inside == pytest.approx(summary(model, draw=0).item())
    assert_same(summary(model), fit(name, anchor, data)(model), model)


@pytest.mark.parametrize("name", NAMES)
def test_to_moves_state_and_caches_and_keeps_the_draws(anchor, name):
    model, summary = moved(anchor), fit(name, anchor, labelled())
    expected, before = summary(model, draw=0).item(), summary.nbytes
    kept = [*summary.state.values(), *anchor.parameters()]
    doubles = sum(tensor.nbytes for tensor in kept if tensor.dtype == torch.float64)
    if name in ("balanced", "coreset", "exact", "mixture", "synthetic"):
        assert summary(model.float(), draw=0).item() == pytest.approx(expected, rel=1e-3)
    else:
        with pytest.raises(FsdError, match=r"summary\.to"):
            summary(model.float())
    assert summary.to(torch.float32) is summary
    assert summary(model, draw=0).dtype == torch.float32
    assert summary(model, draw=0).item() == pytest.approx(expected, rel=1e-3)
    assert summary.nbytes == before - doubles // 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("name", NAMES)
def test_to_a_gpu(anchor, name):
    model, summary = moved(anchor), fit(name, anchor, labelled())
    expected = sum(summary(model).item() for _ in range(16))
    summary.to("cuda"), model.cuda()
    assert sum(summary(model).item() for _ in range(16)) == pytest.approx(expected, rel=0.2)


@pytest.mark.parametrize("name", NAMES)
def test_many_models_under_vmap(anchor, name):
    summary, models = fit(name, anchor, labelled()), [moved(anchor), moved(anchor)]

    class Penalty(nn.Module):
        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self):
            return summary(self.model, draw=0)

    stacked = torch.func.stack_module_state([Penalty(model) for model in models])[0]
    both = torch.func.grad_and_value(lambda p: torch.func.functional_call(Penalty(anchor), p, ()))
    gradients, values = torch.vmap(both, randomness="same")(stacked)
    for index, model in enumerate(models):
        (expected := summary(model, draw=0)).backward()
        torch.testing.assert_close(values[index], expected)
        torch.testing.assert_close(gradients["model.0.weight"][index], model[0].weight.grad)


def test_batch_norm_is_evaluated_in_eval_mode_and_modes_survive_an_error():
    anchor = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).double()
    model, (inputs, _) = moved(anchor), labelled()
    model[0].eval()
    summary = fit("exact", anchor, inputs)
    found = [summary(model).item(), true_fsd(anchor, model, inputs)]
    hook = model[2].register_forward_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        summary(model)
    hook.remove()
    assert [module.training for module in model] == [False, True, True]
    assert model[1].num_batches_tracked == anchor[1].num_batches_tracked == 0
    expected = (model.eval()(inputs) - anchor.eval()(inputs)).square().sum(1).mean().item() / 2
    assert found == pytest.approx([expected] * 2)


@pytest.mark.parametrize(
    ("other", "message"),
    [(mlp(4, 6, 3), r"'0.weight' has shape \(6, 4\)"), (mlp(4, 5, 3, 3), "'4.weight'"), (3, "int")],
)
def test_a_different_model_is_named(anchor, other, message):
    with pytest.raises(FsdError, match=message):
        fit("weights", anchor, labelled())(other)
    with pytest.raises(FsdError, match=r"the model's have shape \(60, 2\)"):
        true_fsd(anchor, mlp(4, 5, 2), labelled())


def test_a_diverged_anchor_is_named(anchor):
    anchor[2].bias.data[0] = float("nan")
    with pytest.raises(FsdError, match=r"'2\.bias' holds NaN"):
        fit("coreset", anchor, labelled())


class TestFiles:
    @pytest.fixture
    def path(self, anchor, tmp_path):
        summary = fit("bgln-s", anchor, labelled(), distance="kl", temperature=2, seed=5, samples=9)
        summary(anchor)
        summary.save(tmp_path / "new" / "task.safetensors")
        return tmp_path / "new" / "task.safetensors"

    def test_settings_and_anchor_come_from_the_file_and_dtype_from_the_model(self, anchor, path):
        fresh = mlp(4, 5, 3).float()
        weights = fresh[0].weight.clone()
        summary = load(path, fresh)
        assert (summary.seed, summary.calls, summary.count) == (5, 1, 60)
        assert (summary.options["samples"], summary.distance.temperature) == (9, 2)
        assert summary(anchor.float()) == 0 < summary(fresh)
        assert torch.equal(fresh[0].weight, weights)

    @pytest.mark.parametrize(
        "damage",
        [
            lambda content: content[:-9],
            lambda content: b"",
            lambda content: content[:-1] + bytes([content[-1] ^ 1]),
            lambda content: content.replace(b'seed\\": 5', b'seed\\": 6'),
        ],
    )
    def test_damage_is_noticed(self, anchor, path, damage):
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(FsdError, match=r"task\.safetensors is damaged"):
            load(path, anchor)

    def test_other_files(self, anchor, path):
        tensors, header = read_archive(path)
        write_archive(path, tensors, header | {"format_version": 4})
        with pytest.raises(FsdError, match="version 4"):
            load(path, anchor)
        save_file(anchor.state_dict(), path)
        with pytest.raises(FsdError, match="did not write it"):
            load(path, anchor)
        with pytest.raises(FsdError, match="no file"):
            load(path.parent / "absent", anchor)

    @pytest.mark.parametrize(
        ("key", "value"),
        [("count", -1), ("dtype", "save"), ("options", [1]), ("selection", {"parts": [{}]})],
    )
    def test_a_wrong_header_names_its_field(self, anchor, path, key, value):
        tensors, header = read_archive(path)
        write_archive(path, tensors, header | {key: value})
        with pytest.raises(FsdError, match=f"damaged at '{key}'"):
            load(path, anchor)

    def test_another_architecture_is_refused_even_with_equal_shapes(self, path):
        with pytest.raises(FsdError, match=r"'0\.bias' has shape \(6,\) in the model"):
            load(path, mlp(4, 6, 3))
        with pytest.raises(FsdError, match="architecture"):
            load(path, mlp(4, 5, 3, activation=nn.Tanh))

    def test_a_failed_save_keeps_the_old_file(self, anchor, path, monkeypatch):
        def full_disk(_):
            raise OSError(28, "No space left on device")

        monkeypatch.setattr("os.fsync", full_disk)
        with pytest.raises(FsdError, match="No space left"):
            fit("ewc", anchor, labelled()).save(path)
        assert load(path, anchor).name == "bgln-s"
        assert list(path.parent.iterdir()) == [path]


class TestSeveralTasks:
    def test_sampled_summaries_share_forward_passes(self, anchor):
        names = ["bgln-s", "ewc", "coreset", "laftr", "bgln-s-cw[samples=7]", "exact"]
        summaries, model = [fit(name, moved(anchor), labelled()) for name in names], moved(anchor)
        passes = []
        model.register_forward_hook(lambda _, inputs, __: passes.append(len(inputs[0])))
        weights = torch.arange(1.0, 7)
        found = (weights * estimate_together(summaries, model)).sum()
        # A new model is checked on a few rows. Then one pass has gates, and one has none.
        assert [rows for rows in passes if rows > 4] == [128 + 60 + 7, 60 + 60]
        assert [summary.calls for summary in summaries] == [1] * 6
        alone = torch.stack([summary(model, draw=0) for summary in summaries])
        assert_same(found, (weights * alone).sum(), model)

    @pytest.mark.parametrize("name", ["weights", "coreset", "ntk", "laftr"])
    def test_inputs_move_to_a_newer_anchor(self, anchor, name):
        newer, model, data = moved(anchor), moved(anchor), labelled()
        summary = fit(name, anchor, data).with_anchor(newer)
        assert_same(summary(model), fit(name, newer, data)(model), model)

    def test_gate_rates_do_not(self, anchor):
        with pytest.raises(Unsupported, match="fitted again"):
            fit("bgln-s-coreset", anchor, labelled()).with_anchor(moved(anchor))

    def test_a_shared_anchor_counts_once(self, anchor):
        summaries = [fit("coreset", a, labelled(10)) for a in (anchor, anchor, moved(anchor))]
        assert total_nbytes(summaries) == 8 * (2 * 43 + 3 * 40)


def test_a_summary_from_a_state_alone_estimates_but_has_no_count():
    fitted = fit("kfac", mlp(4, 5, 3), labelled())
    rebuilt = Summary(fitted.estimator, fitted.state, fitted.anchor, fitted.distance)
    model = moved(fitted.anchor)
    assert rebuilt(model) == fitted(model) > 0
    with pytest.raises(FsdError, match="size of the training set"):
        self_influence(rebuilt, (torch.randn(2, 4), torch.randn(2, 3)))
