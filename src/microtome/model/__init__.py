"""The engine: Hugging Face modules, run so that every site can be recorded and edited.

Only this package imports transformers. Other packages import from `microtome.model` alone, and see a model through
the interface below. `Network`, `Block`, `ForwardPass` and `TokenLayout` are private to this package.

Two backends share the base classes in `backend.py`. The fused one (`network.py`) runs its own layer loop, with a
built-in, registered or discovered (`discovery/`) family. The hooked one (`hooked/`) runs transformers' forward pass.

The model
    `Model.run`, `Model.generate_trace`, `Model.gradients` and `sweep` run prompts under `Edit` values.
    `Model.bind_edits` returns a model whose every pass applies edits. Code that multiplies by weights to follow a
    direct path must also pass through those edits, with `EditLinearization`.

    - Sites: `sites`, `find_sites`, `filter_sites`, `require_sites`, `get_site_shape` and `is_upstream`.
    - Embedding: `embed_tokens` and `embedding_weight`.
    - Logits: `final_norm`, `unembed`, `unembed_tokens`, `apply_logit_softcap`, `logit_softcap`, `unembedding_weight`,
      `unembedding_bias` and `vocabulary_size`. For the probabilities of a few tokens, `compute_logit_statistics` is
      faster than a softmax of `unembed`.
    - Batch sizes: `compute_token_budget`, `split_batches` and `compute_logit_batch_size`.
    - Contexts: `enable_bfloat16_matmul` and `enable_relp_gradients`.

A layer
    `Model.layers[index]` is a `Layer`, which declares its own sites and their shapes. `Layer.attention` and
    `Layer.mlp` give the head counts, norms and weights of its two branches. Do not assume that all layers are alike:
    select layers with `Model.filter_sites` or `Layer.has_site`, and read head counts from the layer. A branch's
    weights omit its `output_multiplier`.

A norm
    `Model.final_norm` and a branch's `input_norm` and `output_norm` are callable, and affine once their scale is
    fixed: see `apply_without_bias`, `fold_into_weight`, `center_input`, `gain` and `bias`.

Specialized passes
    - `LinearizedModel`: one prompt with attention patterns and norm scales frozen, for attribution graphs.
    - `LinearizedScores`: one layer's attention scores with norm scales frozen, for `explain_attention`.
    - `PairedRun`: clean and corrupt prompts that share a prefix, with gradients, for attribution patching.
    - `compute_residual_jacobians`: `d_model` backward passes over one prompt, for the Jacobian lens.
    - `record_selected_tokens`: some tokens of many rows, without padding, for `collect_activations`.
    - `compute_edge_scores` and `EdgePatcher`: a separate input for each of the `EdgeNodes`, on an `EdgeRun`.

Every import is lazy, so importing this package does not import PyTorch.
"""

