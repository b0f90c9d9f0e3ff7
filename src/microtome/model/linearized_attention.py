"""One layer's attention as a linear map from `resid_pre` to `attn_out`, with its pattern and norm scales frozen.

The map has three stages, each with its transpose. Only the second moves anything between positions, so the others take
vectors of any shape, with `positions` that broadcast to it.

    resid_pre to values    `propagate_to_values`    `backpropagate_from_values`
    values to z            `apply_pattern`          `apply_transposed_pattern`
    z to attn_out          `propagate_from_z`       `backpropagate_to_z`
"""

from dataclasses import dataclass

from torch import Tensor

from microtome.core.errors import InputError
from microtome.model.backend import apply_multiplier
from microtome.model.block import Block
from microtome.model.kernels import apply_linear
from microtome.model.sites import Site
lazy from microtome.model.linearized import LinearizedModel

type _Positions = Tensor | slice


@dataclass(frozen=True, eq=False)
class LinearizedAttention:
    """The view of one layer that `LinearizedModel.get_attention` returns. Values have one head for each query head."""

    _linearized: LinearizedModel
    _block: Block
    _layer: int
    _value_weights: dict[int, Tensor]  # a cache that all views share, by layer

    @property
    def head_count(self) -> int:
        """The number of query heads."""
        return self._block.n_heads

    @property
    def has_inner_edits(self) -> bool:
        """Whether a bound edit lies between the input norm and the output projection."""
        return self._has_input_edits or self._has_edits("z")

    def propagate_to_values(self, vectors: Tensor, positions: _Positions) -> Tensor:
        """Map `vectors`, [..., d_model], to values, [..., head, d_head]."""
        block = self._block
        if self._has_input_edits:
            if block.attn_in_norm:
                vectors = block.attn_in_norm.apply_without_bias(vectors, self._get_scale("attn_in", positions))
            vectors = self._propagate_edits("attn_in", vectors, positions)
        values = apply_linear(vectors, self._get_value_weight())
        if self._is_norm_folded:
            values *= self._get_scale("attn_in", positions)
        values = self._propagate_edits("v", values.unflatten(-1, (block.n_kv_heads, -1)), positions)
        return values.repeat_interleave(block.kv_group_size, -2) if block.kv_group_size > 1 else values

    def backpropagate_from_values(self, gradient: Tensor, positions: _Positions) -> Tensor:
        """Map a `gradient`, [..., head, d_head], to [..., d_model]."""
        block = self._block
        if block.kv_group_size > 1:
            gradient = gradient.unflatten(-2, (block.n_kv_heads, -1)).sum(-2)
        gradient = self._backpropagate_edits("v", gradient, positions)
        gradient = apply_linear(gradient.flatten(-2), self._get_value_weight().T)
        if self._has_input_edits:
            gradient = self._backpropagate_edits("attn_in", gradient, positions)
            if block.attn_in_norm:
                gradient = block.attn_in_norm.fold_into_weight(gradient)
        return gradient.mul_(self._get_scale("attn_in", positions)) if block.attn_in_norm else gradient

    def apply_pattern(self, values: Tensor, positions: slice) -> Tensor:
        """Map `values`, [row, position, head, d_head], to `z` before its bound edits, at the same `positions`."""
        return _apply_head_weights(self._get_pattern()[:, positions, positions], values)

    def apply_transposed_pattern(self, gradient: Tensor, positions: slice) -> Tensor:
        """Map a `gradient`, [row, position, head, d_head], from `z` to the values at the same `positions`."""
        return _apply_head_weights(self._get_pattern()[:, positions, positions].mT, gradient)

    def propagate_from_z(self, z: Tensor, positions: _Positions) -> Tensor:
        """Map `z` before its bound edits, [..., head, d_head], to [..., d_model]."""
        z = self._propagate_edits("z", z, positions)
        vectors = apply_linear(z.flatten(-2), self._block.head_output_weight.flatten(0, 1).float().T)
        return self._propagate_raw_output(vectors, positions)

    def backpropagate_to_z(self, gradient: Tensor, positions: _Positions) -> Tensor:
        """Map a `gradient`, [..., d_model], to `z` before its bound edits, [..., head, d_head]."""
        return self._backpropagate_edits("z", self.backpropagate_output(gradient, positions), positions)

    def backpropagate_output(self, gradient: Tensor, positions: _Positions) -> Tensor:
        """Map a `gradient`, [..., d_model], to `z` after its bound edits, [..., head, d_head]."""
        block = self._block
        gradient = apply_multiplier(self._backpropagate_edits("attn_out", gradient, positions), block.attn_multiplier)
        if block.attn_out_norm:
            gradient = block.attn_out_norm.fold_into_weight(gradient) * self._get_scale("attn_out", positions)
        gradient = self._backpropagate_edits("attn_out_raw", gradient, positions)
        z_gradient = apply_linear(gradient, block.head_output_weight.flatten(0, 1).float())
        return z_gradient.unflatten(-1, (block.n_heads, -1))

    def propagate_local_vectors(self, vectors: Tensor, keys: Tensor, queries: slice) -> Tensor:
        """Map `vectors`, [row, d_model], each at its position in `keys`, to `attn_out`, [row, query, d_model].

        Applying the pattern last takes one product with the output weight, and not one for each query. That is valid
        only without `has_inner_edits`.
        """
        values = self.propagate_to_values(vectors, keys).transpose(0, 1)  # [head, row, d_head]
        head_outputs = values @ self._block.head_output_weight.float()  # [head, row, d_model]
        pattern = self._get_pattern()[:, queries, keys].permute(2, 1, 0)  # [row, query, head]
        return self._propagate_raw_output(pattern.contiguous() @ head_outputs.transpose(0, 1), queries)

    def backpropagate_local_gradients(self, gradient: Tensor, queries: Tensor, keys: slice) -> Tensor:
        """Map a `gradient`, [row, d_model], each at its position in `queries`, to `resid_pre`, [row, key, d_model].

        The method and its condition are those of `propagate_local_vectors`.
        """
        block = self._block
        z_gradient = self.backpropagate_output(gradient, queries).transpose(0, 1)  # [head, row, d_head]
        value_weight = self._get_value_weight().unflatten(0, (block.n_kv_heads, -1))  # [kv head, d_head, d_model]
        head_gradients = z_gradient.reshape(block.n_kv_heads, -1, block.d_head) @ value_weight
        head_gradients = head_gradients.view(block.n_heads, len(gradient), -1)  # [head, row, d_model]
        pattern = self._get_pattern()[:, queries, keys].permute(1, 2, 0)  # [row, key, head]
        if block.attn_in_norm:
            pattern = pattern * self._get_scale("attn_in", keys)
        return pattern.contiguous() @ head_gradients.transpose(0, 1)

    def _propagate_raw_output(self, vectors: Tensor, positions: _Positions) -> Tensor:
        """Map `vectors` from before the bound edits at `attn_out_raw` to `attn_out`."""
        block = self._block
        vectors = self._propagate_edits("attn_out_raw", vectors, positions)
        if block.attn_out_norm:
            vectors = block.attn_out_norm.apply_without_bias(vectors, self._get_scale("attn_out", positions))
        return self._propagate_edits("attn_out", apply_multiplier(vectors, block.attn_multiplier), positions)

    @property
    def _has_input_edits(self) -> bool:
        if self._has_edits("v_resid"):
            # Each head then has its own norm scale, which no site records.
            raise InputError(
                f"An attribution graph cannot pass through the bound edit at v_resid.{self._layer}. Bind it at "
                f"v.{self._layer}."
            )
        return self._has_edits("attn_in") or self._has_edits("v")

    @property
    def _is_norm_folded(self) -> bool:
        return self._block.attn_in_norm is not None and not self._has_input_edits

    def _get_value_weight(self) -> Tensor:
        """Return the value projection, [kv head * d_head, d_model], with the input norm if `_is_norm_folded`."""
        if self._layer not in self._value_weights:
            norm = self._block.attn_in_norm
            weight = self._block.get_input_weight("v").flatten(0, 1).float()
            self._value_weights[self._layer] = (
                norm.fold_into_weight(weight) if norm and self._is_norm_folded else weight
            )
        return self._value_weights[self._layer]

    def _get_pattern(self) -> Tensor:
        """Return the frozen pattern, [head, query, key]."""
        pattern = self._linearized.activations[Site("pattern", self._layer)].transpose(0, 1)
        # The recording precedes the causal mask that follows the edits.
        return pattern.tril() if self._has_edits("pattern") else pattern

    def _get_scale(self, site_name: str, positions: _Positions) -> Tensor:
        return self._linearized.get_norm_scale(Site(site_name, self._layer), positions)

    def _has_edits(self, site_name: str) -> bool:
        return self._linearized.has_edits(Site(site_name, self._layer))

    def _propagate_edits(self, site_name: str, vectors: Tensor, positions: _Positions) -> Tensor:
        return self._linearized.propagate_edits(Site(site_name, self._layer), vectors, positions)

    def _backpropagate_edits(self, site_name: str, gradient: Tensor, positions: _Positions) -> Tensor:
        return self._linearized.backpropagate_edits(Site(site_name, self._layer), gradient, positions)


def _apply_head_weights(weights: Tensor, values: Tensor) -> Tensor:
    """Apply each head's `weights`, [head, output position, position], to `values`, [row, position, head, d_head]."""
    mixed = weights.contiguous() @ values.permute(2, 1, 0, 3).flatten(2)  # [head, output position, row * d_head]
    return mixed.unflatten(2, (len(values), -1)).permute(2, 1, 0, 3)
