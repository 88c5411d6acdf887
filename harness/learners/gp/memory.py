"""The inputs that FROMP and FRCL keep of each old task, and the network's pass over them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from fsdbench.datasets import Examples
from fsdbench.estimators import Unsupported
from fsdbench.estimators.core.interface import State, under
from fsdbench.estimators.networks.running import evaluating, forward
from fsdbench.estimators.statistics.examples import pack, unpack
from fsdbench.harness.learners.interface import Scenario, prefixed

_ALIKE_IN_BOTH_MODES = (nn.Sequential, nn.Linear, nn.ReLU, nn.Flatten, nn.Identity)


def remember(task: int, inputs: Tensor) -> State:
    return prefixed(f"memory/{task}/", pack(inputs))


def recall(task: int, state: State) -> Tensor:
    return unpack(under(f"memory/{task}/", state))


def count_remembered(state: State) -> int:
    memory = under("memory/", state)
    return sum(len(rows) for name, rows in memory.items() if not name.endswith("/levels"))


def evened(memories: list[Tensor]) -> Tensor:
    """(tasks × M, ...), where M is the longest memory. A shorter one repeats its rows."""
    rows = torch.arange(max(map(len, memories)), device=memories[0].device)
    return torch.cat([memory[rows % len(memory)] for memory in memories])


def alongside(network: nn.Module, memory: Tensor) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    """From a batch to its outputs in training mode, and the memory's in eval mode."""

    def one_pass(inputs: Tensor) -> tuple[Tensor, Tensor]:
        new, old = network(torch.cat([inputs, memory])).split([len(inputs), len(memory)])
        return new, old

    def two_passes(inputs: Tensor) -> tuple[Tensor, Tensor]:
        with evaluating(network, memory.device):
            old = forward(network, memory)
        return network(inputs), old

    alike = all(type(module) in _ALIKE_IN_BOTH_MODES for module in network.modules())
    return one_pass if alike else two_passes


def require_one_label(name: str, examples: Examples, scenario: Scenario) -> None:
    scenario.require_classes(name)
    if examples.labels.ndim != 1:
        shape = tuple(examples.labels.shape[1:])
        raise Unsupported(f"{name} needs one label for each example, not labels of shape {shape}.")
