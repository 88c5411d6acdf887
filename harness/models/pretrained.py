"""Models from `save_pretrained` folders, adapters, the Hugging Face hub and timm."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe, is_interruption
from fsdbench.estimators.basics.extras import library


def load_pretrained(name: str, trust_remote_code: bool = False) -> nn.Module:
    """With the dtype that it was saved in. All its weights must come from its files."""
    if Path(name).is_file():
        raise FsdError(f"{name} is a file. Name its folder, or give its code with --model.")
    with _loading(name):
        if base := _base_of(name):
            network = load_pretrained(base, trust_remote_code)
            adapted: nn.Module = library("peft").PeftModel.from_pretrained(network, name)
            return adapted.eval()
        if source := _timm_source(name):
            model: nn.Module = library("timm").create_model(source, pretrained=True)
            return model.eval()
        return _from_transformers(name, trust_remote_code)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """None if the model comes without one. An adapter has its base model's."""
    with _loading(name):
        if _file(name, "tokenizer_config.json") or _file(name, "tokenizer.json"):
            loader = library("transformers").AutoTokenizer
            return loader.from_pretrained(name, trust_remote_code=trust_remote_code)
        base = _base_of(name)
    return load_tokenizer(base, trust_remote_code) if base else None


def load_shared_tokenizer(names: Sequence[str], trust_remote_code: bool = False) -> Any:
    """The first model's that has one. The others must give its tokens the same numbers."""
    loaded = ((name, load_tokenizer(name, trust_remote_code)) for name in names)
    found = {name: tokenizer for name, tokenizer in loaded if tokenizer is not None}
    if not found:
        return None
    (first, shared), *others = found.items()
    for name, tokenizer in others:
        theirs = tokenizer.get_vocab()
        if any(theirs.get(token, number) != number for token, number in shared.get_vocab().items()):
            raise FsdError(f"The tokenizers of {first} and {name} number their tokens differently.")
    return shared


@dataclass(frozen=True)
class ImageSettings:
    """How a model's training images were prepared. The fields are those of `ReadOptions`."""

    resize: Sequence[int]
    crop: Sequence[int]
    mean: Sequence[float]
    std: Sequence[float]


def image_settings(name: str, network: nn.Module) -> ImageSettings | None:
    """From timm's configuration, or from the file of transformers' image processor."""
    if config := getattr(network, "pretrained_cfg", None):
        side = config["input_size"][-1]
        return ImageSettings(
            [int(side / config["crop_pct"])], [side], config["mean"], config["std"]
        )
    with _loading(name):
        if not _file(name, "preprocessor_config.json"):
            return image_settings(base, network) if (base := _base_of(name)) else None
        found = library("transformers").AutoImageProcessor.from_pretrained(name).to_dict()
    resize = _sides(found["size"]) if found.get("do_resize") else []
    crop = _sides(found["crop_size"]) if found.get("do_center_crop") else []
    if len(resize) == 1 and not crop:  # Images in one batch need one size.
        resize, crop = [int(resize[0] / (found.get("crop_pct") or 1))], resize
    if not found.get("do_normalize"):
        return ImageSettings(resize, crop, (), ())
    return ImageSettings(resize, crop, found["image_mean"], found["image_std"])


def merged(network: Any) -> nn.Module:
    """With any adapter added into the weights, which then have the base model's names."""
    can_merge = hasattr(network, "peft_config") and hasattr(network, "merge_and_unload")
    whole: nn.Module = network.merge_and_unload().requires_grad_() if can_merge else network
    return whole


def _sides(size: dict[str, int]) -> list[int]:
    return [size["shortest_edge"]] if size.get("shortest_edge") else [size["height"], size["width"]]


def _from_transformers(name: str, trust_remote_code: bool) -> nn.Module:
    transformers, options = library("transformers"), {"trust_remote_code": trust_remote_code}
    settings = _settings(name, "config.json")
    kind = getattr(transformers, next(iter(settings.get("architectures") or ()), ""), None)
    if kind is None and "auto_map" in settings:
        if not trust_remote_code:
            raise FsdError(f"{name} brings code of its own. To run it, pass --trust-remote-code.")
        loaders = [loader for loader in settings["auto_map"] if loader.startswith("AutoModel")]
        kind = getattr(transformers, max(loaders, key=len))
    if kind is None:
        raise FsdError(f"The config.json of {name} names no architecture that transformers has.")
    model, found = kind.from_pretrained(name, output_loading_info=True, **options)
    if lacking := sorted(found["missing_keys"]):
        raise FsdError(f"{name} lacks weights such as {lacking[0]!r}, which would be random.")
    network: nn.Module = model.eval()
    return network


def _base_of(name: str) -> str | None:
    if _timm_name(name) or not _file(name, "adapter_config.json"):
        return None
    if not (base := _settings(name, "adapter_config.json").get("base_model_name_or_path")):
        raise FsdError(f"The adapter {name} does not say which model it belongs to.")
    return str(base)


def _timm_source(name: str) -> str | None:
    if _timm_name(name):
        return name
    settings = _settings(name, "config.json")
    if "pretrained_cfg" not in settings or "architectures" in settings:
        return None
    return f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"


def _timm_name(name: str) -> bool:
    """Such as `resnet18.a1_in1k`."""
    return "/" not in name and not Path(name).exists() and library("timm").is_model(name)


def _settings(name: str, file: str) -> dict[str, Any]:
    if (path := _file(name, file)) is None:
        raise FsdError(f"{name} is no folder or hub model with a {file}.")
    return dict(json.loads(Path(path).read_bytes()))


def _file(name: str, file: str) -> str | None:
    find = library("transformers").utils.cached_file
    path: str | None = find(name, file, _raise_exceptions_for_missing_entries=False)
    return path


@contextmanager
def _loading(name: str) -> Iterator[None]:
    try:
        yield
    except FsdError:
        raise
    except Exception as error:  # Each library has errors of its own for a bad name or file.
        if is_interruption(error):
            raise
        raise FsdError(f"Cannot load {name}: {' '.join(describe(error).split())}") from error
