"""A `transformers.Trainer` with an FSD penalty."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.files import replacing
from fsdbench.estimators.core.penalty import Penalty
from fsdbench.estimators.core.summary import Summary
from fsdbench.estimators.networks.running import placement

try:
    from transformers import Trainer
except ModuleNotFoundError as error:
    raise FsdError("PenaltyTrainer needs transformers: pip install '.[pretrained]'") from error

PENALTY_FILE = "penalty.safetensors"


class PenaltyTrainer(Trainer):
    """Adds the penalty once in each optimizer step, logs it, and keeps it in its checkpoints.

    The logged `loss` stays the task's own.

    Args:
        *args: Those of `Trainer`.
        penalty: A `Penalty`, or one summary. When resuming, an empty `Penalty()` will do.
        **kwargs: Those of `Trainer`.
    """

    def __init__(self, *args: Any, penalty: Penalty | Summary, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.penalty = penalty if isinstance(penalty, Penalty) else Penalty(penalty)
        self._unlogged: list[Tensor] = []

    def training_step(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        """The penalty joins the last backward pass of a step, after `Trainer` has scaled the loss.

        How it scales depends on the model, and under DDP no second backward pass is allowed.
        """
        accelerator = self.accelerator
        if not accelerator.sync_gradients:
            return super().training_step(model, *args, **kwargs)
        backward = accelerator.backward

        def with_penalty(loss: Tensor, **options: Any) -> None:
            network = model.module if isinstance(model, nn.DataParallel) else model
            value = self.penalty.to(placement(network)[1])(network)
            self._unlogged.append(value.detach())
            # accelerate divides by its own count of steps, which Trainer usually leaves at 1.
            backward(loss + value * accelerator.gradient_accumulation_steps, **options)

        accelerator.backward = with_penalty
        try:
            return super().training_step(model, *args, **kwargs)
        finally:
            accelerator.backward = backward

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and self._unlogged:
            mean = self.accelerator.reduce(torch.stack(self._unlogged).mean(), "mean")
            logs["penalty"], self._unlogged = float(mean), []
        super().log(logs, *args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            with replacing(Path(output_dir) / PENALTY_FILE) as scratch:
                save_file(self.penalty.state_dict(), scratch)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is None:
            return
        if (path := Path(checkpoint) / PENALTY_FILE).exists():
            self.penalty.load_state_dict(load_file(path))
        elif not self.penalty.strengths:
            raise FsdError(f"{checkpoint} has no {PENALTY_FILE}, and the given penalty is empty.")
