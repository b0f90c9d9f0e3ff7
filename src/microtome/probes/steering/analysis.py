"""`microtome.steer_with_probe`: generate text with a probe's direction added at several strengths.

1. For each sample, generate an unsteered reply, and for each strength a steered reply and a control. The control adds a
   random vector of the same norm, which is drawn again for each sample.
2. Run the model on each reply without steering, so that the measures depend only on the text. This gives its fluency,
   and its mean activation at the probe's site.
3. Compare the steered replies' activations along the direction with the controls': see `effects.py`.
"""

from collections.abc import Sequence
from itertools import batched
from numbers import Integral

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from microtome.core.errors import InputError, validate_seed
from microtome.core.progress import track_progress
from microtome.data.labelled_rows import format_user_message
from microtome.directions.fluency import measure_fluency
from microtome.directions.steering import (
    CONTROL_ROWS,
    STEERED_ROWS,
    UNSTEERED_ROW,
    RowEditBuilder,
    build_steering_batch,
    generate_samples,
    parse_strengths,
    sample_gaussian_noise,
)
from microtome.model import Edit, GenerationTrace, Model, Prompts, Site, isolate_torch_state
from microtome.probes.loading import ProbeLike, load_probe
from microtome.probes.steering.effects import MeasuredReply, ReplyComparison
from microtome.probes.steering.result import ProbeSteeringResult

_SAMPLES_PER_BATCH = 8


@isolate_torch_state()
@torch.no_grad()
def steer_with_probe(
    model: Model,
    probe: ProbeLike,
    prompt: Prompts,
    *,
    class_name: str | int | None = None,
    strengths: float | Sequence[float] = (-1, 0.5, 1, 2),
    sample_count: int = 8,
    max_tokens: int = 32,
    temperature: float = 0.7,
    seed: int = 0,
) -> ProbeSteeringResult:
    """Generate text with a class's direction added at every token, and with random directions as a control.

    Parameters
    ----------
    model
        The model that the probe was trained on.
    probe
        A probe, or its directory.
    prompt
        The prompt to continue, in any form that `Model.tokenize` accepts. For a chat model's reply, pass
        `model.chat(text)`. If the probe was trained with `chat`, plain text is sent as a user's message.
    class_name
        The class to steer toward. With two classes, the default is the second.
    strengths
        The lengths of the added vector, in units of the distance between the class means. A negative strength steers
        away from the class.
    sample_count
        The number of replies at each strength, and of random directions. Greedy decoding has only one.
    max_tokens
        The maximum number of tokens in a reply.
    temperature
        The sampling temperature. 0 is greedy decoding, which allows no significance test.
    seed
        The seed for the random directions and for sampling. The replies of one sample share their random draws.

    Returns
    -------
    ProbeSteeringResult
        Every reply with its fluency, and for each strength the effect and its test against the controls.

    Raises
    ------
    InputError
        If the probe belongs to another model or has no such class, if `strengths` is empty or not finite, or if
        `sample_count` or an argument of `Model.generate` is out of range.

    Examples
    --------
    >>> rows = [{"text": f"It was {month} {day}", "label": month} for month in ("May", "June") for day in range(1, 31)]
    >>> probe = microtome.train_probe(model, rows).probe
    >>> result = microtome.steer_with_probe(model, probe, "It was", class_name="May", strengths=[1, 2], max_tokens=5)
    >>> texts = result.table()["text"]
    """
    validate_seed(seed)
    sorted_strengths = sorted(set(parse_strengths("strengths", strengths)))
    if not isinstance(sample_count, Integral) or sample_count < 1:
        raise InputError(f"`sample_count` (--sample-count) must be an integer of at least 1; got {sample_count!r}.")
    if temperature == 0:
        sample_count = 1
    probe = load_probe(probe)
    probe.validate_model(model)
    class_index = probe.get_class_index(class_name)
    direction = probe.get_direction(class_name)  # [d_model]
    separation = float(probe.separations[class_index])
    if probe.chat and isinstance(prompt, str):
        prompt = format_user_message(model, prompt)
    prompt_tokens = model.tokenize_single(prompt)

    random_directions = normalize(sample_gaussian_noise((sample_count, len(direction)), seed))  # [sample, d_model]
    sample_seeds = np.random.SeedSequence(int(seed)).generate_state(sample_count).tolist()
    batches = [
        build_steering_batch(
            prompt_tokens,
            sorted_strengths,
            _create_edit_builder(probe.site, separation * direction),
            _create_edit_builder(probe.site, separation * random_direction),
        )
        for random_direction in random_directions
    ]
    replies: list[tuple[MeasuredReply, ...]] = []  # [sample][row]
    for start in track_progress(range(0, sample_count, _SAMPLES_PER_BATCH), "Generating"):
        samples = slice(start, start + _SAMPLES_PER_BATCH)
        trace = generate_samples(
            model, batches[samples], sample_seeds[samples], max_tokens=max_tokens, temperature=temperature
        )
        replies += batched(_measure_replies(model, trace, probe.site), len(batches[0].prompts), strict=True)

    comparison = ReplyComparison(
        unsteered=[rows[UNSTEERED_ROW] for rows in replies],
        direction=direction.numpy(force=True),
        random_directions=random_directions.numpy(),
        separation=separation,
        strength_count=len(sorted_strengths),
    )
    return ProbeSteeringResult(
        provenance=model.create_provenance(seed),
        site=str(probe.site),
        class_name=probe.classes[class_index],
        separation=separation,
        prompt=model.tokenizer.decode(prompt_tokens.get_row(0)),
        temperature=float(temperature),
        unsteered=comparison.summarize_replies(comparison.unsteered),
        steered=[
            comparison.compare_with_controls(
                strength,
                steered=[rows[STEERED_ROWS][index] for rows in replies],
                controls=[rows[CONTROL_ROWS][index] for rows in replies],
            )
            for index, strength in enumerate(sorted_strengths)
        ],
    )


def _create_edit_builder(site: Site, vector: Tensor) -> RowEditBuilder:
    """Return a function that builds the edit that adds a multiple of `vector` to one row."""
    return lambda strength, row: [Edit.add(site, strength * vector, rows=row)]


def _measure_replies(model: Model, trace: GenerationTrace, site: Site) -> list[MeasuredReply]:
    """Run `model` on each row of `trace` without the steering edits, and measure its reply."""
    replies = {}
    for rows in track_progress(model.split_batches(trace.tokens.lengths), "Measuring replies"):
        rerun = model.run(trace.tokens.select_rows(rows), record=site)
        for batch_row, row in enumerate(rows.tolist()):
            token_ids = trace.token_ids[row]
            end = int(trace.tokens.lengths[row])
            start = end - len(token_ids)
            activations = rerun[site][batch_row, start:end]  # [reply token, d_model]
            replies[row] = MeasuredReply(
                text=trace.texts[row],
                fluency=measure_fluency(model, token_ids, rerun.final[batch_row, start - 1 : end - 1]),
                mean_activation=activations.float().mean(0).cpu().numpy(),
            )
    return [replies[row] for row in range(len(trace.tokens))]
