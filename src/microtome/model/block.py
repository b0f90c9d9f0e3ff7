"""One layer's Hugging Face modules, split at the sites so that the layer loop can connect them without hooks.

The modules are modified in place, so they must be the engine's own copies:

- The attention module loses its projections and its attention function. What remains is the family's own code for
  splitting heads, QK normalization and rotary embedding, which maps packed projections to `q`, `k` and `v`.
- A dense MLP loses its output projection. What remains maps `mlp_in` to `neurons`.
- A block of experts stays whole, and maps `mlp_in` to `mlp_out_raw`: see `experts.py`.
"""

import copy
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface
from transformers.activations import GELUTanh, NewGELUActivation
from transformers.pytorch_utils import Conv1D

from microtome.core.errors import InputError
from microtome.model.backend import BaseBlock
from microtome.model.experts import ExpertBlock, find_expert_modules, instrument_experts
from microtome.model.families import Family
from microtome.model.kernels import Linear, TanhGelu
from microtome.model.norm import Norm
from microtome.model.rotary import Rotation
from microtome.model.sites import EXPERT_SITES, SITE_NAMES
from microtome.model.wiring import LayerWiring

# The `attn_implementation` that selects `_return_attention_inputs`.
ATTENTION_IMPLEMENTATION = "microtome"
_SUPPORTED_ATTENTION_OPTIONS = frozenset(
    {"scaling", "softcap", "sliding_window", "s_aux", "dropout", "position_embeddings"}
)


class _AttentionInputs(NamedTuple):
    """The arguments of an attention function. `q` and `k` include any QK normalization and rotary embedding."""

    q: Tensor  # [1, head, token, d_head], as are k and v
    k: Tensor
    v: Tensor
    options: dict[str, Any]


def _return_attention_inputs(
    _module: nn.Module, q: Tensor, k: Tensor, v: Tensor, _mask: None, **options: Any
) -> tuple[Tensor, _AttentionInputs]:
    """Compute no attention: return a placeholder output, and the inputs in the position of the attention weights."""
    return q.transpose(1, 2), _AttentionInputs(q, k, v, options)


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _return_attention_inputs)


