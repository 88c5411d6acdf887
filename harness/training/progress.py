"""Saving a long descent on its way, so that a stopped one goes on to the same numbers."""

import time
from collections.abc import Sequence

import torch
from torch import Tensor

from fsdbench.estimators.core.interface import under
from fsdbench.harness.engine.jobs import Checkpoint, Result

SECONDS_BETWEEN_SAVES = 60.0


class SavedDescent:
    """For a descent on a CPU whose objective remembers nothing, and draws from torch alone.

    Args:
        checkpoint: A place of its own.
        optimizer: A new one. Its parameters and their averages are saved.
        buffers: Whatever else the steps change.
    """

    def __init__(
        self, checkpoint: Checkpoint, optimizer: torch.optim.Optimizer, buffers: Sequence[Tensor]
    ) -> None:
        self._checkpoint, self._optimizer, self._saved = checkpoint, optimizer, time.monotonic()
        self._tensors = [*(p for g in optimizer.param_groups for p in g["params"]), *buffers]

    @torch.no_grad()
    def restore(self) -> int:
        """Put back what was saved, and give the number of steps that had been taken."""
        saved = self._checkpoint.read()
        if not saved.rows:
            return 0
        for index, tensor in enumerate(self._tensors):
            tensor.copy_(saved.tensors[f"value/{index}"])
            for key, kept in under(f"optimizer/{index}/", saved.tensors).items():
                # The fused Adam needs its averages laid out as the parameter is.
                like = kept if key == "step" else tensor
                self._optimizer.state[tensor][key] = torch.empty_like(like).copy_(kept)
        torch.set_rng_state(saved.tensors["random"].clone())
        return int(saved.rows[0]["steps"])

    def save_if_due(self, steps: int) -> None:
        if time.monotonic() - self._saved < SECONDS_BETWEEN_SAVES:
            return
        tensors = {"random": torch.get_rng_state()}
        for index, tensor in enumerate(self._tensors):
            averages = self._optimizer.state.get(tensor, {})
            tensors[f"value/{index}"] = tensor.detach()
            tensors |= {f"optimizer/{index}/{key}": kept for key, kept in averages.items()}
        self._checkpoint.write(Result([{"steps": steps}], tensors))
        self._saved = time.monotonic()
