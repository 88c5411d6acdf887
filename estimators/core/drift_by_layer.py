"""Which modules cause a drift: the anchor with one of the model's modules at a time."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor, nn

from fsdbench.estimators.basics.errors import FsdError, Unsupported
from fsdbench.estimators.basics.progress import showing, track
from fsdbench.estimators.core.drift import DriftMeter, measuring
from fsdbench.estimators.inputs.batches import Data
from fsdbench.estimators.inputs.inspection import InputOptions
from fsdbench.estimators.inputs.model_info import config_of
from fsdbench.estimators.inputs.selection import Key, Keys
from fsdbench.estimators.inputs.trials import Trial, same_outputs
from fsdbench.estimators.networks.copies import frozen_copy
from fsdbench.estimators.networks.running import placement, tensors_of, unwrapped
from fsdbench.estimators.networks.settings import as_text

MOST_LAYERS = 32
"""If more have changed, repeated blocks are swapped whole."""

_Edit: TypeAlias = tuple[dict[str, Any], str, object]
"""A module's table of children, parameters or buffers; a key in it; and what to put there."""


def drift_by_layer(
    anchor: nn.Module,
    model: nn.Module,
    data: Data,
    *,
    distance: str | None = None,
    temperature: float = 1.0,
    input_key: Keys | None = None,
    label_key: Key | None = None,
    output_key: Keys | None = None,
    mask_key: Key | Literal[False] | None = None,
    per: Literal["example", "position"] | None = None,
    class_axis: int | None = None,
    layer: str | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> dict[str, float]:
    """For each module that differs, the true FSD when only that module is the model's.

    Each takes a pass over the data. If more than 32 layers differ, repeated blocks stand for their
    layers. A tied weight moves everywhere at once, with the first module that has it. The parts
    need not sum to the whole. The other arguments are `drift`'s.

    Args:
        anchor: The network to measure from.
        model: Its modules have the anchor's names. They may be pruned, quantized or adapted.
        data: In any form that `fit` takes.
    """
    keys = input_key, label_key, output_key, mask_key
    options = InputOptions(distance, temperature, *keys, per, class_axis, layer, batch_size)
    with measuring(anchor, model, data, options, reused=True) as meter:
        return drift_of_parts(meter, unwrapped(model), progress)


def drift_of_parts(meter: DriftMeter, model: nn.Module, progress: bool = True) -> dict[str, float]:
    """`drift_by_layer`, once the data is inspected."""
    _require_swappable(meter.anchor, model)
    # Copies that share the tensors: they cost no memory, and the caller's networks see no swap.
    hybrid, donor = (frozen_copy(one, tensors_of(one)) for one in (meter.anchor, model))
    whole = _Pair("", _without_wrapper(hybrid), _without_wrapper(donor), {})
    parts = list(_parts(whole, by_block=False))
    if len(parts) > MOST_LAYERS:
        parts = list(_parts(whole, by_block=True))
    if parts == [whole]:  # The network is one layer.
        return {"": meter(model).mean}

    rows, selection = meter.layout.first, meter.layout.selection
    trial = Trial(hybrid, selection, "anchor with the model's module")
    with _edited([part.swap for part in parts]):
        is_complete = same_outputs(Trial(model, selection, "model")(rows), trial(rows))
    if not is_complete:
        cause = config_difference(meter.anchor, model) or "a soft prompt, a hook or other code"
        raise Unsupported(
            "With all the model's modules, the anchor does not give the model's outputs, so the "
            f"drift cannot be split by layer. They differ outside their layers: {cause}."
        )
    edits, found = _with_ties(parts), {}
    quiet = copy_context()  # The bar counts the modules, and not the rows of each.
    with showing("Comparing" if progress else None):
        for name in track(edits, "modules"):
            try:
                with _edited(edits[name]):
                    found[name] = quiet.run(meter, hybrid).mean
            except FsdError as error:
                raise Unsupported(
                    f"The model's {name!r} does not work among the anchor's modules, so the drift "
                    f"cannot be split by layer. {error}"
                ) from error
    return found


def config_difference(first: nn.Module, second: nn.Module) -> str:
    """In words, where two Hugging Face configurations differ. Empty if nowhere, or without them."""
    if None in (configs := (config_of(first), config_of(second))):
        return ""
    old, new = (config.to_dict() for config in configs)
    names = [name for name in old if name[0] != "_" and new.get(name, old[name]) != old[name]]
    names.sort(key=lambda name: name.endswith("_token_id"))
    return "; ".join(f"{name} is {old[name]!r:.80} and {new[name]!r:.80}" for name in names[:4])


@dataclass(frozen=True, eq=False)
class _Pair:
    """The anchor's and the model's module of one name, or a tensor that no layer holds."""

    name: str
    old: Any
    new: Any
    table: dict[str, Any]
    """Where the anchor has its own."""

    @property
    def swap(self) -> _Edit:
        return self.table, self.name.rpartition(".")[2], self.new

    def inner(self, kind: str = "_modules") -> list["_Pair"]:
        """The children that both have, or their own `_parameters` or `_buffers`."""
        old, new = getattr(self.old, kind), getattr(self.new, kind)
        return [
            _Pair(f"{self.name}.{key}".removeprefix("."), old[key], new[key], old)
            for key in old
            if old[key] is not None and new.get(key) is not None
        ]

    def own_tensors(self) -> list["_Pair"]:
        return [*self.inner("_parameters"), *self.inner("_buffers")]


def _parts(pair: _Pair, by_block: bool) -> Iterator[_Pair]:
    """The smallest modules that differ and can be swapped alone, or else the blocks that differ."""
    if _same(_contents(pair.old), _contents(pair.new)):
        return
    old, new, children = pair.old, pair.new, pair.inner()
    loose = [one for one in pair.own_tensors() if not _same(one.old, one.new)]
    unmatched = sorted(_names(old) ^ _names(new))
    if not (old._modules and new._modules):
        yield pair
    elif not pair.name and unmatched:
        raise Unsupported(
            f"Just one of the networks has {unmatched[0]!r}, so their modules cannot be paired."
        )
    elif pair.name and (unmatched or type(old) is not type(new) or _is_one_layer(pair, loose)):
        yield pair
    else:
        yield from loose
        blocks = _blocks(old) if by_block else []
        for child in children:
            if child.old not in blocks:
                yield from _parts(child, by_block)
            elif any(_parts(child, by_block)):
                yield child


def _is_one_layer(pair: _Pair, changed_tensors: list[_Pair]) -> bool:
    """Though it has children: as an adapter's layer, or layers that lost units between them."""
    if hasattr(pair.old, "weight"):
        return True
    is_resized = any(
        type(child.old) is type(child.new) and tensor.old.shape != tensor.new.shape
        for child in pair.inner()
        for tensor in child.inner("_parameters")
    )
    return (is_resized or bool(changed_tensors)) and not any(map(_blocks, pair.old.modules()))


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Its children that repeat one class, and consist of layers. Outside a list, two are chance."""
    whole = [one for one in module.children() if one._modules and not hasattr(one, "weight")]
    least = 2 if isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential) else 3
    counts = Counter(map(type, whole))
    return [one for one in whole if counts[type(one)] >= least]


def _names(module: nn.Module) -> set[str]:
    tables: list[Any] = [module._modules, module._parameters, module._buffers]
    return {key for table in tables for key, value in table.items() if value is not None}


def _contents(module: nn.Module) -> dict[str, object]:
    """Its tensors, packed or not, and its layers' classes and plain settings."""
    found: dict[str, object] = {**dict(module.named_buffers()), **module.state_dict()}
    for name, inner in module.named_modules():
        hooks = len(inner._forward_hooks) + len(inner._forward_pre_hooks)
        found[f"{name}:"] = type(inner).__name__, hooks
        for key, value in vars(inner).items():
            if key[0] != "_" and isinstance(value, int | float | str | tuple | list | dict):
                found[f"{name}:{key}"] = value
    return found


def _same(old: Any, new: Any) -> bool:
    if isinstance(old, dict) and isinstance(new, dict):
        return old.keys() == new.keys() and all(_same(old[key], new[key]) for key in old)
    if isinstance(old, tuple | list) and isinstance(new, tuple | list):
        return len(old) == len(new) and all(map(_same, old, new))
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return as_text(old) == as_text(new)
    if (old.dtype, old.layout) != (new.dtype, new.layout):
        return False
    return old.equal(new) if old.layout == torch.strided else old.to_dense().equal(new.to_dense())


def _with_ties(parts: list[_Pair]) -> dict[str, list[_Edit]]:
    """What each part changes. Whatever both networks share among parts goes with the first."""
    edits: dict[str, list[_Edit]] = {}
    owners: dict[tuple[int, int], str] = {}
    for part in parts:
        if (first := owners.get((id(part.old), id(part.new)))) is not None:
            if first in edits:
                edits[first].append(part.swap)
            continue
        own, is_left = [part.swap], isinstance(part.old, Tensor)
        owners[id(part.old), id(part.new)] = part.name
        for tensor, their_table in [] if is_left else _tensors_within(part):
            if (
                first := owners.setdefault((id(tensor.old), id(tensor.new)), part.name)
            ) != part.name:
                edits[first].append(tensor.swap)
                own.append((their_table, tensor.swap[1], tensor.old))
        with _edited(own[1:]):
            if is_left or not _same(_contents(part.old), _contents(part.new)):
                edits[part.name] = own
    return edits


def _tensors_within(pair: _Pair) -> Iterator[tuple[_Pair, dict[str, Any]]]:
    """Those that differ, each with the table in which the model has it."""
    for kind in ("_parameters", "_buffers"):
        changed = (one for one in pair.inner(kind) if not _same(one.old, one.new))
        yield from ((one, getattr(pair.new, kind)) for one in changed)
    for child in pair.inner():
        yield from _tensors_within(child)


@contextmanager
def _edited(edits: Sequence[_Edit]) -> Iterator[None]:
    before = [(table, key, table[key]) for table, key, _ in edits]
    try:
        for table, key, value in edits:
            table[key] = value
        yield
    finally:
        for table, key, value in before:
            table[key] = value


def _without_wrapper(network: Any) -> Any:
    """peft's model holds the adapted one, which has the names of its base."""
    return network.get_base_model() if hasattr(network, "get_base_model") else network


def _require_swappable(anchor: nn.Module, model: nn.Module) -> None:
    if any(isinstance(one, torch.jit.ScriptModule) for one in (anchor, model)):
        raise Unsupported("TorchScript's modules cannot be swapped. Pass the original networks.")
    (dtype, device), (other_dtype, other_device) = placement(anchor), placement(model)
    if (dtype, device) != (other_dtype, other_device):
        raise Unsupported(
            f"The anchor is {dtype} on {device}, and the model {other_dtype} on {other_device}, so "
            "their modules cannot run together. Give both one device and the wider type."
        )
