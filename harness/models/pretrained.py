"""Models from `save_pretrained` folders, adapters, the Hugging Face hub and timm.

Each is loaded by its own library. Every weight in its files must be used, and none that it needs
may be missing.
"""

import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.errors import describe, is_interruption
from fsdbench.estimators.basics.extras import library
from fsdbench.estimators.networks.checks import differ

_STEP_COUNTER = "num_batches_tracked"  # BatchNorm's. No output depends on it.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class _Missing:
    """Stands in place of a weight that the files lack, and refuses any use of it.

    So a model serves if only training needs that weight, as with wav2vec 2.0's mask token.
    """

    source: str
    key: str

    def error(self) -> FsdError:
        return FsdError(f"{self.source} lacks weights such as {self.key!r}, which would be random.")

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(name) if name.startswith("_") else self.error()

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> NoReturn:
        raise next(one for one in tree_leaves([args, kwargs]) if isinstance(one, cls)).error()


def load_pretrained(
    name: str, dtype: torch.dtype | None = torch.float32, trust_remote_code: bool = False
) -> nn.Module:
    """In eval mode. A `dtype` of None is the one that it was saved in."""
    if Path(name).is_file():
        raise FsdError(f"{name} is a file. Name its folder, or give its code with --model.")
    if not Path(name).exists() and name.startswith((".", "/", "~")):
        raise FsdError(f"There is no folder {name}.")
    # Casting afterwards would also round what a model keeps in float32, such as frequencies.
    options = {"dtype": dtype or "auto", "trust_remote_code": trust_remote_code}
    network: nn.Module
    with loading(name):
        if _is_timms(name):
            network = _from_timm(name, dtype)
        elif _is_sentence_encoder(name):
            network = _from_sentence_transformers(name, dtype, options)
        elif base_of(name):
            network = _with_adapter(name, dtype, options)
        elif source := _timm_source(name):
            network = _from_timm(source, dtype)
        else:
            network, missing = _from_transformers(name, _own_class(name, options), options)
            _forbid(network, missing, name)
    return network.eval()


def load_tokenizers(names: Sequence[str], trust_remote_code: bool = False) -> list[Any]:
    """The tokenizer of each model that has one. They must give a token the same number."""
    loaded = {name: _tokenizer(name, trust_remote_code) for name in dict.fromkeys(names)}
    found = {name: tokenizer for name, tokenizer in loaded.items() if tokenizer is not None}
    for name, tokenizer in list(found.items())[1:]:
        first, theirs = next(iter(found)), tokenizer.get_vocab()
        if any(theirs.get(token, n) != n for token, n in found[first].get_vocab().items()):
            raise FsdError(f"The tokenizers of {first} and {name} number their tokens differently.")
    return list(found.values())


def known_tokens(network: Any) -> int | None:
    """The rows of its table of tokens. None if it has none, as a model that hashes characters."""
    with suppress(NotImplementedError):
        table = getattr(network.get_input_embeddings(), "weight", None)
        return len(table) if table is not None and table.ndim == 2 else None
    return None


def has_adapter(network: nn.Module) -> bool:
    """One that peft can add into the weights. A soft prompt is none."""
    return hasattr(network, "active_peft_config") and hasattr(network, "merge_and_unload")


def merged(network: Any) -> nn.Module:
    """With its adapter added into the weights, if peft can. They then have the base's names."""
    if not has_adapter(network):
        return network  # type: ignore[no-any-return]
    with warnings.catch_warnings(action="ignore"):  # `survives_merging` has the last word.
        try:
            whole: nn.Module = network.merge_and_unload().requires_grad_()
        except (NotImplementedError, ValueError):  # peft cannot merge this kind.
            return network  # type: ignore[no-any-return]
    return whole


def merged_encoder(encoder: Any, name: str, trust_remote_code: bool) -> nn.Module:
    """`merged` for a sentence encoder, which holds its adapter without peft's model around it."""
    inner, options = encoder.transformers_model, {"trust_remote_code": trust_remote_code}
    with loading(name):
        whole = merged(_with_adapter(name, inner.dtype, options | {"dtype": inner.dtype}))
    path = next(path for path, module in encoder.named_modules() if module is inner)
    encoder.set_submodule(path, whole.to(inner.device).eval())
    return encoder  # type: ignore[no-any-return]


def processor_source(name: str) -> tuple[str, str | None] | None:
    """The model and revision that have its processor's files: an adapter's may be its base."""
    source: tuple[str, str | None] | None = name, None
    while source and not any(find_file(source[0], file, source[1]) for file in _PROCESSOR_FILES):
        source = base_of(source[0])
    return source


def survives_merging(before: Tensor, after: Tensor) -> bool:
    """An adapter on a layer that shares its weights would be merged into the other layer too."""
    return not differ(before, after, 2e-5)


