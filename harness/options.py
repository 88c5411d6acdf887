"""The options of `run`, `tune`, `measure`, `drift` and `merge`. Each is declared only here.

The field `data_dir` is the flag `--data-dir`, and the keyword `data_dir` of `run_experiments`.
This module imports no torch, so that `--help` and a wrong call are answered at once.
"""

# ruff: noqa: RUF009  (`flag` gives a field, and not a default that instances would share.)

import glob
import math
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import MISSING, Field, dataclass, field, fields
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, get_origin

import pydantic

from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.options import split_specs

if TYPE_CHECKING:
    from fsdbench.datasets.readers.interface import ReadOptions

SAVED = "saved"
"""The `--dtype` under which each model runs as it was saved."""

_DTYPES = ("float32", "bfloat16", "float16", "float64", SAVED)
_Seeds = Annotated[
    list[Annotated[int, pydantic.Field(ge=0, lt=10**15)]], pydantic.Field(min_length=1)
]
_NUMBERS_AS_TEXT = pydantic.ConfigDict(coerce_numbers_to_str=True)


@dataclass(frozen=True)
class Flag:
    """How an option is given. A tuple's flag is repeatable, unless it has a `parse`."""

    help: str | None
    metavar: str | None = None
    least: int | None = None
    parse: Callable[[Any], Any] | None = None
    """Reads the flag's text, or a value from Python. Its `ValueError` says what the flag takes."""
    spelling: str | None = None
    """If it is not the field's name."""
    positional: bool = False
    """Without `help`, it is hidden."""


def flag(help: str | None, default: object = None, **details: Any) -> Any:
    """A field with a `Flag`. With the default `MISSING`, it is required."""
    return field(default=default, metadata={"flag": Flag(help, **details)})


