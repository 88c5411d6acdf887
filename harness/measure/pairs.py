"""The user's anchor, and a second network that takes each other checkpoint in turn."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import nn

from fsdbench.datasets.readers.reading import listed
from fsdbench.estimators import FsdError
from fsdbench.estimators.basics.archive import checksum
from fsdbench.estimators.basics.randomness import private_randomness
from fsdbench.estimators.networks.handling import placement
from fsdbench.harness.models.checkpoints import load_checkpoint, split_key
from fsdbench.harness.models.factories import ModelFactory
from fsdbench.harness.models.pretrained import load_pretrained, merged


class Pairs:
    """Every checkpoint is checked at the start, and read again when needed: two are in memory."""

    def __init__(
        self,
        factory: ModelFactory,
        anchor: str,
        others: Sequence[str],
        *,
        device: str,
        float64: bool,
        key: str | None,
        unpickle: bool,
    ) -> None:
        self._key, self._unpickle = key, unpickle
        self._stamps: dict[str, tuple[int, int]] = {}
        self._held: str | None = None
        # With different seeds, so that anything random that the checkpoints lack shows.
        self.anchor, self._other = (_build(factory, seed, float64) for seed in (0, 1))
        remarks: dict[str, list[str]] = defaultdict(list)
        for name, network in [(anchor, self.anchor), *((name, self._other) for name in others)]:
            for note in self._load(network, name):
                remarks[note] += [name] * (name not in remarks[note])
        dtype = torch.promote_types(placement(self.anchor)[0], placement(self._other)[0])
        for network in (self.anchor, self._other):
            if placement(network)[0] != dtype:
                network.to(dtype)
            network.to(device)
        everything = {anchor, *others}
        self.notes = [
            f"{'All checkpoints' if set(names) == everything else listed(names, 4)}: {note}"
            for note, names in remarks.items()
        ]

    def other(self, name: str) -> nn.Module:
        """The second network with these weights, until the next call."""
        if name != self._held:
            self._held = None
            self._load(self._other, name)
            self._held = name
        return self._other

    def forget(self) -> None:
        """Have the next call read its file again: a plugin may have written to the weights."""
        self._held = None

    def _load(self, network: nn.Module, name: str) -> list[str]:
        notes = load_checkpoint(network, name, key=self._key, unpickle=self._unpickle, widen=True)
        status = split_key(name)[0].stat()
        stamp = (status.st_mtime_ns, status.st_size)
        if self._stamps.setdefault(name, stamp) != stamp:
            raise FsdError(f"{name} changed during the measurement. Measure a copy of it.")
        _require_finite(network, name)
        return notes


class PretrainedPairs:
    """The same for models that bring their own code, and so need not have one architecture.

    Estimators that read weights need them under the anchor's names and in its dtype. So adapters
    are merged, after 16-bit weights have been widened.
    """

    def __init__(
        self,
        anchor: str,
        others: Sequence[str],
        *,
        device: str,
        float64: bool,
        trust_remote_code: bool,
    ) -> None:
        self._device, self._trusts = device, trust_remote_code
        self._dtype = torch.float64 if float64 else torch.float32
        self._held: dict[str, nn.Module] = {}
        self._contents: dict[str, str] = {}
        self.notes: list[str] = []
        self.anchor = self._load(anchor)
        for name in others:
            self.other(name)

    def other(self, name: str) -> nn.Module:
        if name not in self._held:
            self._held.clear()
            self._held[name] = self._load(name)
        return self._held[name]

    def forget(self) -> None:
        self._held.clear()

    def _load(self, name: str) -> nn.Module:
        network = load_pretrained(name, self._trusts)
        if name not in self._contents and (saved := placement(network)[0]).itemsize < 4:
            self.notes.append(f"{name}: Its {saved} weights are run in {self._dtype}.")
        network = merged(network.to(self._dtype))
        content = checksum(network.state_dict())
        if self._contents.setdefault(name, content) != content:
            raise FsdError(f"{name} changed during the measurement. Measure a copy of it.")
        _require_finite(network, name)
        return network.to(self._device)


def _require_finite(network: nn.Module, name: str) -> None:
    for key, parameter in network.named_parameters():
        if not parameter.isfinite().all():
            raise FsdError(f"{name} holds NaN or infinity in {key!r}. Did training diverge?")


def _build(factory: ModelFactory, seed: int, float64: bool) -> nn.Module:
    with private_randomness(seed):
        network = factory.build()
    # Not `eval()`, which some layers override to merge weights that are not loaded yet.
    for module in network.modules():
        module.training = False
    return network.double() if float64 else network
