"""The checks around each call of a summary. The costly ones run only now and then."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError, NotFiniteWarning, Unsupported, warn
from fsdbench.estimators.core.interface import Estimator, name_of
from fsdbench.estimators.core.sampled import shares_passes
from fsdbench.estimators.core.signature import Span, Spans, disagree, made_up_inputs, signature
from fsdbench.estimators.inputs.selection import Selection
from fsdbench.estimators.networks.checks import require_comparable, require_module, require_whole
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.displacement import compare_buffers_again
from fsdbench.estimators.networks.running import (
    evaluating,
    placement,
    tensors_of,
    unwrapped,
    version_of,
)
from fsdbench.estimators.networks.settings import (
    Settings,
    described,
    differences,
    outside_values,
    settings_of,
    token,
)
from fsdbench.estimators.tracing.calls import require_no_checkpoints

ROUNDING = 1e-4
"""The share by which another kernel or processor may change float32 outputs."""

PERIOD = 100
"""Calls from one thorough check to the next."""

MOVE_THE_SUMMARY = "Move the summary with summary.to(...)."

_SMALL_NETWORK, _SCRAMBLES = 2**16, 4
_WATCHED_VALUES = 64


class ModelLayout:
    """One walk over a model's modules, from which all the checks of one call read."""

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self._named = list(model.named_modules())
        self.modules = [module for _, module in self._named]
        self.parameters = [
            (layer, name, id(parameter), parameter.shape, parameter.dtype, parameter.device)
            for layer, module in self._named
            for name, parameter in module._parameters.items()
            if parameter is not None
        ]
        """While these stay the same, a model that was comparable with an anchor still is."""
        self.has_no_checkpoints = False
        """Set once a guard has run the model to see that, which saves the others the pass."""
        self._settings: Settings | None = None

    @property
    def placement(self) -> tuple[torch.dtype, torch.device]:
        for *_, dtype, device in self.parameters:
            if dtype.is_floating_point:
                return dtype, device
        return placement(self.model)

    @property
    def settings(self) -> Settings:
        if self._settings is None:
            self._settings = settings_of(self._named)
        return self._settings


@dataclass
class _Accepted:
    """How things stood when a model last passed the checks."""

    settings: Settings
    outside: dict[str, object]
    results: set[tuple[str, str]]
    """Tensors that each forward pass replaces, such as a pruned weight. They are no settings."""


