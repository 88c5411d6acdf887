"""What a model's own library says about it. No library is imported for a model of another."""

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from torch import nn

from fsdbench.estimators.basics.errors import FsdError


def runner_of(network: nn.Module) -> nn.Module:
    """`DataParallel`'s replicas would run in other threads, where no call can be watched."""
    return network.module if isinstance(network, nn.DataParallel) else network


def config_of(network: nn.Module) -> Any:
    """transformers' configuration, also through an adapter. None for a plain module."""
    inner = runner_of(network)
    config = getattr(inner, "config", None)
    is_theirs = config is not None and _is_a(config, "transformers", "PreTrainedConfig")
    return config if is_theirs and not is_sentence_encoder(inner) else None


def is_sentence_encoder(network: nn.Module) -> bool:
    return _is_a(network, "sentence_transformers", "SentenceTransformer")


def is_encoder_decoder(network: nn.Module) -> bool:
    return bool(getattr(getattr(network, "config", None), "is_encoder_decoder", False))


def writes_targets(network: Any) -> bool:
    """Whether it is an encoder-decoder whose labels are a text. A classifier's are not."""
    return is_encoder_decoder(network) and getattr(network, "can_generate", lambda: True)()


def main_input(network: nn.Module) -> str | None:
    """Such as `input_ids` or `input_features`. None for a plain module."""
    return getattr(network, "main_input_name", None) if config_of(network) is not None else None


def setting(network: nn.Module, name: str) -> Any:
    """From the configuration, or else from its part for text, or from the generation settings."""
    config: Any = getattr(network, "config", None)
    text = config.get_text_config(decoder=True) if config_of(network) is not None else None
    places = config, text, getattr(network, "generation_config", None)
    return next((v for place in places if (v := getattr(place, name, None)) is not None), None)


def pad_id_of(network: nn.Module) -> int:
    """Some classifiers find a text's end by this token, and not by the mask."""
    found = setting(network, "pad_token_id")
    return found if isinstance(found, int) and found >= 0 else 0


def distinct_pad_id(network: nn.Module) -> int | None:
    """A Hugging Face model's padding token, unless that also begins or ends a text."""
    if config_of(network) is None:
        return None
    pad_id, *others = (setting(network, f"{name}_token_id") for name in ("pad", "bos", "eos"))
    taken = [n for one in others for n in (one if isinstance(one, list) else [one])]
    return pad_id if isinstance(pad_id, int) and pad_id not in taken else None


def argument_names(network: nn.Module) -> set[str] | None:
    """What `forward` names, and what the modules do to which it may pass further keywords.

    None if that cannot be told, as for a traced module.
    """
    try:
        named, passes_on = _arguments(network)
    except ValueError:
        return None
    if passes_on:
        kinds = {type(m): m for m in network.modules() if not _is_torchs(m)}
        named = named.union(*(_arguments(module)[0] for module in kinds.values()))
    return named


def takes_any_keyword(network: nn.Module) -> bool:
    return argument_names(network) is not None and _arguments(network)[1]


def label_names(network: nn.Module) -> set[str]:
    """The entries of a batch that only the model's loss reads."""
    found = {"label", "labels", "shift_labels"}
    for module in network.modules():
        if _is_a(module, "transformers", "PreTrainedModel"):
            return found.union(sys.modules["transformers"].utils.find_labels(type(module)))
    return found


def class_names(network: nn.Module) -> tuple[str, ...] | None:
    """In the order of the logits. None unless someone has named the classes."""
    names = getattr(config_of(network), "id2label", None) or {}
    ordered = tuple(str(names[number]).casefold() for number in sorted(names, key=int))
    return None if all(name == f"label_{n}" for n, name in enumerate(ordered)) else ordered


def class_order(anchors: Iterable[str], network: nn.Module) -> list[int] | None:
    """Where the network has each of the anchor's classes. None: in the same place."""
    wanted, own = tuple(anchors), class_names(network)
    if own is None or len(own) != len(wanted):
        return None
    moved = [name for name, other in zip(wanted, own, strict=True) if name != other and name in own]
    if not moved:
        return None
    if set(own) != set(wanted) or len(set(own)) < len(own):
        raise FsdError(
            f"The class {moved[0]!r} has another number in the model than in the anchor, and their "
            "other classes cannot be matched by name. Give both the same names in config.id2label."
        )
    return [own.index(name) for name in wanted]


def _arguments(module: nn.Module) -> tuple[set[str], bool]:
    parameters = inspect.signature(module.forward).parameters.values()
    named = {p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    return named, any(p.kind == p.VAR_KEYWORD for p in parameters)


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.")


def _is_a(value: object, library: str, kind: str) -> bool:
    return library in sys.modules and isinstance(value, getattr(sys.modules[library], kind, ()))
