"""Wrappers that change how a network is run, and not what it computes."""

from torch import nn

from fsdbench.estimators.basics.errors import FsdError, Unsupported

# By name, because their modules are slow to import.
_INNER = {"OptimizedModule": "_orig_mod", "DistributedDataParallel": "module"}


def unwrapped(network: nn.Module) -> nn.Module:
    """Without torch.compile and DistributedDataParallel."""
    while inner := _INNER.get(type(network).__name__):
        network = network.get_submodule(inner)
    return network


def require_whole(network: nn.Module, user: str) -> None:
    """Under FSDP or ZeRO, each process holds just a part of every parameter."""
    for name, parameter in network.named_parameters():
        marks = ("device_mesh", "ds_id", "_fsdp_flattened", "_is_flat_param")
        if any(hasattr(parameter, mark) for mark in marks):
            raise Unsupported(
                f"{name!r} is sharded, and {user} needs whole weights. Fit coreset before the "
                "model is sharded: it only runs the model."
            )


def find_layer(network: nn.Module, name: str) -> nn.Module:
    """By its name, or by the end of it, since adapters and wrappers put theirs in front."""
    layers: dict[str, nn.Module] = dict(network.named_modules(remove_duplicate=False))
    found = [name] if name in layers else [full for full in layers if full.endswith(f".{name}")]
    if len(found) > 1:
        raise FsdError(f"layer={name!r} could be {found[0]!r} or {found[1]!r}. Give its full name.")
    if not found:
        shallow = [full for full in layers if full and full.count(".") <= name.count(".")]
        raise FsdError.unknown("layer", name, shallow)
    return layers[found[0]]
