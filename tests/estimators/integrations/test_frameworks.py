"""`Penalty` on its own, in `Trainer`, in Lightning, and on two processes."""

import copy
import io
import os
import subprocess
import sys

import lightning
import pytest
import torch
from accelerate.state import AcceleratorState
from problems import assert_same, labelled, mlp, moved
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from transformers import TrainingArguments
from transformers_zoo import bert, gpt2, padded, sentences

from fsdbench.estimators import FsdError, Penalty, fit
from fsdbench.estimators.integrations.huggingface import PenaltyTrainer

OLD = padded(sentences())
pytestmark = pytest.mark.filterwarnings("ignore")


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def test_it_is_the_weighted_sum_and_goes_on_after_a_restore():
    model = mlp(4, 6, 3)
    summaries = [fit(name, moved(model), labelled()) for name in ("mixture", "ewc", "bgln-s")]
    penalty = Penalty(summaries[0]).add(summaries[1], 0.5).add(summaries[2], strength=3)
    alone = [summary(model, draw=0) for summary in summaries]
    assert_same(penalty(model), alone[0] + 0.5 * alone[1] + 3 * alone[2], model)
    assert not list(penalty.parameters())
    restored, again = Penalty(), Penalty()
    restored.load_state_dict(through_a_file(penalty.state_dict()))
    again.load_state_dict(restored.state_dict())
    assert restored(model).item() == again(model).item() == penalty(model).item()
    assert penalty.float()(model.float()).dtype == torch.float32
    assert Penalty()(model) == 0


def test_one_pool_deals_out_every_summarys_rows_at_its_own_weight():
    model, data = mlp(4, 6, 3), torch.randn(8, 4, dtype=torch.float64)
    kinds = [
        ("exact", "kl", 2),
        ("coreset", "kl", 2),
        ("exact", "kl", 1),
        ("exact", "euclidean", 1),
    ]
    penalty, expected = Penalty(samples=16), 0
    for name, distance, strength in [*kinds, ("ewc", "kl", 3)]:
        penalty.add(summary := fit(name, moved(model), data, distance=distance), strength)
        expected += strength * summary(model, draw=0)
    first = penalty(model)
    assert first.item() != pytest.approx(expected.item())
    restored = Penalty()
    restored.load_state_dict(through_a_file(penalty.state_dict()))
    second = penalty(model)
    assert restored(model).item() == second.item()
    assert_same((first + second) / 2, expected, model)  # Two calls of 4 rows have all 8.
    assert penalty.float()(model.float()).dtype == torch.float32


def test_one_pool_leaves_out_padding():
    model = moved(anchor := gpt2(), 0.1)
    summary = fit("exact", anchor, OLD, distance="kl", per="position")
    expected = summary(model, draw=0).item()
    assert Penalty(summary, samples=9)(model).item() == pytest.approx(expected, rel=1e-5)


def test_a_teachers_architecture_is_given_as_an_argument():
    teacher, student = mlp(4, 9, 3), mlp(4, 2, 3)
    penalty = Penalty(fit("coreset", teacher, labelled()))
    plain, told = Penalty(), Penalty(architecture=teacher)
    for one in (plain, told):
        one.load_state_dict(penalty.state_dict())
    assert told(student).item() == penalty(student).item()
    with pytest.raises(FsdError, match="summary 1 of the penalty"):
        plain(student)


def test_a_model_may_hold_its_penalty():
    model = nn.Linear(4, 3)
    model.penalty = Penalty()
    for _ in range(3):
        model.penalty.add(fit("coreset", model, labelled()).to(torch.float32))
    assert model.penalty.summaries[-1].anchor.penalty.summaries == []
    assert len(copy.deepcopy(model).penalty.summaries) == 3


def train(model, penalty, folder, rows, resume=None, **settings):
    usual = {"max_steps": 4, "per_device_train_batch_size": 4, "save_steps": 2, "optim": "sgd"}
    usual |= {"learning_rate": 0.05, "max_grad_norm": 0, "logging_steps": 1}
    AcceleratorState._reset_state(True)
    arguments = TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **usual | settings)
    trainer = PenaltyTrainer(model, arguments, train_dataset=rows, penalty=penalty)
    trainer.train(resume_from_checkpoint=resume)
    return [log["penalty"] for log in trainer.state.log_history if "penalty" in log]


@pytest.fixture(params=["language model", "classifier"])
def task(request):
    ids = torch.randint(3, 31, (16, 5))
    if request.param == "classifier":
        model = bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
        return model, [{"input_ids": row, "labels": row[0] % 2} for row in ids]
    return gpt2(), [{"input_ids": row, "labels": row} for row in ids]


