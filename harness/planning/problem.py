"""The problem of a run: its data, its network, any given anchor, and their joint name."""

import dataclasses
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import cast

import torch
from torch import Tensor, nn

from fsdbench.datasets import DATASETS, Task, TaskSequence, load_dataset
from fsdbench.datasets.builtin.downloads import NotDownloaded
from fsdbench.datasets.given import GivenTasks, given_tasks
from fsdbench.datasets.readers.files import UserData
from fsdbench.datasets.readers.reading import ReadOptions
from fsdbench.datasets.tasks import Loss
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.basics.registry import is_built_in, module_of
from fsdbench.estimators.inputs.model_info import config_of
from fsdbench.estimators.networks.checks import require_finite
from fsdbench.estimators.networks.running import placement
from fsdbench.harness.architectures import NETWORKS, Architecture, first_outputs
from fsdbench.harness.engine.jobs import digest
from fsdbench.harness.identity.builds import Contents, lasting_identity
from fsdbench.harness.identity.code import Code
from fsdbench.harness.identity.names import Names
from fsdbench.harness.models.checkpoints import load_checkpoint
from fsdbench.harness.models.data_files import DataFile, takes_text
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.models.images import ImagePreparation, image_preparation
from fsdbench.harness.models.plain import PretrainedFactory
from fsdbench.harness.models.pretrained import load_tokenizers
from fsdbench.harness.planning.text_tasks import text_tasks
from fsdbench.harness.training.anchors import Weights

USERS_DATA = "own"
"""Stands for all data from files and plugins, in a profile's overrides."""

PRETRAINED = "pretrained"
"""The same for the user's pretrained model, on any data."""

_MAX_NAME_CHARACTERS = 32


@dataclass(frozen=True)
class Choice:
    """The flags of `fsdbench run` that choose a problem."""

    dataset: str | None = None
    data_dir: Path | None = None
    data: Path | None = None
    later: Sequence[Path] = ()
    reading: ReadOptions = dataclasses.field(default_factory=ReadOptions)
    loss: str | None = None
    network: str | None = None
    model: str | None = None
    float64: bool = False
    anchor: str | None = None
    key: str | None = None
    unpickle: bool = False
    max_length: int | None = None
    mask_key: str | None = None
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        given = {name for name, value in vars(self).items() if value not in (None, False, ())}
        given |= {n for n, value in vars(self.reading).items() if value != getattr(ReadOptions, n)}
        for pair in ("data dataset", "data data_dir", "model network", "later labels"):
            if given >= set(pair.split()):
                raise FsdError(f"Give {' or '.join(map(_flag, pair.split()))}, not both.")
        needs = dict.fromkeys(["later", "loss", *vars(self.reading)], "data")
        needs |= {"float64": "model", "key": "anchor", "unpickle": "anchor"}
        needs |= {"max_length": "data", "mask_key": "data", "trust_remote_code": "model"}
        for name, needed in needs.items():
            if name in given and needed not in given:
                raise FsdError(f"{_flag(name)} has no effect without {_flag(needed)}.")
        if "data" in given and not given & {"model", "network"}:
            raise FsdError("--data needs a network: --model FILE.py:FACTORY, or --network NAME.")
        if self.is_pretrained and self.anchor is not None:
            raise FsdError("A pretrained --model is its own anchor. Leave out --anchor.")

    @property
    def is_pretrained(self) -> bool:
        return self.model is not None and not re.search(r"\.py(:|$)", self.model)

    @property
    def files(self) -> list[DataFile]:
        paths = [] if self.data is None else [self.data, *self.later]
        return [
            DataFile(path, self.reading, "train", self.max_length, self.mask_key) for path in paths
        ]

    @property
    def is_left_to_the_profile(self) -> bool:
        return {self.dataset, self.data, self.network, self.model, self.anchor} == {None}


@dataclass(frozen=True)
class Problem:
    data: TaskSequence
    architecture: Architecture
    weights: Weights | None
    kind: str
    """Which of a profile's overrides apply."""
    is_built_in: bool
    """Whether it is a built-in data set with its usual network, which are known to fit."""


@dataclass(frozen=True)
class _FromFactory:
    factory: ModelFactory
    contents: Contents
    dtype: torch.dtype | None = None
    process: int = dataclasses.field(default_factory=os.getpid)

    def __call__(self, data: TaskSequence | None = None) -> nn.Module:
        if os.getpid() != self.process:
            _require_unedited(self.factory, self.contents)
        network = self.factory.build()
        self.contents.require_same(network, self.factory.name)
        return network if self.dtype is None else network.to(self.dtype)


