"""The options and parameter annotations that the `sae` and `clt` commands share."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter

from microtome.command_support.options import ModelOptions
lazy from microtome.model import Model
lazy from microtome.sae.dictionary import Dictionary
lazy from microtome.sae.storage import load_dictionary

DictionaryName = Annotated[
    str, Parameter(help="A directory or hub name, in the format of microtome, SAELens, sparsify or Gemma Scope.")
]
SiteName = Annotated[str, Parameter(help="The activation site to read, such as resid_post.2, mlp_out.4 or z.5.")]
TokenCount = Annotated[int, Parameter(help="The number of tokens to read.")]


@Parameter(name="*", group="Shared options")
@dataclass(frozen=True, kw_only=True)
class DictionaryOptions(ModelOptions):
    """The options of a command that loads a trained dictionary."""

    model: str | None = None
    """The model to use: the dictionary's own if it has moved or is not recorded, or another, such as a fine-tune."""
    centred: bool = False
    """The dictionary was trained on TransformerLens's centred activations, and its files do not record that."""

    def load_dictionary(self, name: str) -> Dictionary:
        """Load the dictionary `name`, without its model."""
        return load_dictionary(name, model=self.model, centred=self.centred or None)

    def load_model_and_dictionary(self, name: str) -> tuple[Model, Dictionary]:
        """Load the dictionary `name`, and either `--model` or the model that the dictionary records."""
        dictionary = self.load_dictionary(name)
        return self.load_recorded_model(dictionary.identity, self.model, f"The dictionary {name}"), dictionary


@Parameter(name="*", group="The dictionary")
@dataclass(frozen=True, kw_only=True)
class DictionaryTrainingOptions:
    """The hyperparameters of a command that trains dictionaries."""

    tokens: int | None = None
    """The number of tokens to read for training. By default, two million."""
    reuse: int | None = None
    """The number of steps that train on each token. By default 1 to 4: most for a short run on a large model."""
    width: int | None = None
    """The number of features in each layer. By default 8 times d_model, or 4 times for `clt train`."""
    k: int | None = None
    """The active features per token: exactly for topk, else on average. By default 32, or 16 for `clt train`."""
    variant: str = "topk"
    """The activation function: topk, batchtopk, jumprelu or relu."""
    penalty: float | None = None
    """For relu and jumprelu: a fixed coefficient of the L1 or L0 penalty. By default, L0 is held at --k."""
    rate: float | None = None
    """The learning rate. By default, computed from the activation dimension and the number of steps."""
    batch: int | None = None
    """The number of tokens per step. By default from 256 to 4,096, increasing with --tokens."""
    held_out_tokens: int | None = None
    """The number of tokens to evaluate on. By default half of --tokens, from 8,000 to 50,000."""
    cache: Path | None = None
    """A directory in which to cache activations, for later runs with the same text, tokens and seed."""

    def to_settings(self) -> dict[str, Any]:
        """Return the options that are set, as keyword arguments of `train_sae`, `train_clt` or `oversample`."""
        return {name: value for name, value in asdict(self).items() if value is not None}