def base_of(name: str) -> tuple[str, str | None] | None:
    """An adapter's base model, and its revision."""
    if _is_timms(name) or not find_file(name, "adapter_config.json"):
        return None
    config = library("peft").PeftConfig.from_pretrained(name)
    if not config.base_model_name_or_path:
        raise FsdError(f"The adapter {name} does not say which model it belongs to.")
    return config.base_model_name_or_path, config.revision


def find_file(name: str, file: str, revision: str | None = None) -> str | None:
    if _is_timms(name):
        return None
    find = library("transformers").utils.cached_file
    path: str | None = find(
        name, file, revision=revision, _raise_exceptions_for_missing_entries=False
    )
    return path


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except FsdError:
        raise
    except Exception as error:  # Each library has errors of its own for a bad name or file.
        if is_interruption(error):
            raise
        raise FsdError(f"Cannot load {name}: {' '.join(describe(error).split())}") from error


def _from_transformers(name: str, kind: Any, options: dict[str, Any]) -> tuple[Any, list[str]]:
    """Also gives the weights that its files lack."""
    model, found = kind.from_pretrained(name, output_loading_info=True, **options)
    if unused := _unused(model, found["unexpected_keys"], name, options):
        raise FsdError(
            f"{name} has weights such as {unused[0]!r}, for which its config.json builds no layer. "
            "Correct that file. If they are not meant to be used, load the model and save it again."
        )
    return model, sorted(found["missing_keys"])


def _unused(model: Any, keys: set[str], name: str, options: dict[str, Any]) -> list[str]:
    """The keys, less those of a head for another task, which a model leaves out on purpose."""
    transformers, prefix = library("transformers"), f"{model.base_model_prefix}."
    left = {key.removeprefix(prefix) for key in keys if not key.endswith(_STEP_COUNTER)}
    builders: list[Callable[[Any], Any]] = [
        transformers.AutoModel.from_config,
        transformers.AutoModelForPreTraining.from_config,
        lambda config: _own_class(name, options)(config),
    ]
    for build in builders:
        if not left:
            break
        # An error means that the architecture has no such class.
        with suppress(FsdError, TypeError, ValueError), torch.device("meta"):
            left -= {key.removeprefix(prefix) for key in build(model.config).state_dict()}
    return sorted(key for key in keys if key.removeprefix(prefix) in left)


def _forbid(network: nn.Module, missing: Sequence[str], source: str) -> None:
    for key in missing:
        if not key.endswith(_STEP_COUNTER):
            path, _, name = key.rpartition(".")
            delattr(module := network.get_submodule(path), name)
            setattr(module, name, _Missing(source, key))


def _own_class(name: str, options: dict[str, Any]) -> Any:
    transformers = library("transformers")
    settings = _settings(name, "config.json", options.get("revision"))
    kind = getattr(transformers, next(iter(settings.get("architectures") or ()), ""), None)
    if kind is None and "auto_map" in settings:
        if not options["trust_remote_code"]:
            raise FsdError(f"{name} brings code of its own. To run it, pass --trust-remote-code.")
        loaders = [loader for loader in settings["auto_map"] if loader.startswith("AutoModel")]
        kind = getattr(transformers, max(loaders, key=len))
    if kind is None:
        raise FsdError(f"The config.json of {name} names no architecture that transformers has.")
    return kind


def _with_adapter(name: str, dtype: torch.dtype | None, options: dict[str, Any]) -> nn.Module:
    """As peft's Auto classes load it, which would not tell us of weights that do not fit."""
    peft, (base, revision) = library("peft"), base_of(name) or ("", None)
    config, weights = peft.PeftConfig.from_pretrained(name), peft.load_peft_weights(name, "cpu")
    try:
        is_adapted = base_of(base) is not None
        is_timms = not is_adapted and (_is_timms(base) or _timm_source(base, revision) is not None)
    except (FsdError, OSError, ValueError) as error:
        raise FsdError(
            f"Cannot load {base}, the base of {name}. Correct base_model_name_or_path in its "
            f"adapter_config.json. {describe(error)}"
        ) from error
    if is_adapted or is_timms:
        network, missing = load_pretrained(base, dtype, options["trust_remote_code"]), list[str]()
    else:
        network, missing = _adapters_base(config, base, options | {"revision": revision}, weights)
    lacking = [key for key in missing if not any(saved.endswith(f".{key}") for saved in weights)]
    _forbid(network, lacking, f"{name}, with its base {base},")
    with warnings.catch_warnings(action="ignore"):  # What it warns of is checked here.
        adapted = peft.PeftModel.from_pretrained(network, name, config=config, torch_device="cpu")
        needed = peft.get_peft_model_state_dict(adapted, save_embedding_layers=False)
    if lacking := sorted(needed.keys() - weights.keys()):
        raise _Missing(name, lacking[0]).error()
    # Whole layers that peft saves beside the adapter have their names without the adapter's.
    own = {key.replace(f".{adapted.active_adapter}.", ".") for key in adapted.state_dict()}
    if unused := sorted(weights.keys() - needed.keys() - own):
        raise FsdError(
            f"{name} has weights such as {unused[0]!r}, for which its adapter_config.json builds "
            "no layer."
        )
    whole: nn.Module = adapted
    return whole


