"""A summary's checks on its calls. The dear ones run only for a new or a changed model."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import NotFiniteWarning, warn
from fsdbench.estimators.core.catalog import name_of
from fsdbench.estimators.core.interface import Estimator
from fsdbench.estimators.core.sampled import shares_passes
from fsdbench.estimators.core.signature import Spans, disagree, signature
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.handling import placement, tensors_of
from fsdbench.estimators.networks.modes import CALLS_BETWEEN_READS
from fsdbench.estimators.networks.settings import Settings, first_difference
from fsdbench.estimators.networks.survey import Survey

ROUNDING = 1e-4
"""The share by which another kernel or processor may change float32 outputs."""

# An attribute that has changed this often is a counter or a kept result, and no longer counts.
_MAX_CHANGES = 8


@dataclass
class _Seen:
    settings: Settings
    changes: Counter[tuple[str, str]] = field(default_factory=Counter)


class ModelWatch:
    """Warns where equal weights do not give equal outputs.

    Args:
        anchor: Its signature is taken now.
        selection: How networks are called.
        spans: For the signature's inputs.
        estimator: Whether it would see a difference decides what is checked.
    """

    def __init__(
        self, anchor: nn.Module, selection: Selection, spans: Spans | None, estimator: Estimator
    ) -> None:
        self._name, self._blind = name_of(estimator), estimator.blind_to_activations
        self._knows_estimator = self._blind or shares_passes(estimator)
        self._anchor, self._selection, self._spans = anchor, selection, spans
        self._seen: WeakKeyDictionary[nn.Module, _Seen] = WeakKeyDictionary()
        self.signature = self._signature(anchor)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_seen": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _seen=WeakKeyDictionary())

    def observed(self, estimate: Callable[[], Tensor], model: nn.Module) -> Tensor:
        """The estimate. A plugin that does not run the model is blind, even if it never said."""
        if self._knows_estimator:
            return estimate()
        runs: list[None] = []
        with ExitStack() as hooks:
            for module in model.modules():
                if isinstance(module, torch.jit.ScriptModule):  # It takes no hooks.
                    runs.append(None)
                else:
                    hooks.enter_context(
                        module.register_forward_pre_hook(lambda *_: runs.append(None))
                    )
            value = estimate()
        self._knows_estimator, self._blind = True, not runs
        if self._blind:
            self._seen.clear()
            self.check(Survey(model))
        return value

    def check(self, survey: Survey) -> None:
        model, estimator, blind = survey.model, self._name, self._blind
        settings, seen = survey.settings if blind else {}, self._seen.get(model)
        if model is self._anchor or (seen and not _has_news(seen, settings)):
            return
        self._seen[model] = seen or _Seen(settings)
        if self.signature is not None and self._differs(self._signature(self._anchor)):
            warn(
                f"{estimator}: the anchor no longer gives the outputs that it gave. It depends on "
                "something outside its modules, such as a global variable, which has changed."
            )
        elif blind and self._computes_otherwise(model):
            cause = first_difference(Survey(self._anchor).settings, settings) or (
                "It differs in a hook, an adapter's switch, packed weights or the like"
            )
            warn(
                f"With the anchor's weights, the model does not give the anchor's outputs. {cause}"
                f", which {estimator} cannot see. Use coreset or mixture."
            )

    def _computes_otherwise(self, model: nn.Module) -> bool:
        modules = list(model.modules())
        if self.signature is None or any(isinstance(m, torch.jit.ScriptModule) for m in modules):
            return _activations(model) != _activations(self._anchor)
        with _borrowing(model, self._anchor):
            return self._differs(self._signature(model))

    def _signature(self, network: nn.Module) -> list[float] | None:
        return signature(self._selection.view(network), self._spans, self._selection.parts)

    def _differs(self, found: list[float] | None) -> bool:
        return disagree(self.signature, found, ROUNDING, placement(self._anchor)[0])


@contextmanager
def _borrowing(model: nn.Module, anchor: nn.Module) -> Iterator[None]:
    """The model has the anchor's parameters and buffers. Afterwards all its attributes are back.

    `call_with` would leave what a module computed from them, such as a pruned weight.
    """
    own = tensors_of(model)
    borrowed = {
        id(own[name]): tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
        for name, tensor in tensors_of(anchor).items()
        if name in own and own[name].shape == tensor.shape
    }
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for attributes, _ in before:
            for kind in ("_parameters", "_buffers"):
                attributes[kind] = {k: borrowed.get(id(t), t) for k, t in attributes[kind].items()}
        yield
    finally:
        for attributes, saved in before:
            attributes.update(saved)
            for added in attributes.keys() - saved.keys():
                del attributes[added]


def _has_news(seen: _Seen, settings: Settings) -> bool:
    if settings == seen.settings:
        return False
    changed = {key for key, _ in settings.items() ^ seen.settings.items()}
    seen.settings = settings
    seen.changes.update(changed)
    return any(seen.changes[key] <= _MAX_CHANGES for key in changed)


def _activations(network: nn.Module) -> Sequence[type]:
    return [type(m) for m in network.modules() if type(m).__module__ == nn.ReLU.__module__]


class ValueWatch:
    """Warns of estimates that are not finite.

    Reading a value makes the caller wait for its device. So off the CPU, the values are summed
    there, and the sum is read at the first call and then seldom.
    """

    def __init__(self) -> None:
        self._calls = 0
        self._unread: Tensor | None = None

    def check(self, value: Tensor, model: nn.Module, estimator: str) -> None:
        if torch._C._are_functorch_transforms_active() or value.is_meta:
            return
        total = value.detach()
        if not value.is_cpu:
            self._unread = total = total * 0 if self._unread is None else self._unread + total * 0
            self._calls += 1
            if self._calls % CALLS_BETWEEN_READS != 1:
                return
            self._unread = None
        if not math.isfinite(total.tolist()):  # type: ignore[arg-type]
            bad = [name for name, tensor in model.named_parameters() if not tensor.isfinite().all()]
            cause = (
                f"The model's parameter {bad[0]!r} is not finite."
                if bad
                else "The outputs have overflowed, or are masked with infinity. Under 'kl' and "
                "'probability', a logit may be −∞ if it is so in both networks."
            )
            warn(f"{estimator}: an estimate is NaN or infinite. {cause}", NotFiniteWarning)
