"""The methods of `Model` that identify it, for fingerprints and results."""

from dataclasses import replace

from microtome.core.provenance import Provenance
from microtome.model.interface.base import ModelBase
from microtome.model.provenance import create_provenance
from microtome.model.weight_summary import WeightSummary


class IdentificationMixin(ModelBase):
    """Sizes, weight summaries and provenance."""

    @property
    def parameter_count(self) -> int:
        """The number of parameters. Tied weights count once."""
        return sum(weight.numel() for weight in self.network.named_weights.values())

    @property
    def weight_bytes(self) -> int:
        """The memory that the parameters occupy, in bytes."""
        return sum(weight.nbytes for weight in self.network.named_weights.values())

    def summarize_weights(self) -> WeightSummary:
        """Summarize a sample of the weights, to compare checkpoints.

        Returns
        -------
        WeightSummary
            A hashable value, which is equal for models with equal weights.

        Examples
        --------
        >>> summary = model.summarize_weights()
        """
        return WeightSummary.from_network(self.network)

    def create_provenance(self, seed: int, *, weight_scores: str | None = None) -> Provenance:
        """Describe this model and the installed libraries, for a result.

        Parameters
        ----------
        seed
            The random seed of the analysis.
        weight_scores
            The parts of the result that are computed from weights alone, as a plural noun phrase. For an edited
            model, a note says that they ignore the edits.

        Returns
        -------
        Provenance
            The model's name, revision, dtype, device and bound edits, `seed`, and the libraries' versions.

        Examples
        --------
        >>> provenance = model.create_provenance(seed=0)
        """
        provenance = create_provenance(self.name, self.revision, self.dtype, self.device, seed)
        edits = tuple(edit.format_description() for edit in self._bound_edits.edits)
        note = f"{weight_scores} are computed from the weights alone, so they ignore the edits."
        return replace(provenance, edits=edits, notes=(note,) if edits and weight_scores else ())