lazy from microtome.model.batch_binding import bind_batch_edits
lazy from microtome.model.devices import (
    copy_to_device,
    find_true_indices,
    get_free_memory,
    require_memory,
    resolve_device,
    reuse_freed_memory,
    select_by_mask,
)
lazy from microtome.model.edge_attribution import compute_edge_scores
lazy from microtome.model.edge_nodes import EdgeNodes
lazy from microtome.model.edge_patching import EdgePatcher
lazy from microtome.model.edge_run import EdgeRun
lazy from microtome.model.edits import Edit, Edits, PositionSelector, Read
lazy from microtome.model.edits.linearization import RESIDUAL_SITE_NAMES, EditLinearization
lazy from microtome.model.edits.resolution import resolve_edits
lazy from microtome.model.expert_weights import ExpertWeights, find_expert_weights
lazy from microtome.model.families import Family, register_family
lazy from microtome.model.fingerprint import ModelFingerprint
lazy from microtome.model.freezing import FROZEN_SITES, build_freeze_edits, filter_downstream_edits
lazy from microtome.model.generation_stream import GeneratedToken
lazy from microtome.model.generation_trace import GenerationTrace
lazy from microtome.model.hub import fetch_directory, fetch_file
lazy from microtome.model.kernels import apply_expert_linear, apply_linear, select_top_k
lazy from microtome.model.layer import AttentionBranch, Layer, MlpBranch
lazy from microtome.model.linearized import LinearizedModel, SuffixRun
lazy from microtome.model.linearized_scores import LinearizedScores
lazy from microtome.model.loading import load
lazy from microtome.model.logit_statistics import compute_logit_statistics
lazy from microtome.model.model import Model
lazy from microtome.model.named_positions import find_overlapping_tokens, find_substring_span
lazy from microtome.model.paired_run import AlignedRows, PairedOutput, PairedRun, compute_midpoints
lazy from microtome.model.parameters import NamedParameter, list_parameters
lazy from microtome.model.precision import BFLOAT16_MODES, select_training_dtype
lazy from microtome.model.predictions import get_token_prediction, get_top_predictions
lazy from microtome.model.prompts import Prompts, encode_rendered_prompts, parse_token_ids, validate_token_ids
lazy from microtome.model.provenance import create_provenance
lazy from microtome.model.readout import ActivationMetric, LogitFunction, Readout
lazy from microtome.model.relevance import compute_identity_rule_derivative
lazy from microtome.model.residual_jacobians import compute_residual_jacobians
lazy from microtome.model.sites import EMBEDDING_SITE, EXPERT_SITES, Site, Sites
lazy from microtome.model.sweep_engine import Sweep, sweep
lazy from microtome.model.token_recording import record_selected_tokens
lazy from microtome.model.tokenizer import REPLACEMENT_CHARACTER, TokenizerAdapter
lazy from microtome.model.tokens import Tokens
lazy from microtome.model.torch_state import isolate_torch_state
lazy from microtome.model.trace import Gradients, Trace
lazy from microtome.model.vocabulary_chunks import ChunkedSoftmax, split_vocabulary
lazy from microtome.model.weight_summary import WeightSummary
lazy from microtome.model.weights import FactoredMatrix, HeadWeights

__all__ = [
    "BFLOAT16_MODES",
    "EMBEDDING_SITE",
    "EXPERT_SITES",
    "FROZEN_SITES",
    "REPLACEMENT_CHARACTER",
    "RESIDUAL_SITE_NAMES",
    "ActivationMetric",
    "AlignedRows",
    "AttentionBranch",
    "ChunkedSoftmax",
    "EdgeNodes",
    "EdgePatcher",
    "EdgeRun",
    "Edit",
    "EditLinearization",
    "Edits",
    "ExpertWeights",
    "FactoredMatrix",
    "Family",
    "GeneratedToken",
    "GenerationTrace",
    "Gradients",
    "HeadWeights",
    "Layer",
    "LinearizedModel",
    "LinearizedScores",
    "LogitFunction",
    "MlpBranch",
    "Model",
    "ModelFingerprint",
    "NamedParameter",
    "PairedOutput",
    "PairedRun",
    "PositionSelector",
    "Prompts",
    "Read",
    "Readout",
    "Site",
    "Sites",
    "SuffixRun",
    "Sweep",
    "TokenizerAdapter",
    "Tokens",
    "Trace",
    "WeightSummary",
    "apply_expert_linear",
    "apply_linear",
    "bind_batch_edits",
    "build_freeze_edits",
    "compute_edge_scores",
    "compute_identity_rule_derivative",
    "compute_logit_statistics",
    "compute_midpoints",
    "compute_residual_jacobians",
    "copy_to_device",
    "create_provenance",
    "encode_rendered_prompts",
    "fetch_directory",
    "fetch_file",
    "filter_downstream_edits",
    "find_expert_weights",
    "find_overlapping_tokens",
    "find_substring_span",
    "find_true_indices",
    "get_free_memory",
    "get_token_prediction",
    "get_top_predictions",
    "isolate_torch_state",
    "list_parameters",
    "load",
    "parse_token_ids",
    "record_selected_tokens",
    "register_family",
    "require_memory",
    "resolve_device",
    "resolve_edits",
    "reuse_freed_memory",
    "select_by_mask",
    "select_top_k",
    "select_training_dtype",
    "split_vocabulary",
    "sweep",
    "validate_token_ids",
]
