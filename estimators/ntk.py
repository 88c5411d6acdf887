"""NTK: the network linearized in its parameters, ρ(z₀, z₀ + JΔθ)."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from fsdbench.estimators.basics.errors import Unsupported, is_interruption, lacks_transform
from fsdbench.estimators.basics.options import Count
from fsdbench.estimators.basics.precision import wide, widened
from fsdbench.estimators.core.interface import Cache, Context, Estimator, State, Sum, Term, register
from fsdbench.estimators.core.passes import fits_at_once, in_passes, row_size
from fsdbench.estimators.core.sampled import choose_rows
from fsdbench.estimators.curvature.detached import detached, require_unmoved
from fsdbench.estimators.curvature.quadratic import stacked
from fsdbench.estimators.inputs.batches import Batches
from fsdbench.estimators.networks.displacement import displacement
from fsdbench.estimators.networks.running import (
    call_with,
    evaluating,
    forward_mode_setup,
    plain_attention,
    two_or_more,
)
from fsdbench.estimators.statistics.examples import choose_coreset, pack, unpack
from fsdbench.estimators.tracing.calls import entered_layers, trace
from fsdbench.estimators.tracing.chain import Link, read_chain


@register("ntk")
@dataclass(frozen=True)
class Ntk(Estimator):
    """The network linearized in its parameters, on stored examples."""

    version = 1
    call_cost = 1.5
    keeps_examples = True
    inputs_only = True
    blind_to_activations = True
    is_local = True
    samples_are_rows = True
    paper_memory = "2P + Nd"

    size: Count = 200
    samples: Count | None = None
    """Stored examples per call. None: all of them."""

    def summarize(self, anchor: nn.Module, data: Batches, context: Context) -> State:
        return pack(choose_coreset(data, self.size, context))

    def prepare(self, state: State, anchor: nn.Module, context: Context) -> Cache:
        """Also refuses a network without forward derivatives early."""
        inputs = unpack(state)
        traced = trace(anchor, inputs[:3])
        steps = {name: zero.requires_grad_() for name, zero in displacement(anchor, anchor).items()}
        with forward_mode_setup(), entered_layers(anchor) as layers, torch.enable_grad():
            try:
                total = _linearize(anchor, inputs[:3], steps)[1].sum()
            except RuntimeError as error:
                if not lacks_transform(error):
                    raise
                part = f"layer {layers[-1]!r}" if layers[-1] else "the network"
                raise Unsupported(f"ntk cannot linearize {part}: {error}") from error
        linearize = _linearize if _has_gradient(total) else _linearize_with_vjp
        return {"inputs": inputs, "detached": detached(anchor, traced), "linearize": linearize}

    def estimate(
        self, state: State, anchor: nn.Module, model: nn.Module, context: Context
    ) -> Tensor:
        inputs = context.cache["inputs"]
        if self.samples is not None and self.samples < len(inputs):
            inputs = inputs[choose_rows(len(inputs), self.samples, context)]
        steps = displacement(anchor, model)
        require_unmoved(steps, context.cache["detached"])
        size = row_size(anchor, inputs, context)
        linearize = context.cache["linearize"]
        if fits_at_once(len(inputs), size):
            outputs, change = linearize(anchor, inputs, steps)
        else:

            def run(rows: slice) -> Tensor:
                with evaluating(anchor, context.device):
                    return torch.stack(linearize(anchor, inputs[rows], steps), 1)

            both = in_passes(run, len(inputs), size)
            outputs, change = both[:, 0].detach(), both[:, 1]
        return context.distance(outputs, outputs + change)

    def inputs_for_check(self, state: State, anchor: nn.Module, context: Context) -> Tensor:
        return unpack(state)

    def combine(self, terms: Sequence[Term]) -> Sum | None:
        """For chains of linear layers and ReLUs in float32 or float64, with equal weights."""
        inputs, context = [term.context.cache["inputs"] for term in terms], terms[0].context
        try:
            chains = [read_chain(t.anchor, rows[:3]) for t, rows in zip(terms, inputs, strict=True)]
        except Unsupported:
            return None
        forms = {
            (rows.shape, rows.dtype, term.weight, len(chain[-1].head or ()))
            for term, rows, chain in zip(terms, inputs, chains, strict=True)
        }
        if len(forms) > 1 or inputs[0].dtype != wide(context.dtype) or context.cache["detached"]:
            return None
        linearized = LinearizedChains([term.anchor for term in terms], chains, inputs)
        stored, total = len(inputs[0]), sum(term.weight for term in terms)

        def value(model: nn.Module) -> Tensor:
            rows = None
            if self.samples is not None and self.samples < stored:
                rows = context.uniform(len(terms), stored).topk(self.samples, sorted=False).indices
            old, new = linearized.outputs(model, rows)
            return total * context.distance(old.flatten(0, 1), new.flatten(0, 1))

        return value


def _outputs(anchor: nn.Module, inputs: Tensor, parameters: dict[str, Tensor]) -> Tensor:
    outputs: Tensor = call_with(anchor, parameters, two_or_more(inputs).clone())
    return outputs[:1] if len(inputs) == 1 else outputs


def _linearize(anchor: nn.Module, inputs: Tensor, step: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """z₀ and JΔθ, in one forward-mode pass that never forms J."""
    if torch.is_inference_mode_enabled():
        # There, torch 2.11 drops the tangents without a word.
        with torch.inference_mode(False), torch.no_grad():
            return _linearize(anchor, inputs, {name: delta.clone() for name, delta in step.items()})
    run, origin = partial(_outputs, anchor, inputs), dict(anchor.named_parameters())
    with plain_attention():
        outputs, change = torch.func.jvp(run, (origin,), (step,))[:2]
    # In 16 bits, a small change would be lost when it is added to the outputs.
    return widened(outputs.detach()), widened(change)


def _has_gradient(value: Tensor) -> bool:
    try:
        value.backward()
    except RuntimeError as error:
        if is_interruption(error):
            raise
        return False
    return True


def _linearize_with_vjp(
    anchor: nn.Module, inputs: Tensor, step: dict[str, Tensor]
) -> tuple[Tensor, Tensor]:
    """For forward derivatives that torch cannot differentiate, as of `hardsigmoid` and `glu`."""
    outputs, change = _Product.apply(anchor, inputs, *step.values())
    return outputs.detach(), change


class _Product(torch.autograd.Function):
    """JΔθ, whose gradient Jᵀv takes one more pass through the anchor."""

    generate_vmap_rule = True

    @staticmethod
    def forward(anchor: nn.Module, inputs: Tensor, *steps: Tensor) -> tuple[Tensor, Tensor]:
        names = [name for name, _ in anchor.named_parameters()]
        return _linearize(anchor, inputs, dict(zip(names, steps, strict=True)))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        ctx.anchor = inputs[0]
        ctx.save_for_backward(inputs[1])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        anchor, (inputs,) = ctx.anchor, ctx.saved_tensors
        run, origin = partial(_outputs, anchor, inputs), dict(anchor.named_parameters())
        with evaluating(anchor, inputs.device), plain_attention():
            outputs, pull_back = torch.func.vjp(run, origin)[:2]
            return None, None, *pull_back(cotangents[1].to(outputs.dtype))[0].values()


@dataclass(frozen=True)
class _LinearizedLayer:
    link: Link
    weight: Tensor  # W₀: (anchors, out, in)
    given: Tensor  # a: (anchors × rows, in)
    result: Tensor  # s₀: (anchors × rows, out)


class LinearizedChains:
    """z₀ + JΔθ for chains of linear layers and ReLUs, around several anchors at once.

    With the anchor's activations a and gates m at hand, each layer's change of preactivations is

        δs = (a W₁ᵀ + b₁ − s₀) + δa W₀ᵀ,    and then δa = m ⊙ δs.

    The first product has the model's weights alone, so all anchors' rows share it. The anchors have
    the same links, but for their heads, and equally many inputs each.
    """

    def __init__(
        self, anchors: Sequence[nn.Module], chains: Sequence[list[Link]], inputs: Sequence[Tensor]
    ) -> None:
        self._layers = []
        a = stacked(rows.reshape(len(rows), -1) for rows in inputs)
        for link in chains[0]:
            weight = stacked(anchor.get_parameter(link.weight) for anchor in anchors)
            s = a @ weight.mT
            if link.bias is not None:
                s += stacked(anchor.get_parameter(link.bias) for anchor in anchors)[:, None]
            self._layers.append(_LinearizedLayer(link, weight, a.flatten(0, 1), s.flatten(0, 1)))
            a = s if link.relu is None else s.relu()
        heads = [list(chain[-1].head or range(a.shape[-1])) for chain in chains]
        self._heads, self._outputs = torch.tensor(heads, device=a.device)[:, None], a

    def outputs(self, model: nn.Module, rows: Tensor | None) -> tuple[Tensor, Tensor]:
        """z₀ and z₀ + JΔθ, as (anchors, rows, outputs). `rows` says which of each anchor's."""
        parameters, (count, stored, _) = dict(model.named_parameters()), self._outputs.shape
        if rows is not None:
            rows = (rows + stored * torch.arange(count, device=rows.device)[:, None]).flatten()

        def taken(values: Tensor) -> Tensor:
            return values if rows is None else values.index_select(0, rows)

        change = None
        for layer in self._layers:
            link, s = layer.link, taken(layer.result)
            bias = None if link.bias is None else parameters[link.bias]
            moved = functional.linear(taken(layer.given), parameters[link.weight], bias) - s
            moved, s = (values.view(count, -1, s.shape[1]) for values in (moved, s))
            change = moved if change is None else moved.baddbmm(change, layer.weight.mT)
            if link.relu is not None:
                change, s = change * (s > 0), s.relu()
        assert change is not None
        return s.take_along_dim(self._heads, 2), (s + change).take_along_dim(self._heads, 2)
