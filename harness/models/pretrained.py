"""Models from `save_pretrained` folders, adapters, the Hugging Face hub and timm."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

from torch import nn

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe, is_interruption


def load_pretrained(name: str, trust_remote_code: bool = False) -> nn.Module:
    """With the dtype that it was saved in. All its weights must come from its files."""
    if Path(name).is_file():
        raise FsdError(f"{name} is a file. Name its folder, or give its code with --model.")
    with _loading(name):
        if base := _base_of(name):
            network = load_pretrained(base, trust_remote_code)
            adapted: nn.Module = _library("peft").PeftModel.from_pretrained(network, name)
            return adapted.eval()
        if source := _timm_source(name):
            model: nn.Module = _library("timm").create_model(source, pretrained=True)
            return model.eval()
        return _from_transformers(name, trust_remote_code)


def load_tokenizer(name: str, trust_remote_code: bool = False) -> Any:
    """None if the model comes without one. An adapter has its base model's."""
    with _loading(name):
        if _file(name, "tokenizer_config.json") or _file(name, "tokenizer.json"):
            loader = _library("transformers").AutoTokenizer
            return loader.from_pretrained(name, trust_remote_code=trust_remote_code)
        base = _base_of(name)
    return load_tokenizer(base, trust_remote_code) if base else None


def _from_transformers(name: str, trust_remote_code: bool) -> nn.Module:
    transformers, options = _library("transformers"), {"trust_remote_code": trust_remote_code}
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
    return "/" not in name and not Path(name).exists() and _library("timm").is_model(name)


def _settings(name: str, file: str) -> dict[str, Any]:
    if (path := _file(name, file)) is None:
        raise FsdError(f"{name} is no folder or hub model with a {file}.")
    return dict(json.loads(Path(path).read_bytes()))


def _file(name: str, file: str) -> str | None:
    find = _library("transformers").utils.cached_file
    path: str | None = find(name, file, _raise_exceptions_for_missing_entries=False)
    return path


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise FsdError(
            f"Pretrained models need {name}. Install the extra: pip install '.[pretrained]'"
        ) from error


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
