"""The keys that go without saying, for batches and models in Hugging Face's style."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from fsdbench.estimators.inputs.picking import ATTENTION_MASK, IGNORED, LABELS, Picker
from fsdbench.estimators.inputs.selection import Key, Keys

_MAIN_INPUTS = ("input_ids", "pixel_values")
_FURTHER_INPUTS = (
    *(ATTENTION_MASK, "token_type_ids", "position_ids", "pixel_mask"),
    *("decoder_input_ids", "decoder_attention_mask"),
)
_CAUSAL = ("ForCausalLM", "LMHeadModel")


def usual_picker(
    network: nn.Module, item: Any, input_key: Keys | None, label_key: Key | None
) -> Picker:
    """For data whose first batch is `item`. It has no mask yet, since that depends on outputs."""
    picker = Picker(input_key, label_key)
    if not isinstance(item, Mapping):
        return picker
    main = [name for name in _MAIN_INPUTS if name in item]
    if ATTENTION_MASK in item or (input_key is None and main):
        picker = replace(picker, pad_id=pad_id_of(network))
    if input_key is None and main:
        present = {*item, *[ATTENTION_MASK] * ("input_ids" in item)}
        names = [*main, *(n for n in _FURTHER_INPUTS if n in present and _takes(network, n))]
        if is_encoder_decoder(network) and "decoder_input_ids" not in item and LABELS in item:
            names.append(LABELS)  # The model makes its decoder's inputs from them.
        if label_key is None:
            label_key = next((name for name in (LABELS, "label") if name in item), None)
        picker = replace(picker, input_key=names if names[1:] else names[0], label_key=label_key)
    return picker


def usual_mask(network: nn.Module, item: Any, picker: Picker) -> Key | None:
    """The entry that says which positions of the outputs are real, if they have such positions."""
    if not isinstance(item, Mapping) or picker.pad_id is None:
        return None
    if is_encoder_decoder(network):
        return next((name for name in ("decoder_attention_mask", LABELS) if name in item), None)
    return ATTENTION_MASK if {ATTENTION_MASK, "input_ids"} & item.keys() else None


def predicts_next(network: nn.Module, item: Any, picker: Picker) -> bool:
    """Whether it is a causal model: by its class, or else by labels that repeat its tokens."""
    inputs, _, labels, _ = picker(item)
    ids = inputs.get("input_ids", inputs.get(0))
    if ids is None or labels is None or ids.is_floating_point() or ids.ndim != 2:
        return False
    if labels.shape != ids.shape:
        return False
    if hasattr(network, "config"):
        kinds = (kind for module in network.modules() for kind in type(module).__mro__)
        if any(kind.__module__.startswith("transformers.models") for kind in kinds):
            return is_causal(network)
    return bool(((labels == ids) | (labels == IGNORED)).all())


def is_causal(network: nn.Module) -> bool:
    return causal_model(network) is not None


def causal_model(network: nn.Module) -> nn.Module | None:
    """The module that is a causal language model by its class. An adapter's wrapper comes first."""
    for module in network.modules():
        if any(kind.__name__.endswith(_CAUSAL) for kind in type(module).__mro__):
            return module
    return None


def is_encoder_decoder(network: nn.Module) -> bool:
    return bool(getattr(getattr(network, "config", None), "is_encoder_decoder", False))


def pad_id_of(network: nn.Module) -> int:
    """Some classifiers find a text's end by this token, and not by the mask."""
    found = getattr(getattr(network, "config", None), "pad_token_id", None)
    return found if isinstance(found, int) and found >= 0 else 0


def _takes(network: nn.Module, name: str) -> bool:
    try:
        parameters = inspect.signature(network.forward).parameters
    except ValueError:  # Traced modules have none.
        return name == ATTENTION_MASK
    return name in parameters or any(p.kind == p.VAR_KEYWORD for p in parameters.values())