def _adapters_base(
    config: Any, base: str, options: dict[str, Any], weights: dict[str, Tensor]
) -> tuple[Any, list[str]]:
    """In the class that the adapter's task names, with the sizes that its weights have."""
    peft, transformers = library("peft"), library("transformers")
    wrapper = peft.MODEL_TYPE_TO_PEFT_MODEL_MAPPING.get(config.task_type)
    recorded = (config.auto_mapping or {}).get("base_model_class", "")
    kind = wrapper and getattr(peft, f"Auto{wrapper.__name__}")._target_class
    settings = transformers.AutoConfig.from_pretrained(base, **options)
    # Speech and vision-language models are tuned under the tasks of text, whose classes lack them.
    if kind is None or not (type(settings) in kind._model_mapping or hasattr(settings, "auto_map")):
        kind = getattr(transformers, recorded, None) or _own_class(base, options)
    network, missing = _from_transformers(base, kind, options)

    def other_sizes(size: int) -> set[int]:
        """What the adapter's own copies of whole layers have on a first axis of this size."""
        own = {k: v for k, v in network.state_dict().items() if v.shape[:1] == (size,)}
        pairs = (
            (k.removeprefix("base_model.model.").replace(".base_layer", ""), v)
            for k, v in weights.items()
        )
        return {len(value) for key, value in pairs if key in own} - {size}

    if classes := other_sizes(network.config.num_labels):
        resized = {"num_labels": classes.pop(), "ignore_mismatched_sizes": True}
        network, missing = _from_transformers(base, kind, options | resized)
    if (size := known_tokens(network)) and (tokens := other_sizes(size)):
        network.resize_token_embeddings(tokens.pop(), mean_resizing=False)
    return network, missing


def _is_sentence_encoder(name: str) -> bool:
    """A reranker's folder may have modules too, and is a classifier of transformers'."""
    if not find_file(name, "modules.json"):
        return False
    file = "config_sentence_transformers.json"
    kind = _settings(name, file).get("model_type") if find_file(name, file) else None
    if kind not in (None, "SentenceTransformer", "CrossEncoder"):
        raise FsdError(f"{name} is a {kind}, and not a sentence encoder with one vector a text.")
    return kind != "CrossEncoder"


def _from_sentence_transformers(
    name: str, dtype: torch.dtype | None, options: dict[str, Any]
) -> nn.Module:
    """It does not tell of weights that do not fit, so its transformer is also loaded by itself."""
    own = {"trust_remote_code": options["trust_remote_code"], "device": "cpu"}
    kind = library("sentence_transformers").SentenceTransformer
    encoder: Any = kind(name, model_kwargs={"dtype": options["dtype"]}, **own)
    if (inner := encoder.transformers_model) is None:
        raise FsdError(
            f"{name} has static embeddings, and no transformer. Their inputs have no row for each "
            "text, which fsdbench needs."
        )
    if base_of(name):
        _with_adapter(name, dtype, options)
    else:
        folder = json.loads(Path(find_file(name, "modules.json") or "").read_bytes())[0]["path"]
        missing = _from_transformers(name, type(inner), options | {"subfolder": folder})[1]
        _forbid(inner, missing, name)
    loaded: nn.Module = encoder
    return loaded


def _from_timm(source: str, dtype: torch.dtype | None) -> nn.Module:
    network: nn.Module = library("timm").create_model(source, pretrained=True)
    return network if dtype is None else network.to(dtype)


def _timm_source(name: str, revision: str | None = None) -> str | None:
    settings = _settings(name, "config.json", revision)
    if "pretrained_cfg" not in settings or "architectures" in settings:
        return None
    return f"local-dir:{name}" if Path(name).is_dir() else f"hf-hub:{name}"


def _is_timms(name: str) -> bool:
    """Such as `resnet18.a1_in1k`."""
    return "/" not in name and not Path(name).exists() and library("timm").is_model(name)


def _tokenizer(name: str, trust_remote_code: bool, revision: str | None = None) -> Any:
    """None if the model comes without one. An adapter has its base model's."""
    with loading(name):
        if any(find_file(name, f, revision) for f in ("tokenizer_config.json", "tokenizer.json")):
            load = library("transformers").AutoTokenizer.from_pretrained
            return load(name, revision=revision, trust_remote_code=trust_remote_code)
        base = base_of(name)
    return _tokenizer(base[0], trust_remote_code, base[1]) if base else None


def _settings(name: str, file: str, revision: str | None = None) -> dict[str, Any]:
    if (path := find_file(name, file, revision)) is None:
        raise FsdError(f"{name} is no folder or hub model with a {file}.")
    return dict(json.loads(Path(path).read_bytes()))
