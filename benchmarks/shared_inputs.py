"""Inputs that a script's main process builds once, so that a peer's process never loads microtome."""

import os
import tempfile

import torch

_PATH_VARIABLE = "MICROTOME_BENCHMARK_INPUTS"
# Deleted when the process exits.
_SCRATCH_DIRECTORY = tempfile.TemporaryDirectory()


def load_shared_inputs(build_inputs):
    """Return `build_inputs()`, which consists of tensors and plain values. A worker reads the main process's copy."""
    if _PATH_VARIABLE not in os.environ:
        path = f"{_SCRATCH_DIRECTORY.name}/inputs.pt"
        torch.save(build_inputs(), path)
        os.environ[_PATH_VARIABLE] = path
    return torch.load(os.environ[_PATH_VARIABLE])
