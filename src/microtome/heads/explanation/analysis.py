"""`microtome.explain_attention`: why a head attended. `explainer.py` has the method."""

import operator

import torch

from microtome.core.errors import InputError, validate_seed
from microtome.heads.explanation.explainer import AttentionExplainer
from microtome.heads.explanation.result import AttentionExplanationResult
from microtome.heads.explanation.sources import require_upstream_dictionary
from microtome.model import Model, Prompts, isolate_torch_state, require_memory
from microtome.sae.provenance import build_provenance
from microtome.sae.storage import DictionaryLike, load_dictionary

_PAIRED_SOURCE_COUNT = 6
# The float32 copies that exist at once: of one layer's scores or pattern, and of its heads' outputs or their gradients.
_SCORE_COPY_COUNT = 8
_OUTPUT_COPY_COUNT = 5


@isolate_torch_state()
@torch.no_grad()
def explain_attention(
    model: Model,
    prompt: Prompts,
    head: str | tuple[int, int],
    *,
    query_position: int = -1,
    key_position: int | None = None,
    dictionary: DictionaryLike | None = None,
    seed: int = 0,
) -> AttentionExplanationResult:
    """Split one attention score exactly among the components, or features, that wrote to its query and its key.

    The score is the key's input to the softmax, minus the mean over the other keys, apart from the start token. Norm
    scales are held at their values on the prompt, and so is the factor by which a softcap shrinks each score.

    Parameters
    ----------
    model
        The model to run.
    prompt
        One prompt, as text or tokens.
    head
        The head, as "layer.head" or (layer, head).
    query_position
        The position that attends. Positions count from 0, including the start token, or from -1 at the prompt's end.
    key_position
        The position that is attended to. By default, the one with the most attention, apart from the start token.
    dictionary
        A sparse autoencoder or transcoder below the head's layer, or its directory or hub name. Its features and its
        reconstruction error replace the components that it reconstructs.
    seed
        Saved in the result's provenance. The analysis draws no random numbers.

    Returns
    -------
    AttentionExplanationResult
        `attention_score`, and `key_contributions` and `query_contributions`, which each sum to it.

    Raises
    ------
    InputError
        If `head` or a position is out of range, the query cannot see the key or sees no other, the head does not read
        what `dictionary` reconstructs, the score cannot be split exactly, as when the model clips its queries, or
        `prompt` is too long for the free memory.

    Examples
    --------
    >>> result = microtome.explain_attention(model, "one two three one two", "2.1", key_position=3)
    >>> largest_key_sources = result.table().nlargest(3, "key")
    """
    validate_seed(seed)
    parsed_head = model.head(head)
    tokens = model.tokenize_single(prompt)
    query = _resolve_position("query_position", query_position, tokens.sequence_length)
    key = None if key_position is None else _resolve_position("key_position", key_position, tokens.sequence_length)
    if key is not None and key > query:
        raise InputError(
            f"`key_position` {key_position} is after `query_position` {query_position}, and a token cannot attend to a "
            f"later one. Pass a `key_position` from 0 to {query}."
        )
    loaded_dictionary = None if dictionary is None else load_dictionary(dictionary)
    if loaded_dictionary:
        loaded_dictionary.validate_model(model)
        require_upstream_dictionary(loaded_dictionary, parsed_head.layer)

    _require_explanation_memory(model, tokens.sequence_length)
    explainer = AttentionExplainer(model, tokens, parsed_head.layer, loaded_dictionary)
    if key is None:
        key = explainer.find_top_key(parsed_head, query)
    explanation = explainer.explain_score(parsed_head, query, key)
    return AttentionExplanationResult(
        provenance=build_provenance(model, seed, *filter(None, [loaded_dictionary])),
        **vars(explanation),
        tokens=explainer.token_texts,
        attention_weights=explainer.get_attention_weights(parsed_head, query).double().numpy(),
        pair_contributions=explainer.compute_pair_contributions(explanation, _PAIRED_SOURCE_COUNT),
        dictionary=loaded_dictionary.name if loaded_dictionary else None,
    )


def _require_explanation_memory(model: Model, token_count: int) -> None:
    elements_per_token = model.n_heads * (_SCORE_COPY_COUNT * token_count + _OUTPUT_COPY_COUNT * model.d_model)
    description = f"Explaining attention over {token_count:,} tokens"
    require_memory(4 * token_count * elements_per_token, model.device, description, "Pass a shorter `prompt`.")


def _resolve_position(parameter_name: str, position: int, token_count: int) -> int:
    """Return `position` counted from 0."""
    if not hasattr(position, "__index__") or not -token_count <= position < token_count:
        raise InputError(
            f"`{parameter_name}` must be an integer from 0 to {token_count - 1}, or from -1 at the end, since the "
            f"prompt has {token_count} tokens; got {position!r}."
        )
    return operator.index(position) % token_count
