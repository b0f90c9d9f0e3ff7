"""The provenance of a result. An analysis without a model can use this module without importing transformers."""

from importlib.metadata import version

import torch

from microtome.core.provenance import Provenance


def create_provenance(
    name: str, revision: str | None, dtype: torch.dtype, device: torch.device, seed: int
) -> Provenance:
    """Return the provenance of a result, with the versions of the installed libraries."""
    versions = {package: version(package) for package in ("microtome", "torch", "transformers")}
    return Provenance(name, revision, str(dtype).removeprefix("torch."), str(device), seed, versions)
