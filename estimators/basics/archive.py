"""Named tensors with a JSON header in one safetensors file, checksummed. Nothing is pickled."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load, save
from torch import Tensor

from fsdbench.estimators.basics.errors import FsdError
from fsdbench.estimators.basics.files import replacing


def checksum(tensors: Mapping[str, Tensor], text: str = "") -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name}{tensor.dtype}{list(tensor.shape)}".encode())
        if tensor.layout != torch.strided:
            entries = tensor.to_sparse_coo().coalesce()
            digest.update(checksum({"at": entries.indices(), "": entries.values()}).encode())
        elif tensor.numel():
            flat = tensor.detach().cpu().contiguous().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_archive(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    content = archive_bytes(tensors, header)
    with replacing(path) as scratch:
        scratch.write_bytes(content)


def archive_bytes(tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> bytes:
    for name, tensor in tensors.items():
        if tensor.layout != torch.strided:
            raise FsdError(
                f"{name!r} is sparse, which safetensors cannot hold. Make it dense, or keep it as "
                "a plain attribute, which the model then supplies."
            )
    text = json.dumps(header)
    separate = {
        name: tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
        for name, tensor in tensors.items()
    }
    return save(separate, {"fsdbench": text, "sha256": checksum(separate, text)})


def is_foreign(path: Path) -> bool:
    """Whether it is a file with other content than an archive's, whole or damaged."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(256)
    return bool(start) and not re.search(rb'"__metadata__":\{("sha256":"\w+",)?"fsdbench":', start)


def read_archive(path: Path) -> tuple[dict[str, Tensor], dict[str, Any]]:
    if not path.is_file():
        raise FsdError(f"There is no file {path}.")
    try:
        with safe_open(path, framework="pt") as file:
            metadata = file.metadata() or {}
            if "fsdbench" not in metadata:
                raise FsdError(f"{path} is a safetensors file, but fsdbench did not write it.")
            names = file.keys()
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (OSError, SafetensorError) as error:
        raise FsdError(f"{path} is damaged, or is not a safetensors file: {error}") from error
    return tensors, _verified_header(tensors, metadata, str(path))


def parse_archive(content: bytes, title: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """`read_archive`, for what `archive_bytes` gave. safetensors reads metadata only from files."""
    try:
        tensors = load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])
        return tensors, _verified_header(tensors, metadata["__metadata__"], title)
    except (KeyError, SafetensorError, ValueError) as error:
        raise FsdError(f"{title} is damaged: {error}") from error


def _verified_header(
    tensors: Mapping[str, Tensor], metadata: Mapping[str, str], title: str
) -> dict[str, Any]:
    if metadata.get("sha256") != checksum(tensors, metadata["fsdbench"]):
        raise FsdError(f"{title} is damaged: its contents do not match their checksum.")
    return dict(json.loads(metadata["fsdbench"]))
