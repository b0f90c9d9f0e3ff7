"""`Probe`: a linear classifier of one site's activations, and the direction of each class.

A logistic regression reads a class well, and a difference of class means steers toward it well. They are different
vectors, so a probe has both: `weights` for scoring, and `directions` for edits. `scoring.py` implements the
scoring methods, and `loading.py` reads a saved probe.
"""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
from pydantic import TypeAdapter
from torch import Tensor
from torch.nn.functional import normalize

from microtome.core.errors import InputError
from microtome.core.formatting import format_list
from microtome.data.collection.pooling import Pooling
from microtome.data.labels import find_label_index
from microtome.model import (
    Edit,
    GenerationTrace,
    Model,
    ModelFingerprint,
    PositionSelector,
    Prompts,
    Site,
    isolate_torch_state,
)
from microtome.probes import scoring
from microtome.probes.storage import ProbeRecord
from microtome.probes.token_scores import TokenScores

type ClassName = str | int | None


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """A linear classifier, `softmax(activation @ weights.T + biases)`, and a steering direction for each class.

    Get one from the result of `train_probe`, or from `load_probe`. Its tensors are float32, on the CPU.

    Attributes
    ----------
    site
        The site that it reads.
    pooling
        How a text's activations become one vector, as in `collect_activations`.
    classes
        The class names, in the order of every [class] axis.
    weights
        [class, d_model]: the logistic regression's weights, which apply to unstandardized activations.
    biases
        [class]: its biases.
    class_means
        [class, d_model]: the mean pooled activation of each class's training texts.
    fingerprint
        The model that it was trained on.
    chat
        Whether each plain text was sent as a user's message in training. Scoring then does the same.

    Examples
    --------
    >>> rows = [{"text": f"It was {month} {day}", "label": month} for month in ("May", "June") for day in range(1, 31)]
    >>> probe = microtome.train_probe(model, rows).probe
    >>> probabilities = probe.score_texts(model, ["It was May", "It was June"])  # [text, class]
    >>> texts = model.generate("It was", probe.build_steering_edit(1.0, "May"), max_tokens=3)
    """

    site: Site
    pooling: str
    classes: list[str]
    weights: Tensor
    biases: Tensor
    class_means: Tensor
    fingerprint: ModelFingerprint
    chat: bool = False

    def __post_init__(self) -> None:
        class_count = len(self.classes)
        if class_count < 2 or len(set(self.classes)) < class_count:
            raise InputError(f"`classes` must be two or more different names; got {self.classes!r:.80}.")
        if Pooling.parse(self.pooling).keeps_every_token:
            raise InputError(f"`pooling` must give one vector for each text, as 'last' does; got {self.pooling!r}.")
        matrix_shape = (class_count, *self.weights.shape[-1:])
        for name, shape in (("weights", matrix_shape), ("biases", (class_count,)), ("class_means", matrix_shape)):
            tensor = getattr(self, name)
            if tensor.shape != shape:
                raise InputError(f"`{name}` has the shape {list(tensor.shape)}; expected {list(shape)}.")
            if not tensor.isfinite().all():
                raise InputError(f"`{name}` contains NaN or infinity. Train the probe again.")

    def __repr__(self) -> str:
        classes = format_list(map(repr, self.classes), 8)
        return f"Probe({classes} at {self.site} of {self.fingerprint.name}; pooling: {self.pooling})"

    # Directions.

    @property
    def directions(self) -> Tensor:
        """[class, d_model]: the unit vector to each class's mean, from the average of the other classes' means."""
        return normalize(self._mean_differences, dim=1)

    @property
    def separations(self) -> Tensor:
        """[class]: the distance between those two points, which is the unit of steering strength."""
        return self._mean_differences.norm(dim=1)

    @cached_property
    def _mean_differences(self) -> Tensor:
        other_means = (self.class_means.sum(0) - self.class_means) / (len(self.classes) - 1)
        return self.class_means - other_means

    def get_class_index(self, class_name: ClassName = None) -> int:
        """Look up a class by its name.

        Parameters
        ----------
        class_name
            A label, in any spelling that the labelled file could use: `1` is the label "1", and not an index. With
            two classes, the default is the second, such as "1", "true" or "positive".

        Returns
        -------
        int
            The index into `classes`.

        Raises
        ------
        InputError
            If there is no such class, or if `class_name` is omitted and there are more than two.
        """
        if class_name is None and len(self.classes) == 2:
            return 1
        index = None if class_name is None else find_label_index(self.classes, str(class_name))
        if index is None:
            raise InputError(
                f"`class_name` must be one of the probe's classes, {format_list(map(repr, self.classes), 20)}; got "
                f"{class_name!r}."
            )
        return index

    def get_direction(self, class_name: ClassName = None) -> Tensor:
        """Return the unit difference-of-means direction of one class, for any `Edit`.

        Parameters
        ----------
        class_name
            The class, as in `get_class_index`.

        Returns
        -------
        Tensor
            [d_model].

        Raises
        ------
        InputError
            If there is no such class, or if its mean equals that of the others.
        """
        index = self.get_class_index(class_name)
        if not self.separations[index]:
            raise InputError(
                f"The class {self.classes[index]!r} has the same mean at {self.site} as the others, so it has no "
                "direction. Train the probe at another layer, or with another `pooling`."
            )
        return self.directions[index]

    def build_steering_edit(
        self, strength: float, class_name: ClassName = None, *, positions: PositionSelector | None = None
    ) -> Edit:
        """Return an edit that adds a class's direction at `site`.

        Parameters
        ----------
        strength
            The length of the added vector, in units of the class's separation. 1 moves the other classes' mean onto
            this class's, and a negative value steers away from it.
        class_name
            The class, as in `get_class_index`.
        positions
            The token positions to edit, as in `Edit`. By default, all but position 0.

        Returns
        -------
        Edit
            The edit, for `run`, `generate`, `bind_edits` or `sweep`.

        Raises
        ------
        InputError
            If `strength` is not finite, or if `get_direction` rejects the class.
        """
        if not math.isfinite(strength):
            raise InputError(f"`strength` must be finite; got {strength}.")
        length = strength * self.separations[self.get_class_index(class_name)]
        return Edit.add(self.site, length * self.get_direction(class_name), positions=positions)

    def build_ablation_edit(self, class_name: ClassName = None, *, positions: PositionSelector | None = None) -> Edit:
        """Return an edit that projects a class's direction out of `site`.

        Parameters
        ----------
        class_name, positions
            As in `build_steering_edit`.

        Returns
        -------
        Edit
            The edit, for `run`, `generate`, `bind_edits` or `sweep`.

        Raises
        ------
        InputError
            If `get_direction` rejects the class.
        """
        return Edit.ablate_direction(self.site, self.get_direction(class_name), positions=positions)

    # Scoring.

    @isolate_torch_state()
    def compute_log_odds(self, activations: Tensor) -> Tensor:
        """Compute the log odds of each class against all others. Their sigmoid is the class's probability.

        Parameters
        ----------
        activations
            [..., d_model] at `site`. The result is differentiable with respect to them.

        Returns
        -------
        Tensor
            [..., class], on the same device, in float32 or better.

        Raises
        ------
        InputError
            If the last axis of `activations` has another size.
        """
        return scoring.compute_log_odds(self, activations)

    @isolate_torch_state()
    def score_texts(self, model: Model, texts: Prompts, *, named_positions: Mapping[str, Any] | None = None) -> Tensor:
        """Classify texts, each pooled as in training.

        Parameters
        ----------
        model
            The model that the probe was trained on. Its bound edits apply.
        texts
            One text or a list of them, in any form that `Model.tokenize` accepts.
        named_positions
            As in `Model.tokenize`. It must define the position that `pooling` names, if any.

        Returns
        -------
        Tensor
            [text, class]: the probability of each class, on the CPU.

        Raises
        ------
        InputError
            If the probe belongs to another model, if `Model.tokenize` rejects a text, or if the texts lack the pooled
            position.
        """
        self.validate_model(model)
        return scoring.score_texts(self, model, texts, named_positions)

    @isolate_torch_state()
    def score_tokens(self, model: Model, texts: Prompts | GenerationTrace) -> TokenScores:
        """Apply the classifier to each token's own activation, without pooling.

        Parameters
        ----------
        model
            The model that the probe was trained on. Its bound edits apply.
        texts
            One text or a list of them, in any form that `Model.tokenize` accepts. Position 0, whose activation is an
            outlier, is not scored. For the result of `generate_trace`, only the replies are scored, from their token
            ids. `model` reads them again, without the `edits` of that call: to include those, record `site` and pass
            it to `compute_log_odds`.

        Returns
        -------
        TokenScores
            For each text, its tokens and their scores.

        Raises
        ------
        InputError
            If the probe belongs to another model, or if `Model.tokenize` rejects a text.
        """
        self.validate_model(model)
        return scoring.score_tokens(self, model, texts)

    def validate_model(self, model: Model) -> None:
        """Check that the probe was trained on `model`, in any precision and with any bound edits.

        Parameters
        ----------
        model
            The model whose activations the probe will read.

        Raises
        ------
        InputError
            If the model has other weights, or if its `site` is missing or has another shape.
        """
        self.fingerprint.validate_model(model, "This probe", can_accept_model=False)
        (site,) = model.find_sites(self.site)
        if (shape := model.get_site_shape(site)) != self.weights.shape[1:]:
            raise InputError(
                f"This probe reads vectors of size {self.weights.shape[1]:,}, and {site} of {model.name} has the shape "
                f"{list(shape)}. Pass the model that it was trained on."
            )

    # Files.

    def save(self, directory: str | Path) -> None:
        """Write `probe.json` and `probe.safetensors`. Saving the result of `train_probe` writes them too.

        Parameters
        ----------
        directory
            The output directory. A different probe there moves to a `previous-*` subdirectory.

        Raises
        ------
        InputError
            If the directory cannot be written or holds another probe's report, or if saving would replace a file that
            microtome did not write.
        """
        self.to_record().save(Path(directory).expanduser())

    def to_record(self) -> ProbeRecord:
        """Return the fields in the form that a result stores, which needs no PyTorch."""
        return ProbeRecord(
            site=str(self.site),
            pooling=self.pooling,
            classes=list(self.classes),
            weights=self.weights.float().numpy(force=True),
            biases=self.biases.float().numpy(force=True),
            class_means=self.class_means.float().numpy(force=True),
            model=asdict(self.fingerprint),
            chat=self.chat,
        )

    @classmethod
    @isolate_torch_state()
    def from_record(cls, record: ProbeRecord) -> Self:
        """Return the probe that `record`, a value of `to_record`, describes."""
        return cls(
            site=Site.parse(record.site),
            pooling=record.pooling,
            classes=list(record.classes),
            weights=torch.tensor(record.weights, dtype=torch.float32, device="cpu"),
            biases=torch.tensor(record.biases, dtype=torch.float32, device="cpu"),
            class_means=torch.tensor(record.class_means, dtype=torch.float32, device="cpu"),
            fingerprint=TypeAdapter(ModelFingerprint).validate_python(record.model),
            chat=record.chat,
        )
