"""What the rest of the engine knows about a backend: `BaseNetwork`, and one `BaseBlock` per layer.

A backend runs a private copy of a Hugging Face model's modules, which shares the weights and never changes the source.
It declares only what it has verified: the defaults here describe a layer about which nothing is known.
"""

import copy
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Literal, NoReturn, Self

import torch
from torch import Tensor, nn

from microtome.core.errors import InputError
from microtome.model.call_scope import get_call_token
from microtome.model.devices import copy_to_device
from microtome.model.edits.binding import BoundEdits
from microtome.model.kernels import Linear, apply_linear
from microtome.model.norm import Norm
from microtome.model.rotary import Rotation
from microtome.model.sites import SITE_NAMES, Site, Sites, find_sites
from microtome.model.source_model import compute_signature, validate_modules
from microtome.model.torch_state import isolate_torch_state
from microtome.model.unembedding import compute_float32_logits
lazy from microtome.model.forward import ForwardPass
lazy from microtome.model.layout import TokenLayout
lazy from microtome.model.tokens import Tokens

_SYNCHRONIZE_LOCK = threading.RLock()


class BaseBlock:
    """The kinds, shapes and verified weights of one layer.

    Each branch adds `multiplier * out_norm(raw output)` to the residual stream.

    Attributes
    ----------
    site_names
        The layer's sites. `final_scale` belongs to the network.
    weight_roles
        Those of "q", "k", "v" and "o" whose weights are verified. "o" needs `attn_projection`, `attn_out_norm` and
        `attn_multiplier`. The others need `get_input_weight`, `attn_in_norm` and `qk_norms`, and "q" and "k" also need
        `score_scale` and, with a rotary embedding, `compute_rotation_matrices`.
    """

    device: torch.device
    site_names: frozenset[str] = frozenset({"resid_pre", "resid_post"})
    is_additive = False
    is_parallel = False

    mixer_kind: str | None = None
    n_heads = 0
    n_kv_heads = 0
    d_head = 0
    has_rotary_embedding = False
    weight_roles: frozenset[str] = frozenset()
    score_scale = 1.0
    qk_norms: Mapping[str, Norm] = frozendict()
    attn_in_norm: Norm | None = None
    attn_projection: Linear | None = None
    attn_out_norm: Norm | None = None
    attn_multiplier = 1.0

    feed_forward_kind: str | None = None
    neuron_count = 0
    expert_count = 0
    mlp_in_norm: Norm | None = None
    neuron_module: nn.Module | None = None  # maps `mlp_in` to `neurons`
    mlp_projection: Linear | None = None
    mlp_out_norm: Norm | None = None
    mlp_multiplier = 1.0

    def get_site_shape(self, name: str, d_model: int, sequence_length: int) -> tuple[int, ...]:
        """Return the shape of one token's activation at the site `name`, in a batch of `sequence_length` positions."""
        match name:
            case "q" | "z":
                return self.n_heads, self.d_head
            case "k" | "v":
                return self.n_kv_heads, self.d_head
            case "q_resid":
                return self.n_heads, d_model
            case "k_resid" | "v_resid":
                return self.n_kv_heads, d_model
            case "pattern":
                return self.n_heads, sequence_length
            case "neurons":
                return (self.neuron_count,)
            case "router_logits" | "expert_weights":
                return (self.expert_count,)
            case "expert_out":
                return self.expert_count, d_model
        return (1,) if name.endswith("_scale") else (d_model,)

    def require_module[T](self, module: T | None, description: str) -> T:
        """Return `module`, or raise `InputError` naming it by `description` if this layer has no verified one."""
        if module is None:
            self._raise_unverified(description)
        return module

    def _raise_unverified(self, description: str) -> NoReturn:
        raise InputError(
            f"microtome could not verify the {description} of this layer (token mixer: {self.mixer_kind}; "
            f"feed-forward block: {self.feed_forward_kind}). Select layers with `has_site` and `has_weights`."
        )

    def get_input_weight(self, role: str) -> Tensor:
        """Return the projection for `role`, which is "q", "k" or "v", as [head, d_head, d_model]."""
        self._raise_unverified(f"`{role}` weights")

    def compute_rotation_matrices(self, _rotation: Rotation, _dtype: torch.dtype, /) -> tuple[Tensor, Tensor]:
        """Return the [d_head, d_head] matrices that right-multiply a query and a key under one token's rotation."""
        self._raise_unverified("rotary embedding")

    @property
    def head_output_weight(self) -> Tensor:
        """[head, d_head, d_model]: the projection from `z` to `attn_out_raw`, split by head."""
        if "o" not in self.weight_roles or self.attn_projection is None:
            self._raise_unverified("`o` weights")
        return self.attn_projection.weight.to(self.device).T.unflatten(0, (self.n_heads, -1))

    def compute_head_outputs(self, z: Tensor, output_scale: Tensor | None) -> Tensor:
        """Return what each head adds to the residual stream, [..., head, d_model], given `attn_out_scale`."""
        outputs = torch.einsum("...hz,hzd->...hd", z, self.head_output_weight.to(z.dtype))
        if self.attn_out_norm and output_scale is not None:
            outputs = self.attn_out_norm.apply_without_bias(outputs, output_scale[..., None])
        return apply_multiplier(outputs, self.attn_multiplier)