class Guard:
    """Refuses a call whose value would be wrong, and warns of one that is not finite.

    A model must suit the anchor, the anchor must be as it was, and for an estimator that does not
    run the model, equal weights must give equal outputs. Each call looks for signs of a change,
    which is cheap. The networks are run only after such a sign, and once in each `period`, for
    changes that lie too deep to be read. Reading a value makes the caller wait for an accelerator,
    so that too is done once in each `period` there.

    Args:
        anchor: Its signature is taken now.
        selection: How networks are called.
        spans: For the signature's inputs.
        estimator: Whether it would see a difference decides what is checked.
        shared: The names of the anchor's tensors that have the live model's memory.
    """

    def __init__(
        self,
        anchor: nn.Module,
        selection: Selection,
        spans: Spans | None,
        estimator: Estimator,
        shared: Iterable[str],
    ) -> None:
        self._name, self._blind = name_of(estimator), estimator.blind_to_activations
        self._runs_model = shares_passes(estimator)
        self._takes_any_model = self._runs_model and not self._blind
        self._knows_estimator = self._blind or self._runs_model
        self._anchor, self._selection, self._spans = anchor, selection, spans
        self._dtype, self._device = placement(anchor)
        self._keeps_wrappers = unwrapped(anchor) is not anchor
        tensors = tensors_of(anchor)
        self._shared = {n: (t := tensors[n], version_of(t), _some(t).clone()) for n in shared}
        self._parameters: object = None
        """Those of the last model that was found to suit the anchor."""
        self._accepted: WeakKeyDictionary[nn.Module, _Accepted] = WeakKeyDictionary()
        self._unread: Tensor | None = None
        """On an accelerator, zero times the values since the last reading."""
        self._calls, self._reads_value = 0, True
        self.period: float = PERIOD
        self.signature = self._signature(anchor)

    def __getstate__(self) -> dict[str, Any]:
        return {k: v for k, v in vars(self).items() if k not in ("_accepted", "_outside")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _accepted=WeakKeyDictionary())

    def unwrap(self, model: nn.Module) -> nn.Module:
        """Without its wrappers, unless the anchor is from a file that has their names."""
        require_module(model, "model")
        return model if self._keeps_wrappers else unwrapped(model)

    def check(self, model: nn.Module, earlier: ModelLayout | None = None) -> ModelLayout:
        """Before a call. `earlier` is what another guard has returned in the same call.

        A refusal is not remembered: the next call checks again.
        """
        model = self.unwrap(model)
        layout = earlier if earlier is not None and earlier.model is model else ModelLayout(model)
        if layout.parameters != self._parameters:
            self._require_suitable(layout)
            self._parameters = layout.parameters
        if is_due := self._calls % self.period == 0:
            self._accepted.clear()
            self._reads_value = True
            compare_buffers_again(self._anchor)
        if self._shared:
            self.require_shared_unchanged(is_due)
        if model is not self._anchor:
            self._require_same_code(layout)
        self._calls += 1
        return layout

    def view(self, layout: ModelLayout) -> nn.Module:
        """What the estimator sees of the model."""
        is_other = self._takes_any_model and (
            type(layout.model) is not type(self._anchor) or layout.placement[0] != self._dtype
        )
        return self._selection.view(layout.model, always=is_other)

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
            self._accepted.clear()
            self.check(model)
        return value

    def check_value(self, value: Tensor, model: nn.Module, title: str) -> None:
        """After a call."""
        if torch._C._are_functorch_transforms_active() or value.is_meta:
            return
        total = value
        if not value.is_cpu:
            total = value.detach() * 0
            self._unread = total = total if self._unread is None else self._unread + total
            if not self._reads_value:
                return
            self._unread, self._reads_value = None, False
        if not math.isfinite(total.tolist()):  # type: ignore[arg-type]
            bad = [name for name, tensor in model.named_parameters() if not tensor.isfinite().all()]
            cause = (
                f"The model's parameter {bad[0]!r} is not finite."
                if bad
                else "The outputs have overflowed, or are masked with infinity. Under 'kl' and "
                "'probability', a logit may be −∞ if it is so in both networks."
            )
            warn(f"{title}: an estimate is NaN or infinite. {cause}", NotFiniteWarning)

    def require_shared_unchanged(self, reads_values: bool = True) -> None:
        """torch counts changes in place, but not those through `.data`, as in merging an adapter.

        So a few values of each tensor are compared too. On a CPU they always are.
        """
        for name, (tensor, version, values) in self._shared.items():
            is_read = reads_values or tensor.is_cpu
            if version_of(tensor) != version or (is_read and not _some(tensor).equal(values)):
                raise FsdError(
                    f"{name!r} has changed, and the summary shares it with the model, so its "
                    "anchor is lost. Fit it again, or without share_frozen."
                )

    def gives_anchors_outputs(self, model: nn.Module, weights: Mapping[str, Tensor]) -> bool:
        """Whether the model would, if it had these tensors."""
        return not self._differ(self.signature, self._signature_with(model, weights)[0])

    def require_same_anchor(self) -> None:
        if self.signature and self._differ(self.signature, self._signature(self._anchor)):
            raise FsdError(
                f"{self._name}: the anchor no longer gives the outputs that it gave. It was "
                "edited, or depends on something outside its modules that has changed, such as a "
                "global variable. Undo that change, or fit again."
            )

    def _require_suitable(self, layout: ModelLayout) -> None:
        if not self._takes_any_model:
            require_whole(layout.model, self._name)
            require_comparable(self._anchor, layout.model, MOVE_THE_SUMMARY)
        elif (device := layout.placement[1]) != self._device:
            raise FsdError(
                f"The model is on {device}, and the anchor on {self._device}. {MOVE_THE_SUMMARY}"
            )

    def _require_same_code(self, layout: ModelLayout) -> None:
        model, settings = layout.model, layout.settings if self._blind else {}
        if (known := self._accepted.get(model)) and self._still_holds(known, settings):
            return
        self._accepted.pop(model, None)
        before = self._read_outside()
        self.require_same_anchor()
        results = self._require_same_function(model) if self._blind else set()
        if self._runs_model and not layout.has_no_checkpoints:
            self._require_no_checkpoints(layout)
        # What the passes themselves have changed is a log or a count.
        outside = {k: v for k, v in self._read_outside().items() if [v] == [before[k]]}
        self._accepted[model] = _Accepted(_without(settings, results), outside, results)

    def _still_holds(self, known: _Accepted, settings: Settings) -> bool:
        for key, before in known.outside.items():
            if [token(self._outside[key]())] != [before]:  # In a list, NaN equals itself.
                return False
        return _without(settings, known.results) == known.settings

    @cached_property
    def _outside(self) -> dict[str, Callable[[], object]]:
        return outside_values(self._anchor)

    def _read_outside(self) -> dict[str, object]:
        return {key: token(read()) for key, read in self._outside.items()}

    def _require_same_function(self, model: nn.Module) -> set[tuple[str, str]]:
        """Gives the model's `results`."""
        remedy = f"Undo that, or fit coreset in place of {self._name}: it runs both networks."
        cause = differences(described(self._anchor), described(model))
        if self.signature is None:
            if cause:
                raise Unsupported(
                    f"The model's settings are not the anchor's: {cause}, which {self._name} "
                    "cannot see. The summary has no inputs that would show whether this matters. "
                    f"{remedy}"
                )
            return set()
        found, results = self._signature_with(model, tensors_of(self._anchor))
        if self._differ(self.signature, found) or any(
            self._differ(*(self._signature_with(n, weights)[0] for n in (self._anchor, model)))
            for weights in _other_weights(self._anchor, suspicious=bool(cause))
        ):
            cause = cause or "it differs in its code, a hook, packed weights or the like"
            raise Unsupported(
                "With the same weights, the model does not give the anchor's outputs: "
                f"{cause}, which {self._name} cannot see. {remedy}"
            )
        return results

    def _require_no_checkpoints(self, layout: ModelLayout) -> None:
        """`fit` has looked at the anchor, but they may have been switched on since."""
        model = layout.model
        is_plain = not torch._C._are_functorch_transforms_active() and not _is_scripted(model)
        if self.signature and self._spans and is_plain and type(model) is type(self._anchor):
            view = self._selection.view(model)
            inputs = made_up_inputs(view, self._spans, self._selection.parts, 2)
            with _borrowing(model, {}), evaluating(view, inputs.device):
                require_no_checkpoints(view, inputs)
            layout.has_no_checkpoints = view is model

    def _signature_with(
        self, network: nn.Module, weights: Mapping[str, Tensor]
    ) -> tuple[list[float] | None, set[tuple[str, str]]]:
        """Also the tensors among its attributes that the pass has replaced."""
        if _is_scripted(network):
            network = frozen_copy(network)  # TorchScript's tensors cannot be swapped.
            for name, own in tensors_of(network).items():
                if name in weights and own.shape == weights[name].shape:
                    own.copy_(weights[name])
            return self._signature(network), set()
        with _borrowing(network, weights):
            before = _tensor_attributes(network)
            found, after = self._signature(network), _tensor_attributes(network)
        return found, {key for key, old in before.items() if after.get(key) is not old}

    def _signature(self, network: nn.Module) -> list[float] | None:
        return signature(self._selection.view(network), self._spans, self._selection.parts)

    def _differ(self, first: list[float] | None, second: list[float] | None) -> bool:
        """On one device and in one dtype, rounding explains little."""
        rounding = 4 * torch.finfo(self._dtype).eps
        return disagree(first, second, max(ROUNDING, rounding), torch.float64)