class Block(BaseBlock):
    """The modules, shapes and attention options of one layer.

    Parameters
    ----------
    layer
        The engine's copy of the Hugging Face layer, which is modified.
    family
        The names of its submodules.
    wiring
        How its branches are connected.
    probe_input, probe_rotation
        One token's residual stream, [1, d_model], and its rotation. Running it reveals the shapes and the options.

    Attributes
    ----------
    feed_forward, experts
        In a layer without a dense MLP, the whole feed-forward module, and its experts if they are verified.
    """

    feed_forward: nn.Module | None = None
    experts: ExpertBlock | None = None
    activation_function: nn.Module | None = None
    neuron_projections: Sequence[Linear] = ()
    attn_projection: Linear
    is_additive = True
    mixer_kind = "attention"
    weight_roles = frozenset("qkvo")

    def __init__(
        self,
        layer: nn.Module,
        family: Family,
        probe_input: Tensor,
        probe_rotation: Rotation | None,
        *,
        wiring: LayerWiring,
    ) -> None:
        self.is_parallel = wiring.is_parallel
        self.attn_multiplier = wiring.attn_multiplier
        self.mlp_multiplier = wiring.mlp_multiplier
        self.device = probe_input.device
        self.attn_in_norm = _wrap_norm(layer, family.attn_in_norm)
        self.attn_out_norm = _wrap_norm(layer, family.attn_out_norm)
        self.mlp_in_norm = _wrap_norm(layer, family.mlp_in_norm)
        self.mlp_out_norm = _wrap_norm(layer, family.mlp_out_norm)

        self.attention_module: nn.Module = getattr(layer, family.attention)
        self.attn_projection = _extract_output_projection(self.attention_module, family.attn_projection)
        self.qkv_projections = _extract_input_projections(self.attention_module, family.qkv)
        self.qk_norms = _find_qk_norms(self.attention_module)

        feed_forward = getattr(layer, family.mlp)
        if find_expert_modules(feed_forward):
            self._wrap_experts(feed_forward, probe_input)
        else:
            self._split_mlp(feed_forward, family)

        q, k, _, options = _call_attention(self.attention_module, self.project_qkv(probe_input), probe_rotation)
        _validate_attention_options(options)
        self.n_heads = q.shape[1]
        self.n_kv_heads = k.shape[1]
        self.d_head = q.shape[3]
        self.kv_group_size = self.n_heads // self.n_kv_heads  # query heads per key-value head
        self.score_scale: float = options.get("scaling") or self.d_head**-0.5
        self.score_softcap: float | None = options.get("softcap")
        self.sliding_window = wiring.sliding_window if wiring.is_window_known else options.get("sliding_window")
        self.sink_scores: Tensor | None = options.get("s_aux")  # [head]: the score of an extra key with no value
        self.has_rotary_embedding = probe_rotation is not None and self._is_rotation_used(probe_rotation)
        self._is_packed_by_head = family.qkv_by_head
        column_count = (self.n_heads + 2 * self.n_kv_heads) * self.d_head
        self.qkv_columns = self._split_roles(torch.arange(column_count, device=self.device))  # of `project_qkv`
        self.site_names = self._list_site_names()

    def _split_mlp(self, mlp: nn.Module, family: Family) -> None:
        self.feed_forward_kind = "mlp"
        self.neuron_module = mlp
        self.mlp_projection = _extract_output_projection(mlp, family.mlp_projection)
        self.neuron_count = self.mlp_projection.weight.shape[1]
        _install_fast_kernels(mlp)
        self.activation_function = getattr(mlp, family.activation)
        self.neuron_projections = [module for module in mlp.children() if isinstance(module, Linear)]
        self._can_fuse_gelu = isinstance(self.activation_function, TanhGelu) and not family.gated

    def _wrap_experts(self, feed_forward: nn.Module, probe_input: Tensor) -> None:
        self.feed_forward = feed_forward
        self.experts = instrument_experts(feed_forward, probe_input)
        self.feed_forward_kind = "experts" if self.experts else type(feed_forward).__name__
        self.expert_count = self.experts.expert_count if self.experts else 0

    def _is_rotation_used(self, rotation: Rotation) -> bool:
        """Return whether the attention module reads its rotation, which some layers of some models ignore."""
        cos, sin = rotation
        query_matrix, _ = self.compute_rotation_matrices((torch.zeros_like(cos), torch.zeros_like(sin)), cos.dtype)
        return not bool(query_matrix.diagonal().all())

    def _list_site_names(self) -> frozenset[str]:
        is_present = {
            "attn_in_scale": self.attn_in_norm is not None,
            "attn_out_scale": self.attn_out_norm is not None,
            "resid_mid": not self.is_parallel,
            "mlp_in_scale": self.mlp_in_norm is not None,
            "mlp_in_unit": self.mlp_in_norm is not None,
            "neurons": self.neuron_count > 0,
            **{name: self.experts is not None and name in self.experts.site_names for name in EXPERT_SITES},
            "mlp_out_scale": self.mlp_out_norm is not None,
            "final_scale": False,
        }
        return frozenset(name for name in SITE_NAMES if is_present.get(name, True))

    def _split_roles(self, packed: Tensor) -> dict[str, Tensor]:
        """Map "q", "k" and "v" to views of `packed`, [column, ...], each [head, d_head, ...]."""
        by_head = packed.unflatten(0, (-1, self.d_head))
        if self._is_packed_by_head:
            by_role = by_head.unflatten(0, (self.n_heads, 3)).unbind(1)
        else:
            by_role = by_head.split([self.n_heads, self.n_kv_heads, self.n_kv_heads])
        return dict(zip("qkv", by_role, strict=True))

    def project_qkv(self, attn_in: Tensor) -> Tensor:
        """Return the concatenated outputs of the query, key and value projections, [token, column]."""
        outputs = [projection(attn_in) for projection in self.qkv_projections]
        return torch.cat(outputs, -1) if len(outputs) > 1 else outputs[0]

    def unpack_qkv(self, packed_qkv: Tensor, rotation: Rotation | None) -> tuple[Tensor, Tensor, Tensor]:
        """Split the output of `project_qkv` into q, k and v, each [token, head, d_head], normalized and rotated."""
        inputs = _call_attention(self.attention_module, packed_qkv, rotation)
        q, k, v = (tensor[0].transpose(0, 1) for tensor in (inputs.q, inputs.k, inputs.v))
        return q.to(v.dtype), k.to(v.dtype), v

    def compute_neurons(self, mlp_in: Tensor) -> Tensor:
        """Run the MLP up to its output projection, and return [token, neuron]."""
        if self._can_fuse_gelu and self.neuron_projections[0].uses_bfloat16:
            return self.neuron_projections[0].apply_in_bfloat16(mlp_in, fuse_gelu=True)
        return self.require_module(self.neuron_module, "neurons")(mlp_in)

    def compute_rotation_matrices(self, rotation: Rotation, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Return the [d_head, d_head] matrices that right-multiply a query and a key under one token's `rotation`.

        They come from rotating basis vectors with the family's own attention module, so they match its pairing of
        dimensions, and are the identity in a layer without rotation.
        """
        without_norms = copy.copy(self.attention_module)
        identity_norms = {f"{role}_norm": nn.Identity() for role in self.qk_norms}
        vars(without_norms)["_modules"] = self.attention_module._modules | identity_norms

        # Each basis vector is run as one token, with a copy in every head.
        packed_head_count = self.n_heads + 2 * self.n_kv_heads
        packed_basis = torch.eye(self.d_head, dtype=dtype, device=self.device).repeat(1, packed_head_count)
        cos, sin = (table.to(dtype).expand(-1, self.d_head, -1) for table in rotation)
        rotated = _call_attention(without_norms, packed_basis, (cos, sin))
        return rotated.q[0, 0], rotated.k[0, 0]

    def get_input_weight(self, role: str) -> Tensor:
        """Return the projection for `role`, which is "q", "k" or "v", as a [head, d_head, d_model] view."""
        weights = [projection.weight for projection in self.qkv_projections]
        if len(weights) == len(self.qkv_columns):
            return weights["qkv".index(role)].to(self.device).unflatten(0, (-1, self.d_head))
        packed_weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        return self._split_roles(packed_weight.to(self.device))[role]


class _ColumnSlice(nn.Module):
    """Replaces one input projection of attention: it selects that projection's columns of the packed outputs."""

    def __init__(self, start: int, stop: int) -> None:
        super().__init__()
        self.columns = slice(start, stop)

    def forward(self, packed_qkv: Tensor) -> Tensor:
        return packed_qkv[..., self.columns]


def convert_to_linear(module: Any) -> Linear:
    """Wrap the weights of an `nn.Linear` or a `Conv1D` in the engine's `Linear`, without copying them."""
    if type(module) is Conv1D:
        return Linear(module.weight.T, module.bias)
    if type(module) is nn.Linear:
        return Linear(module.weight, module.bias)
    raise InputError(
        f"The layer type {type(module).__name__} is not supported. Merge any adapters, and use unquantized weights."
    )


def _call_attention(module: nn.Module, packed_qkv: Tensor, rotation: Rotation | None) -> _AttentionInputs:
    _, inputs = module(hidden_states=packed_qkv[None], attention_mask=None, position_embeddings=rotation)
    return inputs


def _wrap_norm(layer: nn.Module, name: str | None) -> Norm | None:
    return Norm(getattr(layer, name)) if name else None


def _find_qk_norms(attention: nn.Module) -> dict[str, Norm]:
    modules = {role: getattr(attention, f"{role}_norm", None) for role in "qk"}
    return {role: Norm(module) for role, module in modules.items() if module and not isinstance(module, nn.Identity)}


def _extract_output_projection(parent: nn.Module, name: str) -> Linear:
    """Remove and return the output projection of `parent`, which then returns that projection's input."""
    projection = convert_to_linear(getattr(parent, name))
    setattr(parent, name, nn.Identity())
    return projection


def _extract_input_projections(attention: nn.Module, names: tuple[str, ...]) -> list[Linear]:
    """Remove and return the input projections of `attention`, which then takes their concatenated outputs."""
    projections = []
    start = 0
    for name in names:
        projection = convert_to_linear(getattr(attention, name))
        stop = start + len(projection.weight)
        setattr(attention, name, _ColumnSlice(start, stop))
        projections.append(projection)
        start = stop
    return projections


def _install_fast_kernels(parent: nn.Module) -> None:
    for name, child in parent.named_children():
        if type(child) in (nn.Linear, Conv1D):
            setattr(parent, name, convert_to_linear(child))
        elif type(child) in (NewGELUActivation, GELUTanh):
            setattr(parent, name, TanhGelu())


def _validate_attention_options(options: dict[str, Any]) -> None:
    used_options = {name for name, value in options.items() if value is not None}
    if unsupported := sorted(used_options - _SUPPORTED_ATTENTION_OPTIONS):
        raise InputError(f"This model's attention uses {', '.join(unsupported)}, which microtome does not support.")
