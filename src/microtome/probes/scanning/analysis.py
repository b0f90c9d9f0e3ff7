"""`microtome.scan_text`: the passages of a corpus that a probe scores highest for each class.

1. Divide the corpus into overlapping windows, in which every token is scored once (data/windows.py).
2. Run the model up to the probe's layer, and compute each token's log odds (scoring.py).
3. Keep each class's top passages, and a histogram of all passages (passages.py).
"""

import numpy as np

from microtome.core.errors import InputError, require_at_least
from microtome.data.sources import Texts, convert_to_source
from microtome.data.windows import resolve_window_length
from microtome.model import Model, isolate_torch_state, reuse_freed_memory
from microtome.probes.loading import ProbeLike, load_probe
from microtome.probes.scanning.passages import PassageCollector
from microtome.probes.scanning.result import ScanResult
from microtome.probes.scanning.scoring import iterate_scored_tokens, tokenize_corpus

_MAX_PASSAGE_LENGTH = 256
_MAX_PASSAGE_COUNT = 200


@isolate_torch_state()
def scan_text(
    model: Model,
    probe: ProbeLike,
    text: Texts,
    *,
    tokens: int | None = None,
    passage_length: int = 16,
    passage_count: int = 10,
    window_length: int = 128,
) -> ScanResult:
    """Score every token of a corpus with a probe, and find each class's top passages.

    Memory does not grow with the corpus. A probe assigns any text to one of its classes, so the top passages show
    what it responds to, and not that the class occurs.

    Parameters
    ----------
    model
        The model that the probe was trained on. Its bound edits apply.
    probe
        A `Probe`, its directory, or the result of `train_probe`.
    text
        The documents: a `Source`, a path, a hub data set or a list of texts.
    tokens
        The maximum number of tokens to score, from the beginning of `text`. By default, all of them.
    passage_length
        The number of consecutive tokens whose mean log odds is a passage's score, up to 256. 1 ranks single tokens.
    passage_count
        The number of passages for each class, up to 200. At most three are from one document, unless there are too
        few documents.
    window_length
        The number of tokens that the model sees at once, up to its `context_length`. A longer document is read in
        windows that overlap by an eighth.

    Returns
    -------
    ScanResult
        `top_passages` by class name, best first, and the distribution of all passages' scores.

    Raises
    ------
    InputError
        Before the model runs: if the probe belongs to another model, if `text` cannot be read, or if a number is out
        of range.

    Examples
    --------
    >>> rows = [{"text": f"It was {month} {day}", "label": month} for month in ("May", "June") for day in range(1, 31)]
    >>> probe = microtome.train_probe(model, rows).probe
    >>> result = microtome.scan_text(model, probe, ["It was late in May.", "The cat sat on the mat."])
    >>> top_text = result.top_passages["May"][0].text
    """
    if tokens is not None:
        require_at_least("`tokens`", tokens, 1)
    _validate_range("passage_length", passage_length, _MAX_PASSAGE_LENGTH)
    _validate_range("passage_count", passage_count, _MAX_PASSAGE_COUNT)
    window_length = resolve_window_length(window_length, model)
    probe = load_probe(probe)
    probe.validate_model(model)
    source = convert_to_source(text)
    reuse_freed_memory()

    collector = None
    special_token_count = 0
    outlier_count = 0
    log_odds_sums = np.zeros(len(probe.classes))
    with tokenize_corpus(model, source, tokens, window_length) as corpus:
        for chunk in iterate_scored_tokens(model, probe, corpus):
            collector = collector or PassageCollector(chunk, passage_length, passage_count, corpus.document_count)
            collector.add_tokens(chunk)
            special_token_count += int(chunk.is_special.sum())
            outlier_count += int(chunk.is_outlier.sum())
            log_odds_sums += chunk.log_odds[~chunk.is_excluded].sum(0)
    assert collector, "`tokenize_corpus` rejects a corpus without tokens"
    collector.rank_remaining_passages()

    included_count = corpus.token_count - special_token_count - outlier_count
    mean_log_odds = log_odds_sums / max(1, included_count)
    return ScanResult(
        provenance=model.create_provenance(seed=0),
        source=str(source),
        site=str(probe.site),
        token_count=corpus.token_count,
        document_count=corpus.document_count,
        is_truncated=corpus.is_truncated,
        special_token_count=special_token_count,
        outlier_count=outlier_count,
        window_length=window_length,
        passage_length=passage_length,
        is_chat_probe=probe.chat,
        mean_log_odds=dict(zip(probe.classes, mean_log_odds.tolist(), strict=True)),
        top_passages={
            name: collector.build_passages(model.tokenizer, index) for index, name in enumerate(probe.classes)
        },
        histograms={name: collector.build_histogram(index) for index, name in enumerate(probe.classes)},
    )


def _validate_range(parameter_name: str, value: int, maximum: int) -> None:
    if value not in range(1, maximum + 1) or isinstance(value, float):
        raise InputError(f"`{parameter_name}` must be an integer from 1 to {maximum}; got {value!r}.")