def _other_weights(anchor: nn.Module, suspicious: bool) -> Iterator[dict[str, Tensor]]:
    """Weights that show what the anchor's own may hide.

    A new adapter's are 0, whatever its switch and its scale. And in a small network, a few inputs
    may never reach the side of an activation that differs.
    """
    weights = tensors_of(anchor) | (filled := in_place_of_zeros(anchor))
    if filled:
        yield weights
    real = {n: weights[n] for n, p in anchor.named_parameters() if p.is_floating_point()}
    if suspicious and sum(weight.numel() for weight in real.values()) <= _SMALL_NETWORK:
        generator = np.random.default_rng(0)  # vmap forbids torch's.
        for _ in range(_SCRAMBLES):
            for name, weight in real.items():
                signs = torch.as_tensor(generator.choice([-1, 1], tuple(weight.shape)))
                weights[name] = nn.Parameter(weight * signs.to(weight), requires_grad=False)
            yield weights


def in_place_of_zeros(network: nn.Module) -> dict[str, Tensor]:
    """Fixed values of a usual size for each parameter that is all zeros."""
    found: dict[str, Tensor] = {}
    for name, zeros in network.named_parameters():
        if zeros.is_floating_point() and zeros.numel() and not zeros.any():
            values = Span(tuple(zeros.shape), "float32", (-0.2,), (0.2,)).fill(1)[0]
            found[name] = nn.Parameter(values.to(zeros), requires_grad=False)
    return found


@contextmanager
def _borrowing(model: nn.Module, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """The model has these parameters and buffers. Afterwards all its attributes are back.

    `call_with` would leave what a module computed from them, such as a pruned weight.
    """
    own = tensors_of(model)
    borrowed = {
        id(own[name]): tensor if isinstance(tensor, nn.Parameter) else tensor.clone()
        for name, tensor in weights.items()
        if name in own and own[name].shape == tensor.shape
    }
    before = [(vars(module), dict(vars(module))) for module in model.modules()]
    try:
        for attributes, _ in before:
            for kind in ("_parameters", "_buffers"):
                attributes[kind] = {k: borrowed.get(id(t), t) for k, t in attributes[kind].items()}
            # transformers adds hooks in a first pass, and notes that in an attribute.
            for kind in ("_forward_hooks", "_forward_pre_hooks"):
                attributes[kind] = attributes[kind].copy()
        yield
    finally:
        for attributes, saved in before:
            attributes.update(saved)
            for added in attributes.keys() - saved.keys():
                del attributes[added]


def _is_scripted(network: nn.Module) -> bool:
    return any(isinstance(module, torch.jit.ScriptModule) for module in network.modules())


def _tensor_attributes(network: nn.Module) -> dict[tuple[str, str], Tensor]:
    return {
        (layer, name): value
        for layer, module in network.named_modules()
        for name, value in vars(module).items()
        if isinstance(value, Tensor)
    }


def _without(settings: Settings, keys: set[tuple[str, str]]) -> Settings:
    return {key: value for key, value in settings.items() if key not in keys} if keys else settings


def _some(tensor: Tensor) -> Tensor:
    step = tensor.numel() // _WATCHED_VALUES | 1
    return tensor.take(torch.arange(0, tensor.numel(), step, device=tensor.device))