def spelled(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _numbers(kind: type[float], given: Any) -> Any:
    if not isinstance(given, str):
        return given
    try:
        return tuple(map(kind, re.split("[,x×]", given.strip("()[] ,"))))
    except ValueError:
        numbers = "whole numbers" if kind is int else "numbers"
        raise ValueError(f"{numbers} with commas between") from None


_sizes, _reals = partial(_numbers, int), partial(_numbers, float)


def _seeds(given: Any) -> list[int]:
    try:
        seeds = given.split(",") if isinstance(given, str) else given
        return sorted(set(pydantic.TypeAdapter(_Seeds).validate_python(seeds)))
    except ValueError:
        raise ValueError("a list of whole numbers from 0 up, such as 20,21, not a count") from None


def _estimators(given: Any) -> Any:
    return split_specs(given) if isinstance(given, str) else given


def _name_or_position(given: Any) -> Any:
    return int(given) if str(given).removeprefix("-").isdecimal() else given


def _output_key() -> Any:
    words = "Picks from a dict or tuple output: a name or position."
    return flag(words, metavar="KEY", parse=_name_or_position)


def _device(given: Any) -> Any:
    if not re.fullmatch(r"(cpu|cuda)(:\d+)?", str(given)):
        raise FsdError.unknown("device", str(given), ["cpu", "cuda", "cuda:0"])
    return "cpu" if str(given).startswith("cpu") else str(given)


@dataclass(frozen=True, kw_only=True)
class Options:
    """Checks each value, and gives it its field's type. None stands for the default."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            is_default = value is None or value is option.default
            object.__setattr__(
                self, option.name, option.default if is_default else _typed(option, value)
            )

    @classmethod
    def of(cls, **given: Any) -> Self:
        """The same as the constructor, but it suggests a name for a misspelt one."""
        known = [option.name for option in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise FsdError.unknown("option", unknown[0], known)
        return cls(**given)

    @property
    def given(self) -> set[str]:
        """The names of those that differ from their defaults."""
        return {one.name for one in fields(self) if getattr(self, one.name) != one.default}

    def _require(self, needed: str, *names: str) -> None:
        for name in names:
            if name in self.given and needed not in self.given:
                raise FsdError(f"{spelled(name)} has no effect without {spelled(needed)}.")


def _typed(option: "Field[Any]", given: Any) -> Any:
    details, value = option.metadata["flag"], given
    kind: Any = option.type
    if details.parse is not None:
        try:
            value = details.parse(given)
        except ValueError as error:
            raise FsdError(f"{spelled(option.name)} takes {error}; got {given!r}.") from None
    if takes_several(option) and (isinstance(value, str) or not isinstance(value, Iterable)):
        value = [value]
    elif isinstance(value, os.PathLike) and kind == str | None:
        value = os.fspath(value)
    if details.least is not None:
        kind = Annotated[kind, pydantic.Field(ge=details.least)]
    try:
        return pydantic.TypeAdapter(kind, config=_NUMBERS_AS_TEXT).validate_python(value)
    except pydantic.ValidationError as error:
        raise FsdError(f"{option.name}={given!r}: {error.errors()[0]['msg']}.") from error


def takes_several(option: "Field[Any]") -> bool:
    return tuple in map(get_origin, (option.type, *getattr(option.type, "__args__", ())))


@dataclass(frozen=True, kw_only=True)
class FileOptions(Options):
    """How to read the user's data: the fields of `ReadOptions`. `docs/files.md` explains them."""

    target: str | None = flag(
        "The labels' column (name, number from 1, or last) or array.", metavar="COLUMN"
    )
    labels: str | None = flag("Labels in a separate .npy or IDX file.", metavar="FILE")
    array: str | None = flag(
        "The inputs' array, tensor or column; or a spreadsheet's sheet.", metavar="NAME"
    )
    columns: tuple[str, ...] = flag(
        "The inputs, in the network's order; or a pair of texts.", (), metavar="COLUMNS"
    )
    drop: tuple[str, ...] = flag(
        "Columns that are no inputs, such as id,date.", (), metavar="COLUMNS"
    )
    keep: tuple[str, ...] = flag(
        "Inputs, though they look like row numbers.", (), metavar="COLUMNS"
    )
    header: bool | None = flag("Whether a table's first row names its columns.")
    skip_rows: int = flag("Lines to skip above a table.", 0, metavar="N")
    delimiter: str | None = flag(
        "One character, tab or space; none for lines of text.", metavar="CHAR"
    )
    decimal: str | None = flag("The decimal mark: . or ,", metavar="MARK")
    encoding: str | None = flag("A table's encoding, such as cp1251.", metavar="NAME")
    values: str | None = flag("pixels (scaled to [0, 1]), raw or tokens.", metavar="KIND")
    channels: str | None = flag("The file's channel axis: first, last or none.", metavar="WHERE")
    shape: tuple[int, ...] = flag(
        "One example's shape, such as 784 or 1,28,28.", (), metavar="SIZES", parse=_sizes
    )
    mean: tuple[float, ...] = flag(
        "Subtracted from each channel or column.", (), metavar="NUMBERS", parse=_reals
    )
    std: tuple[float, ...] = flag(
        "Then divides each channel or column.", (), metavar="NUMBERS", parse=_reals
    )
    resize: tuple[int, ...] = flag(
        "Resize images: the shorter side, or HEIGHT,WIDTH.", (), metavar="SIZE", parse=_sizes
    )
    crop: tuple[int, ...] = flag(
        "Then crop their centre: one side, or HEIGHT,WIDTH.", (), metavar="SIZE", parse=_sizes
    )
    color: str | None = flag("Convert images to gray or rgb.", metavar="MODE")
    exif: str | None = flag("apply or ignore the rotation that photos record.", metavar="WHAT")
    alpha: str | None = flag("drop transparency, or put images on white or black.", metavar="WHAT")

    @property
    def reading(self) -> "ReadOptions":
        from fsdbench.datasets.readers.interface import ReadOptions

        return ReadOptions(**{one.name: getattr(self, one.name) for one in fields(FileOptions)})


@dataclass(frozen=True, kw_only=True)
class ModelOptions(FileOptions):
    """What every command takes to load the user's networks, and to feed them the data."""

    model: str | None = flag(
        "The code, for plain checkpoints. Pretrained models need none.", metavar="FILE.py:FACTORY"
    )
    key: str | None = flag("Where the weights are in a checkpoint. Or CKPT:KEY.")
    unpickle: bool = flag("Let checkpoints run code. For trusted files only.", False)
    trust_remote_code: bool = flag("Run code that a model brings with it.", False)
    max_length: int | None = flag(
        "Tokens in an example. Default for text: 512; in run, 64.", least=2
    )
    mask_key: str | None = flag(
        "The file's mask of the positions that count, or none for all. Default: those that "
        "predict a label or an answer.",
        metavar="KEY",
    )
    device: str = flag("cpu, cuda or cuda:N.", "cpu", parse=_device)


@dataclass(frozen=True, kw_only=True)
class ProblemOptions(ModelOptions):
    """The options of `run` that choose its problem: the data, the network and the anchor."""

    data_dir: Path | None = flag("Where real data lies. Default: ~/.cache/fsdbench.")
    dataset: str | None = flag("Data in place of the profile's.")
    data: Path | None = flag("Your task 1: arrays, a table, images or text.", metavar="FILE")
    later: tuple[Path, ...] = flag(
        "Task 2, and so on. Repeatable. Default: derived.", (), metavar="FILE"
    )
    loss: str | None = flag("cross-entropy, binary or squared. Default: by the shapes.")
    network: str | None = flag("A registered network in place of the data set's.")
    model: str | None = flag(
        "Your network. Or a pretrained model's folder or name.", metavar="FILE.py:FACTORY"
    )
    float64: bool = flag("Run it in double precision.", False)
    anchor: str | None = flag("Weights for task 1. Default: train them.", metavar="CKPT")
    mask_key: str | None = flag("Count a chat's prompts too.", metavar="none")

    def __post_init__(self) -> None:
        super().__post_init__()
        for pair in ("data dataset", "data data_dir", "model network", "later labels"):
            if self.given >= set(pair.split()):
                raise FsdError(f"Give {' or '.join(map(spelled, pair.split()))}, not both.")
        of_files = [one.name for one in fields(FileOptions)]
        self._require("data", "later", "loss", "max_length", "mask_key", *of_files)
        self._require("model", "float64", "trust_remote_code")
        self._require("anchor", "key", "unpickle")
        if self.data is not None and self.model is None and self.network is None:
            raise FsdError("--data needs a network: --model FILE.py:FACTORY, or --network NAME.")
        if self.is_pretrained and self.anchor is not None:
            raise FsdError("A pretrained --model is its own anchor. Leave out --anchor.")

    @property
    def is_pretrained(self) -> bool:
        return self.model is not None and not re.search(r"\.py(:|$)", self.model)

    @property
    def has_own_parts(self) -> bool:
        """Whether the user brings data files, a network or an anchor."""
        return bool(self.given & {"data", "network", "model", "anchor"})

    @property
    def is_left_to_the_profile(self) -> bool:
        return self.dataset is None and not self.has_own_parts


@dataclass(frozen=True, kw_only=True)
class RunOptions(ProblemOptions):
    """What `run`, `tune` and `run_experiments` take. An experiment gets `request.options`."""

    experiments: tuple[str, ...] = flag(
        "Experiments such as fidelity, or figures and tables of the papers such as figure-3a. "
        "`fsdbench list` shows them. Default: all.",
        (),
        positional=True,
    )
    profile: str = flag("quick, standard or paper.", "quick")
    out: Path = flag("The result folder to add to.", Path("results"))
    estimators: tuple[Any, ...] | None = flag(
        "Such as 'coreset[size=10|40],ntk'. Default: all.", parse=_estimators
    )
    """From Python, also instances and classes."""
    against: tuple[Any, ...] | None = flag(
        "Rivals to run too, for a paired test of each estimator.",
        metavar="RIVALS",
        parse=_estimators,
    )
    fits: int | None = flag(
        "Of a random estimator in fidelity. Default: 3 to 20, by its cost.", least=2
    )
    published: bool = flag("Start --out from the published results.", False)
    seeds: tuple[int, ...] | None = flag("A list such as 20,21, not a count.", parse=_seeds)
    distance: str | None = flag(
        "Default: euclidean; kl for text and Hugging Face classifiers; tuned in continual."
    )
    plugin: tuple[Path, ...] = flag(
        "Registers methods, distances, data sets or networks. Repeatable.", (), metavar="FILE"
    )
    tuned: Path | None = flag("Tuned strengths. Default: tuned.toml in --out.", metavar="FILE")
    dry_run: bool = flag("List the jobs and their cost, and run none.", False)
    missing: bool = flag("Run only the pieces that --out lacks.", False)
    jobs: int | None = flag(
        "Processes. Default: one a core, up to 8; with --slurm, no limit.", least=1
    )
    timeout: float | None = flag("Stop a job that takes longer.", metavar="SECONDS")
    slurm: bool = flag("Send the jobs to Slurm, as arrays.", False)
    partition: str | None = flag("Slurm's partition. Default: Slurm's default.")
    time: int | None = flag("For each Slurm job. Default: 120.", metavar="MINUTES", least=1)
    gpus: int | None = flag("For each Slurm job. Default: 1 with --device cuda.", least=1)
    memory: int | None = flag("For each Slurm job. Default: 8.", metavar="GB", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require("estimators", "against")
        self._require("slurm", "partition", "time", "gpus", "memory")
        if self.timeout is not None and not 0 < self.timeout < math.inf:
            raise FsdError(f"--timeout takes a positive number of seconds, not {self.timeout:g}.")
        if self.timeout is not None and self.slurm:
            raise FsdError("With --slurm, --time limits a job, in minutes. Leave --timeout out.")
        if self.gpus and self.device == "cpu":
            raise FsdError("--gpus has no effect without --device cuda.")
        if self.partition is not None and not re.fullmatch(r"[\w.,-]+", self.partition):
            raise FsdError(f"{self.partition!r} cannot name a partition.")

    @property
    def tuned_file(self) -> Path:
        return self.tuned or self.out / "tuned.toml"


@dataclass(frozen=True, kw_only=True)
class ComparisonOptions(ModelOptions):
    """What `drift` and `measure` share."""

    anchor: str = flag("The weights or pretrained model to measure from.", MISSING, metavar="CKPT")
    data: Path = flag(
        "Arrays, a table, an image folder, text, chats or token ids.", MISSING, metavar="FILE"
    )
    as_json: bool = flag("Print JSON.", False, spelling="--json")
    distance: str | None = flag("Default: what suits a Hugging Face model, else euclidean.")
    temperature: float = flag("For a distance of logits.", 1.0)
    per: str | None = flag("example or position. Default: position for a language model.")
    layer: str | None = flag("Compare this submodule's output.")
    class_axis: int | None = flag("Default: the one that the labels or the last layer show.")
    output_key: str | int | None = _output_key()
    dtype: str | None = flag("Such as bfloat16, or saved for each as it is. Default: float32.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dtype not in (None, *_DTYPES):
            raise FsdError.unknown("dtype", str(self.dtype), _DTYPES)
        if self.model is None and self.given & {"key", "unpickle"}:
            raise FsdError("--key and --unpickle are for plain checkpoints, which need --model.")


@dataclass(frozen=True, kw_only=True)
class DriftOptions(ComparisonOptions):
    anchor: str = flag(
        "A save_pretrained folder, an adapter, or a hub or timm name.", MISSING, positional=True
    )
    others: tuple[str, ...] = flag(
        "The model that has moved, or several.", MISSING, metavar="MODEL...", positional=True
    )
    by_layer: bool = flag("Show which modules cause the drift.", False)
    max_mean: float | None = flag("Exit with 1 if a model's mean is above this.", metavar="X")
    worst: int = flag("How many of the worst inputs to show.", 5, least=0)
    batch_size: int | None = flag("The most rows in a pass.", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_mean is not None and not 0 <= self.max_mean < math.inf:
            raise FsdError(f"--max-mean takes a number from 0 up, not {self.max_mean:g}.")


@dataclass(frozen=True, kw_only=True)
class MergeOptions(ModelOptions):
    models: tuple[str, ...] = flag(
        "Fine-tuned from one base: folders, adapters, or hub or timm names.",
        MISSING,
        metavar="MODEL MODEL...",
        positional=True,
    )
    out: Path = flag("A new folder for the merged model.", MISSING, metavar="FOLDER")
    data: tuple[Path, ...] = flag(
        "Once for each model, in their order. Causal language models need none.", (), metavar="FILE"
    )
    estimator: str | None = flag(
        "What is minimized, such as ewc. Default: self-sample; with data, exact or coreset.",
        metavar="NAME",
    )
    steps: int | None = flag("Default: 1000, and down to 200 for a large model.", least=1)
    lr: float | None = flag("Adam's rate. Default: short trials find one.")
    dtype: str = flag("What the result is saved in, such as bfloat16.", "float32")
    output_key: str | int | None = _output_key()
    plugin: tuple[Path, ...] = flag("Registers estimators. Repeatable.", (), metavar="FILE")

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.models) < 2:
            raise FsdError("Name at least two models to merge.")
        if self.data and len(self.data) != len(self.models):
            raise FsdError(
                f"Give --data once for each of the {len(self.models)} models, in their order. One "
                "file may be named several times."
            )
        if self.lr is not None and not 0 < self.lr < math.inf:
            raise FsdError(f"--lr takes a positive number, not {self.lr:g}.")
        if self.dtype not in _DTYPES[:3]:
            raise FsdError.unknown("dtype", self.dtype, _DTYPES[:3])
        self._require("data", "max_length", "mask_key", *(one.name for one in fields(FileOptions)))


@dataclass(frozen=True, kw_only=True)
class MeasureOptions(ComparisonOptions):
    other: tuple[str, ...] = flag(
        "The weights to measure to. Repeatable.", MISSING, metavar="CKPT..."
    )
    more: tuple[str, ...] = flag(None, (), metavar="CKPT", positional=True)
    """A flag takes one value, so the rest of `--other a b c` arrives here."""
    estimators: tuple[str, ...] | None = flag(
        "Such as 'bgln-s[samples=64],ntk'. Default: those that take a minute or less.",
        parse=_estimators,
    )
    plugin: tuple[Path, ...] = flag(
        "Registers estimators or distances. Repeatable.", (), metavar="FILE"
    )
    out: Path | None = flag("A folder for tables and Figure 3a.", metavar="DIR")
    samples: int | None = flag(
        "Draws, for estimators that sample. Default: 4000; 64 of text.", least=1
    )
    seed: int = flag("For coresets and draws.", 0, least=0)
    split: str = flag("train or test, where the data has both.", "train")
    float64: bool = flag("Short for --dtype float64.", False)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.split not in ("train", "test"):
            raise FsdError.unknown("split", self.split, ["train", "test"])
        if self.float64:
            if self.dtype not in (None, "float64"):
                raise FsdError("Give --float64 or --dtype, not both.")
            object.__setattr__(self, "dtype", "float64")

    @cached_property
    def others(self) -> list[str]:
        """Each name once. Patterns are expanded here for shells that leave them."""
        expanded = []
        for name in (*self.other, *self.more):
            # pathlib's `glob` takes no absolute pattern.
            matches = [] if Path(name).exists() else sorted(glob.glob(name))  # noqa: PTH207
            expanded += matches or [name]
        return list(dict.fromkeys(expanded))
