"""What the user's code really builds. It may read a width, weights or any setting from elsewhere.

Two builds from one seed show what is repeatable. A third, from another seed, shows what is given.
"""

import hashlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.errors import is_interruption
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.core.guard import in_place_of_zeros
from fsdbench.estimators.networks.checks import MASKED
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.running import checked_forward, tensors_of
from fsdbench.estimators.networks.settings import as_text, described, outside_values
from fsdbench.harness.identity.imports import library_versions

MODEL_MODULE = "fsdbench_model_"
"""How the module of a model file is named, before a hash of its path."""

_SEEDS, _ROWS = (0, 0, 1), 16
# A cluster's login node has no GPU, and its workers have.
_OF_THE_MACHINE = re.compile("cuda|gpu|device", re.IGNORECASE)


@dataclass(frozen=True)
class Contents:
    """The strict view, for the cache."""

    key: str
    """A hash of the settings and tensors under one seed, and of the layers' libraries' versions."""
    fixed: dict[str, str] = field(compare=False)
    """What every build has, whatever its seed and its machine."""

    @classmethod
    def of(cls, build: Callable[[], nn.Module]) -> Self:
        found, modules = [], set[str]()
        for seed in _SEEDS:
            with private_randomness(seed):
                network = build()
            found.append(_layout(network) | _variables(network) | _values(network))
            modules |= {kind.__module__ for m in network.modules() for kind in type(m).__mro__}
        key = _hash([_common(*found[:2]), library_versions(modules)])
        return cls(key, _common(*found))

    def require_same(self, network: nn.Module, title: str, just_imported: bool = False) -> None:
        """A job must not store the result for another network under this one's key.

        The file's variables count only until a forward pass may have written to them.
        """
        given = {name for name, _ in network.named_parameters() if name in self.fixed}
        found = _layout(network) | _values(network, given)
        for name, now in (found | _variables(network) if just_imported else found).items():
            if self.fixed.get(name, now) != now and not _OF_THE_MACHINE.search(f"{name} {now}"):
                raise FsdError(
                    f"{title} builds another network than when the run began: {name} has changed. "
                    "Run it again, and leave the files that it reads as they are meanwhile."
                )


def lasting_identity(new: Callable[[int], nn.Module], inputs: Tensor) -> str:
    """The lenient view, for names: the shapes, the given weights and the outputs on a few rows.

    Attributes and the last digits stay out, since they vary with libraries and machines.
    """
    found = []
    for seed in _SEEDS:
        network = new(seed)
        found.append(_values(network))
    trained = [[n, list(p.shape), p.requires_grad] for n, p in network.named_parameters()]
    unseeded = found[0].keys() - _common(*found[:2]).keys()
    return _hash([trained, _common(*found), _behaviour(network, unseeded, inputs[:_ROWS])])


def _layout(network: nn.Module) -> dict[str, str]:
    tensors = tensors_of(network)
    found = {f"the shape of {name!r}": str(_shape(tensor)) for name, tensor in tensors.items()}
    found |= {f"the setting {name!r}": text for name, text in described(network).items()}
    return found | {"the number of tensors": str(len(tensors))}


def _variables(network: nn.Module) -> dict[str, str]:
    """Those of the model's own file, which every run imports anew."""

    def is_in_it(value: object) -> bool:
        return isinstance(value, FunctionType) and MODEL_MODULE in str(value.__module__)

    readers = outside_values(network, is_in_it)
    return {f"the variable {name!r}": as_text(read()) for name, read in readers.items()}


def _shape(tensor: Tensor) -> object:
    return "lazy" if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def _values(network: nn.Module, only: set[str] | None = None) -> dict[str, str]:
    return {
        name: checksum({"": tensor.dequantize() if tensor.is_quantized else tensor})
        for name, tensor in network.state_dict(keep_vars=True).items()
        if isinstance(tensor, Tensor) and not nn.parameter.is_lazy(tensor)
        if only is None or name in only
    }


def _behaviour(network: nn.Module, unseeded: set[str], inputs: Tensor) -> object:
    """Two sums over the outputs, and the rates of dropout. The preflight names any failure."""
    for dtype in (torch.float64, torch.float32):
        try:
            twin = frozen_copy(network).to("cpu", dtype)
            for name in unseeded & (tensors := tensors_of(twin)).keys():
                tensors[name].zero_()
            for name, values in in_place_of_zeros(twin).items():  # Zeros would hide what follows.
                tensors[name].copy_(values)
            rows = inputs.to(dtype) if inputs.is_floating_point() else inputs
            with private_randomness(0), torch.no_grad(), _DropoutRates() as dropout:
                outputs = checked_forward(twin, rows, "network").double().flatten()
        except Exception as error:
            if is_interruption(error):
                raise
            continue
        outputs = outputs.where(outputs > MASKED, 0).nan_to_num(0, 0, 0)
        sums = outputs.norm(), (outputs - torch.arange(len(outputs)).cos() * outputs.std()).norm()
        return [f"{total:.4e}" for total in sums], dropout.rates
    return None


class _DropoutRates(TorchFunctionMode):
    """They shape the training, and are passed in eval mode too."""

    def __init__(self) -> None:
        super().__init__()
        self.rates: list[float] = []

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if "dropout" in getattr(func, "__name__", ""):
            self.rates += [v for v in (*args, *(kwargs or {}).values()) if isinstance(v, float)]
        return func(*args, **(kwargs or {}))


def _common(first: dict[str, str], *others: dict[str, str]) -> dict[str, str]:
    return {k: value for k, value in first.items() if all(o.get(k) == value for o in others)}


def _hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()