@cache
def _require_unedited(factory: ModelFactory, contents: Contents) -> None:
    """A worker imports the file for itself, and must find what the job keys stand for."""
    if ModelFactory.parse(f"{factory.path}:{factory.call}") != factory:
        raise FsdError(f"The code of {factory.name} was edited during the run. Run it again.")
    with private_randomness(0):
        contents.require_same(factory.build(), factory.name, just_imported=True)


def load_problem(choice: Choice, dataset: str, names: Names | None = None) -> Problem:
    """`dataset` is used unless the choice has files.

    Whatever is not built in is named after its parts and a hash of their content. So results for
    other data, another model or another anchor never join or replace its results. `names` has the
    names that are in use.
    """
    notes: list[str] = []
    sample, architecture, pretrained, data_code = None, None, None, Code()
    if choice.model is not None and choice.is_pretrained:
        dtype = torch.float64 if choice.float64 else torch.float32
        pretrained = PretrainedFactory.of(choice.model, choice.trust_remote_code, dtype)
        architecture, sample = (
            Architecture(pretrained.name, pretrained.code, pretrained),
            pretrained(),
        )
        notes.append(f"The anchor is {choice.model}, in {dtype}, for every seed.")
    elif choice.model is not None:
        build = _from_factory(ModelFactory.parse(choice.model), choice, notes)
        key, *lasting = (
            digest([part, str(build.dtype)]) for part in dataclasses.astuple(build.factory.code)
        )
        code = Code(digest([key, build.contents.key]), *lasting)
        architecture = Architecture(build.factory.name, code, build)
        with private_randomness(0):
            sample = build()
    elif choice.network is not None:
        architecture = Architecture.named(choice.network)
    if pretrained is not None and takes_text(pretrained.original):
        data, kind = _from_texts(choice, pretrained), USERS_DATA
    elif choice.max_length is not None or choice.mask_key is not None:
        flag = "--mask-key" if choice.max_length is None else "--max-length"
        raise FsdError(f"{flag} applies only to a pretrained model that takes text.")
    elif choice.data is not None:
        assert architecture is not None
        images = image_preparation(pretrained.source, pretrained.original) if pretrained else None
        data = _from_files(choice.data, choice, architecture.name, sample, images, notes)
        kind = USERS_DATA
    else:
        data, kind = _from_catalog(dataset, choice.data_dir, notes), dataset
        if not is_built_in(DATASETS[dataset]):
            data_code, kind = Code.of_modules(module_of(DATASETS[dataset])), USERS_DATA
            data = dataclasses.replace(data, source=data_code.key)
    architecture = architecture or Architecture.named(data.network)
    weights = (
        None
        if choice.anchor is None
        else _weights(choice.anchor, choice, architecture, data, notes)
    )
    if pretrained is not None:
        weights, kind = Weights(pretrained.code.key, {}), PRETRAINED
        pretrained.require_merged_alike(data.examples(1, "train").inputs[:2])
        if config_of(pretrained.original) is not None:
            usual = {"cross-entropy": "kl", "binary": "bernoulli-kl", "squared": "euclidean"}
            data = dataclasses.replace(data, distance=usual[data.loss])
    built_in = kind != USERS_DATA and architecture.name == data.network and weights is None
    name = (
        data.name if built_in else _name(data, data_code, architecture, weights, names or Names())
    )
    notes = [*data.notes, *notes] if choice.data is None else [*notes, *data.notes]
    data = dataclasses.replace(data, name=name, network=architecture.name, notes=tuple(notes))
    return Problem(data, architecture, weights, kind, built_in)


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _from_factory(factory: ModelFactory, choice: Choice, notes: list[str]) -> _FromFactory:
    with private_randomness(0):
        dtype, _ = placement(factory.build())
    contents = Contents.of(factory.build)
    if choice.float64:
        return _FromFactory(factory, contents, torch.float64)
    if dtype.itemsize < 4:
        notes.append(f"The model runs in float32, as {dtype} would round small steps away.")
        return _FromFactory(factory, contents, torch.float32)
    return _FromFactory(factory, contents)


def _from_catalog(name: str, data_dir: Path | None, notes: list[str]) -> TaskSequence:
    entry = DATASETS.find(name)
    try:
        data = load_dataset(name, data_dir)
    except NotDownloaded as missing:  # In a dry run only.
        notes.append(f"{missing} A run would download it, so {name} has its official size here.")
        assert entry.placeholder is not None
        return entry.placeholder(name, entry.network)
    if data.name != name:
        notes.append(f"The files are not the official ones, so the data is named {data.name}.")
    return data


