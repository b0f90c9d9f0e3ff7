"""Reference runs: a copy of the model runs transformers' own forward pass, and hooks record each module call."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from microtome.model.placement import assign_model_devices, find_layers_name, register_transfer_hooks
from microtome.model.rotary import get_context_length
from microtome.model.source_model import copy_modules

_BATCH_SHAPE = (2, 8)  # [row, position]
_FAR_BATCH_SHAPE = (1, 2)
_NO_OP_TYPES = (nn.Dropout, nn.Identity)  # in evaluation mode


class MismatchError(Exception):
    """A model does something that the fused backend would not reproduce."""


def require_match(condition: object, description: str) -> None:
    """Raise `MismatchError` with `description` unless `condition` is true."""
    if not condition:
        raise MismatchError(description)


@dataclass(eq=False)
class Call:
    """One call of a module. It does not refer to the module, so that it keeps no weights alive.

    Attributes
    ----------
    path
        The module's name in the model, such as "model.layers.0.mlp".
    arguments
        The arguments by keyword, or by index if they are positional.
    children
        The calls that it made, in order.
    """

    path: str
    class_name: str
    arguments: dict[str | int, Any]
    result: Any = None
    children: list[Call] = field(default_factory=list)

    @property
    def name(self) -> str:
        """The module's attribute name in its parent."""
        return self.path.rpartition(".")[2]

    @property
    def input(self) -> Tensor:
        """The hidden states that the module received."""
        return self.arguments[0] if 0 in self.arguments else self.arguments["hidden_states"]

    @property
    def output(self) -> Tensor:
        """The module's main output."""
        return self.result[0] if isinstance(self.result, tuple) else self.result

    def iterate_calls(self) -> Iterator[Call]:
        """Yield this call and all that it made, in the order in which they started."""
        yield self
        for child in self.children:
            yield from child.iterate_calls()

    def get_child(self, name: str) -> Call:
        """Return the only call of the submodule `name`."""
        (child,) = (child for child in self.children if child.name == name)
        return child


@dataclass(frozen=True)
class ReferenceRun:
    """One traced forward pass on `token_ids`, [row, position], whose first token is at `first_position`."""

    token_ids: Tensor
    first_position: int
    logits: Tensor
    root: Call
    decoder: Call
    layers: list[Call]


def copy_reference_model(source: Any, devices: Sequence[torch.device], dtype: torch.dtype) -> Any:
    """Copy `source` with transformers' eager implementations, and with its weights where `Network` puts them."""
    require_match(find_layers_name(source.get_decoder()), "The decoder has no list of layers.")
    model = copy_modules(source, devices[0], dtype, "eager", assign_model_devices(source, devices))
    model.config._experts_implementation = "eager"
    register_transfer_hooks(model, model.get_input_embeddings().weight.device)
    return model


def trace_reference_runs(model: Any, device: torch.device) -> list[ReferenceRun]:
    """Trace a short batch, and then a row at the end of the context, where position-dependent scaling is largest."""
    generator = torch.Generator().manual_seed(0)
    vocabulary_size = len(model.get_input_embeddings().weight)
    token_ids = torch.randint(vocabulary_size, _BATCH_SHAPE, generator=generator, device="cpu")
    far_token_ids = torch.randint(vocabulary_size, _FAR_BATCH_SHAPE, generator=generator, device="cpu")
    far_position = get_context_length(model.config.get_text_config()) - far_token_ids.shape[1]
    return [trace_run(model, token_ids, 0, device), trace_run(model, far_token_ids, far_position, device)]


def trace_run(model: Any, token_ids: Tensor, first_position: int, device: torch.device) -> ReferenceRun:
    """Run `model` on `token_ids`, [row, position], starting at `first_position`, and record every module call."""
    paths = {module: path for path, module in model.named_modules() if not isinstance(module, _NO_OP_TYPES)}
    stack = [Call("", "", {})]

    def start_call(module: nn.Module, positional: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        inputs: dict[str | int, Any] = dict([*enumerate(positional), *keywords.items()])
        arguments = {key: _clone_tensors(value) for key, value in inputs.items()}
        call = Call(paths[module], type(module).__name__, arguments)
        stack[-1].children.append(call)
        stack.append(call)

    def finish_call(_module: nn.Module, _inputs: Any, result: Any) -> None:
        stack.pop().result = _clone_tensors(result)

    positions = torch.arange(token_ids.shape[1], device=device)[None] + first_position
    # The first run leaves the positions to the model, as users do.
    options = {"position_ids": positions} if first_position else {}
    with ExitStack() as hooks:
        for module in paths:
            # `prepend` records the inputs before a transfer hook moves them to another device.
            hooks.enter_context(module.register_forward_pre_hook(start_call, prepend=True, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(finish_call))
        logits = model(input_ids=token_ids.to(device), use_cache=False, **options).logits

    (root,) = stack[0].children
    decoder = model.get_decoder()
    (decoder_call,) = (call for call in root.iterate_calls() if call.path == paths[decoder])
    layer_paths = [paths[layer] for layer in getattr(decoder, find_layers_name(decoder))]
    layer_calls = [call for call in decoder_call.children if call.path in layer_paths]
    require_match([call.path for call in layer_calls] == layer_paths, "The layers do not run once each, in order.")
    return ReferenceRun(token_ids, first_position, logits, root, decoder_call, layer_calls)


def _clone_tensors(value: Any) -> Any:
    """Clone a tensor, or those in a tuple, because later code may modify them in place."""
    if type(value) is tuple:
        return tuple(_clone_tensors(item) for item in value)
    return value.clone() if isinstance(value, Tensor) else value