def penalty_for(anchor):
    return Penalty(target=0.01).add(fit("coreset", anchor, OLD, distance="kl", samples=3), 2)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("steps", [1, 3])
def test_accumulation_leaves_the_penaltys_weight_alone(task, steps, scaled, tmp_path, monkeypatch):
    """Trainer divides by the steps only for some models. The task's own loss is 0 here."""
    compute = PenaltyTrainer.compute_loss

    def nothing(trainer, *args, **kwargs):
        trainer.model_accepts_loss_kwargs = scaled
        return 0 * compute(trainer, *args, **kwargs)

    monkeypatch.setattr(PenaltyTrainer, "compute_loss", nothing)
    anchor, rows = task
    plain = copy.deepcopy(model := moved(anchor, 0.05))
    logged = train(model, penalty_for(anchor), tmp_path, rows, gradient_accumulation_steps=steps)
    penalty = penalty_for(anchor)
    for step in range(4):
        plain.zero_grad()
        (value := penalty(plain)).backward()
        assert logged[step] == pytest.approx(value.item(), rel=1e-3)
        for parameter in plain.parameters():
            parameter.data -= 0.05 * (1 - step / 4) * parameter.grad
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_a_resumed_trainer_ends_with_the_same_weights(task, tmp_path):
    anchor, rows = task
    whole, resumed = copy.deepcopy(anchor), copy.deepcopy(anchor)
    train(whole, penalty_for(anchor), tmp_path, rows)
    train(resumed, Penalty(), tmp_path / "again", rows, str(tmp_path / "checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_under_bfloat16_it_is_zero_at_the_anchor(task, tmp_path):
    model, rows = task
    logged = train(model, penalty_for(model), tmp_path, rows, bf16=True, max_steps=2)
    assert logged[0] < 1e-9 < logged[1]


class Lit(lightning.LightningModule):
    def __init__(self, network, penalty):
        super().__init__()
        self.network, self.penalty = network, penalty

    def training_step(self, batch):
        loss = nn.functional.cross_entropy(self.network(batch[0]), batch[1])
        return loss + self.penalty(self.network)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.05)


def test_a_resumed_lightning_run_ends_with_the_same_weights(tmp_path):
    anchor, old = mlp(4, 6, 3).float(), labelled()
    loader = DataLoader(TensorDataset(torch.randn(12, 4), torch.arange(12) % 3), 4)

    def run(epochs, penalty, checkpoint=None):
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, **quiet)
        trainer.fit(module := Lit(copy.deepcopy(anchor), penalty), loader, ckpt_path=checkpoint)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return module.network.state_dict()

    whole = run(4, Penalty(fit("mixture", anchor, old)))
    run(2, Penalty(fit("mixture", anchor, old)))
    torch.testing.assert_close(run(4, Penalty(), tmp_path / "last.ckpt"), whole, rtol=0, atol=0)


RANK = """
import sys, torch
from torch import distributed, nn
from fsdbench.estimators import Penalty, fit

rank, folder = int(sys.argv[1]), sys.argv[2]
distributed.init_process_group("gloo", f"file://{folder}/meeting", world_size=2, rank=rank)
torch.manual_seed(0)
network = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
model, x = nn.parallel.DistributedDataParallel(network), torch.randn(50, 4)
penalty = Penalty(fit("coreset", model, x, samples=5), fit("ewc", model, x), target=0.002)
optimizer, values = torch.optim.SGD(model.parameters(), 0.1), []
for step in range(3):
    optimizer.zero_grad()
    values.append(penalty(model))
    (model(x[rank::2]).square().mean() + values[-1]).backward()
    optimizer.step()
state = network.state_dict() | {"strengths": torch.tensor(penalty.strengths)}
torch.save((values[-1].item(), state), f"{folder}/{rank}.pt")
distributed.destroy_process_group()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
def test_two_ranks_draw_apart_and_stay_in_step(tmp_path):
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    commands = [[sys.executable, "-c", RANK, str(rank), str(tmp_path)] for rank in (0, 1)]
    ranks = [subprocess.Popen(command, env=env, cwd=tmp_path) for command in commands]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    (first, weights), (second, others) = (torch.load(tmp_path / f"{rank}.pt") for rank in (0, 1))
    assert first != second
    assert weights["strengths"][0] != 1
    torch.testing.assert_close(weights, others, rtol=0, atol=0)