class BaseNetwork(ABC):
    """The embedding, blocks and unembedding of a model, and the sites that they expose.

    A subclass calls `__init__`, sets the annotated attributes, and then calls `_index_sites`.

    Parameters
    ----------
    source
        The Hugging Face model.
    devices
        The devices among which the layers' projections are divided. The activations stay on the first.
    dtype
        The dtype of the weights and activations.

    Attributes
    ----------
    named_weights
        Every parameter, under its Hugging Face name.
    layers_name
        The attribute name of the decoder's list of layers.
    attention_name, mlp_name
        The attribute name of the module that maps a branch's `_in` to its `_out_raw` in every layer, or "" if none.
    final_norm
        Maps the last `resid_post` to the input of `unembedding`. It is a `Norm` if it is decomposable.
    embedding_multiplier, logit_multiplier
        The factors that the model applies to the outputs of `embedding` and `unembedding`.
    bound_edits
        The edits that every pass applies. Only a view from `create_edited_view` has any.
    """

    backend: ClassVar[Literal["fused", "hooked"]]
    blocks: Sequence[BaseBlock]
    named_weights: dict[str, Tensor]
    layers_name: str
    attention_name = ""
    mlp_name = ""
    context_length: int
    layer_count: int
    d_model: int
    vocabulary_size: int
    embedding: Any
    embedding_multiplier = 1.0
    final_norm: Callable[[Tensor], Tensor]
    unembedding: Linear
    logit_multiplier = 1.0
    logit_softcap: float | None = None
    bound_edits = BoundEdits()
    can_resume = True  # whether layers exchange only the residual stream, so that a pass can start at any of them
    _unedited_network: Self | None = None

    def __init__(self, source: Any, devices: Sequence[torch.device], dtype: torch.dtype) -> None:
        validate_modules(source, allow_custom_forward=self.backend == "hooked")
        self.model_type: str = source.config.model_type
        self.device = devices[0]
        self.dtype = dtype
        self._devices = devices
        # A weak reference: a model without other references cannot change, and its unconverted weights can be freed.
        self._source: weakref.ref[nn.Module] | None = weakref.ref(source)
        self._signature = compute_signature(source, self.device, dtype)
        self._synchronized_call = get_call_token()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_source": None, "_synchronized_call": None}

    def _index_sites(self) -> None:
        """Set `sites` and `site_index` from `blocks` and `final_norm`."""
        self.sites = [
            Site(name, layer)
            for layer, block in enumerate(self.blocks)
            for name in SITE_NAMES
            if name in block.site_names
        ]
        if isinstance(self.final_norm, Norm):
            self.sites.append(Site("final_scale", len(self.blocks) - 1))
        self.site_index = dict.fromkeys(self.sites)  # ordered, with constant-time lookup

    @abstractmethod
    def create_forward_pass(self, tokens: Tokens, layout: TokenLayout, **options: Any) -> ForwardPass:
        """Return a pass over the tokens that `layout` selects. See `ForwardPass` for the `options`."""

    def create_edited_view(self, bound_edits: BoundEdits, *, is_trainable: bool = False) -> Self:
        """Return a shallow copy whose passes apply `bound_edits`. It is valid for one call: it never synchronizes.

        With `is_trainable`, gradients reach the edits' tensors and the parameters of their functions.
        """
        view = copy.copy(self)
        view.bound_edits = bound_edits.refresh_operands(self, is_trainable=is_trainable)
        view._unedited_network = self._unedited_network or self
        return view

    @property
    def needs_whole_rows(self) -> bool:
        """Whether a pass must compute each row from position 0, instead of taking earlier positions from a cache.

        The hooked backend recomputes the keys and values of cached tokens, which the bound edits would not reach.
        """
        return self.backend == "hooked" and bool(self.bound_edits)

    @abstractmethod
    def _build_from_source(self, source: Any) -> BaseNetwork:
        """Return a new network like this one, from the current state of `source`."""

    def compute_rotations(self, _positions: Tensor, _row_lengths: Tensor, /) -> list[Rotation | None]:
        """Return each layer's rotation of tokens, given their positions and their rows' lengths, both [token]."""
        return [None] * self.layer_count

    def list_relevance_modules(self) -> tuple[list[Norm], list[nn.Module], list[nn.Module]]:
        """Return what RelP's rules apply to: the norms, the activation functions, and the gated products."""
        raise InputError("RelP needs every norm and activation function of a model, and this model's are not verified.")

    def list_summary_weights(self) -> Iterable[Tensor]:
        """Return the tensors that `WeightSummary` samples. Their order is part of the saved fingerprints."""
        return [self.named_weights[name] for name in sorted(self.named_weights)]

    def synchronize_with_source(self) -> None:
        """Rebuild this network in place if the source model's weights, modules or hooks have changed.

        The comparison is made once per public call, however many passes that call runs.
        """
        source = self._source() if self._source else None
        call_token = get_call_token()
        if source is None or (call_token is not None and call_token is self._synchronized_call):
            return
        with _SYNCHRONIZE_LOCK, isolate_torch_state():
            if compute_signature(source, self.device, self.dtype) != self._signature:
                self._rebuild_from_source(source)
            self._synchronized_call = call_token

    def _rebuild_from_source(self, source: nn.Module) -> None:
        try:
            rebuilt = self._build_from_source(source)
        except AttributeError as error:
            raise InputError(f"A module of the model was replaced by an unsupported one: {error}.") from error
        if rebuilt.layer_count != self.layer_count:
            raise InputError(
                f"The model had {self.layer_count} layers when it was loaded, and now has {rebuilt.layer_count}. "
                "Call `microtome.load` again."
            )
        if rebuilt.sites != self.sites:
            changed_site = min(set(rebuilt.sites) ^ set(self.sites))
            raise InputError(
                f"The model's sites have changed since it was loaded, among them {changed_site}. "
                "Call `microtome.load` again."
            )
        vars(self).update(vars(rebuilt))

    def look_up_embeddings(self, token_ids: Tensor) -> Tensor:
        """Return the embeddings of `token_ids`, [..., d_model], with any multiplier and no position embedding."""
        return apply_multiplier(self.embedding(copy_to_device(token_ids, self.device)), self.embedding_multiplier)

    def unembed_all(self, final: Tensor) -> Tensor:
        """Map the final norm's output to the logits of the whole vocabulary, in float32 or better."""
        return self.unembed_range(final, slice(None))

    def unembed_range(self, final: Tensor, token_ids: slice) -> Tensor:
        """Map the final norm's output to the logits of consecutive `token_ids`, in float32 or better."""
        weight = self.unembedding.weight[token_ids]
        bias = None if self.unembedding.bias is None else self.unembedding.bias[token_ids]
        if self.dtype.itemsize < torch.float32.itemsize:
            logits = compute_float32_logits(final, weight, bias)
        else:
            logits = apply_linear(final, weight, bias)
        return self.apply_logit_softcap(apply_multiplier(logits, self.logit_multiplier))

    def unembed_tokens(self, final: Tensor, token_ids: Tensor) -> Tensor:
        """Map `final`, [vector, d_model], to the logits of `token_ids`, which are [k] or [vector, k]."""
        token_ids = copy_to_device(token_ids, self.device)
        logit_dtype = torch.promote_types(self.dtype, torch.float32)
        final = final.to(logit_dtype)
        weight = self.unembedding.weight[token_ids].to(logit_dtype)
        logits = apply_linear(final, weight) if token_ids.ndim == 1 else torch.linalg.vecdot(final[:, None], weight)
        if self.unembedding.bias is not None:
            logits = logits + self.unembedding.bias[token_ids]
        return self.apply_logit_softcap(apply_multiplier(logits, self.logit_multiplier))

    def apply_logit_softcap(self, logits: Tensor) -> Tensor:
        """Convert `logits` to float32 or better, and apply the model's softcap if it has one."""
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        if not self.logit_softcap:
            return logits
        return torch.tanh(logits / self.logit_softcap) * self.logit_softcap

    def find_sites(self, requested: Sites) -> list[Site]:
        """Validate sites against this model. A name without a layer stands for that site in every layer that has it."""
        return find_sites(requested, self.site_index)

    def filter_sites(self, *names: str) -> list[Site]:
        """Return every site with one of `names`, in execution order. A name that the model lacks is ignored."""
        return [site for site in self.sites if site.name in names]

    def get_site_shape(self, site: Site, sequence_length: int) -> tuple[int, ...]:
        """Return the shape of one token's activation at `site`, in a batch of `sequence_length` positions."""
        return self.blocks[site.layer].get_site_shape(site.name, self.d_model, sequence_length)


def apply_multiplier(values: Tensor, multiplier: float) -> Tensor:
    """Return `values * multiplier`, without a copy if `multiplier` is 1."""
    return values if multiplier == 1 else values * multiplier
