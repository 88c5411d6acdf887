"""Finding the Linear layers that a learner treats in closed form: an MLP's, or the last one."""

from collections import Counter
from contextlib import ExitStack

from torch import Tensor, nn

from fsdbench.estimators import Unsupported
from fsdbench.estimators.networks.running import checked_forward, evaluating


def mlp_layers(network: nn.Module, input_shape: tuple[int, ...]) -> list[nn.Linear] | None:
    """The layers of a plain MLP: a Sequential with a ReLU between each two. Otherwise None."""
    steps = _in_order(network)
    first = steps[0] if steps else None
    if type(first) is nn.Flatten and (first.start_dim, first.end_dim) == (1, -1):
        steps = steps[1:]
    elif len(input_shape) > 1:
        return None
    layers = [step for step in steps[::2] if isinstance(step, nn.Linear)]
    plain = (
        len(steps) == 2 * len(layers) - 1
        and all(type(step) is nn.ReLU for step in steps[1::2])
        and all(_is_ordinary(layer, network) for layer in layers)
        and not any(map(_has_hooks, network.modules()))
    )
    return layers if plain else None


def last_layer(network: nn.Module, inputs: Tensor, learner: str) -> str:
    """The name of the Linear layer whose outputs the network returns untouched."""
    calls: list[tuple[nn.Module, Tensor, int]] = []
    names = {layer: name for name, layer in network.named_modules() if _is_ordinary(layer, network)}

    def note(layer: nn.Module, _: object, outputs: Tensor) -> None:
        calls.append((layer, outputs, outputs._version))

    with ExitStack() as hooks, evaluating(network, inputs.device):
        for layer in names:
            hooks.enter_context(layer.register_forward_hook(note))
        returned = checked_forward(network, inputs[[0, 0]], "network")
    counts = Counter(layer for layer, _, _ in calls)
    for layer, outputs, version in calls:
        untouched = outputs is returned and version == returned._version
        if untouched and counts[layer] == 1 and returned.ndim == 2:
            return str(names[layer])
    raise Unsupported(
        f"{learner} needs a network that ends in a trainable Linear layer, which is used once and "
        "gives one row of logits for each example."
    )


def _in_order(network: nn.Module) -> list[nn.Module]:
    if isinstance(network, nn.Sequential) and type(network).forward is nn.Sequential.forward:
        return [step for child in network for step in _in_order(child)]
    return [network]


def _is_ordinary(layer: nn.Module, network: nn.Module) -> bool:
    """Whether it is a Linear layer that is trained, and shares its weights with nothing."""
    uses = Counter(id(p) for _, p in network.named_parameters(remove_duplicate=False))
    return (
        type(layer) is nn.Linear
        and not _has_hooks(layer)
        and all(p.requires_grad and uses[id(p)] == 1 for p in layer.parameters())
    )


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)