def _from_texts(choice: Choice, model: PretrainedFactory) -> TaskSequence:
    if choice.data is None:
        raise FsdError(f"{model.name} takes text. Name a file of it with --data.")
    if choice.loss not in (None, "cross-entropy"):
        raise FsdError("A model of text is trained with cross-entropy. Leave out --loss.")
    tokenizers = load_tokenizers([model.source], model.trust_remote_code)
    return text_tasks(choice.files, model.name, model.original, tokenizers)


def _from_files(
    first: Path,
    choice: Choice,
    network: str,
    sample: nn.Module | None,
    images: ImagePreparation | None,
    notes: list[str],
) -> TaskSequence:
    """`sample` is the user's model. A registered network is made to fit the data instead."""
    like, tasks = None, []
    for file in choice.files:
        read = file.arrays(None if sample is None else sample.eval(), images, like)
        like = like or read
        tasks.append(_task(file.path, read, notes))
    inputs, labels = cast(tuple[Tensor, Tensor], tasks[0][:2])
    loss = cast(Loss | None, choice.loss)
    if loss is None and sample is not None:
        loss = _implied_loss(first_outputs(sample, inputs), labels)
    titles = [str(file.path) for file in choice.files]
    data = given_tasks(first.absolute().stem, network, tasks, loss=loss, titles=titles)
    if sample is None and loss is None and data.classes > len(inputs) // 2 > 1:
        raise FsdError(
            f"The labels of {first} would make {data.classes:,} classes for {len(inputs):,} "
            "examples. Say what they are: --loss squared, or --loss cross-entropy."
        )
    notes.append(f"{network} is trained with the {data.loss} loss.")
    return data


def _task(path: Path, read: UserData, notes: list[str]) -> Task:
    if read.labels is None:
        raise FsdError(
            f"The experiments train the network, but {path} was read without labels. "
            "Name them with --target, or their file with --labels."
        )
    inputs, remarks = read.inputs, []
    task = Task(inputs, read.labels)
    if read.test_inputs is not None and read.test_labels is not None:
        task = Task(*task[:2], read.test_inputs, read.test_labels)
    elif read.test_inputs is not None:
        remarks.append("Its test split has no labels, and is not used.")
    found = f"{len(inputs):,} training examples of shape {tuple(inputs.shape[1:])}."
    notes.append(f"{path.absolute().name}: {' '.join([found, *read.notes, *remarks])}")
    return task


def _implied_loss(outputs: Tensor, labels: Tensor) -> Loss:
    """An output for each label is regression. Shapes that fit neither way are refused later."""
    if outputs[0].numel() != labels[0].numel() and not labels.is_floating_point():
        return "cross-entropy"
    if ((labels == 0) | (labels == 1)).all():
        raise FsdError(
            "The labels are 0 and 1, and the model has one output for each. Say what it gives: "
            "--loss binary for a logit, or --loss squared for a probability or any other number."
        )
    return "squared"


def _weights(
    path: str, choice: Choice, architecture: Architecture, data: TaskSequence, notes: list[str]
) -> Weights:
    network = architecture.new(data, 0)
    remarks = load_checkpoint(network, path, key=choice.key, unpickle=choice.unpickle)
    require_finite(network, "anchor")
    notes.append(" ".join([f"The anchor is {Path(path).name}, for every seed.", *remarks]))
    return Weights(checksum(network.state_dict()), dict(network.state_dict()))


def _name(
    data: TaskSequence,
    data_code: Code,
    architecture: Architecture,
    weights: Weights | None,
    names: Names,
) -> str:
    """Like `model-net-on-wine-1a2b3c4d`: plain enough for a file name and a spreadsheet."""
    entry = NETWORKS.get(architecture.name)
    network_code = Code() if entry and is_built_in(entry) else architecture.code
    if isinstance(data, GivenTasks):  # A plugin's class may give any fingerprint, but not this one.
        data_code = Code()
    network, dataset = (
        "-".join(re.findall(r"[^\W_]+", text.lower()))[:_MAX_NAME_CHARACTERS].strip("-") or "x"
        for text in (architecture.name.replace(".py:", ":"), data.name)
    )

    def name(data_hash: str, *network_hashes: str) -> str:
        tasks = [data.fingerprint, data.loss, data.multi_head]
        content = [tasks, data_hash, [architecture.name, *network_hashes], weights]
        return f"{network}-on-{dataset}-{digest(content)[:8]}"

    by_code = name(data_code.identity, network_code.identity)
    former = name(data_code.former, network_code.former)
    if network_code == Code() or isinstance(architecture.build, PretrainedFactory):
        return names.choose(by_code, former)
    inputs = data.examples(1, "train").inputs
    built = lasting_identity(lambda seed: architecture.new(data, seed), inputs)
    return names.choose(name(data_code.identity, network_code.identity, built), by_code, former)
