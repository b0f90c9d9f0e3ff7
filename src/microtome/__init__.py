"""Look inside Hugging Face language models.

Every import is lazy, so that `microtome --help` and `load_result` never wait for PyTorch.
"""

lazy from importlib.metadata import version

lazy from microtome.causal.ablation.analysis import ablate
lazy from microtome.causal.circuits.analysis import circuit
lazy from microtome.causal.direct_attribution.analysis import direct
lazy from microtome.causal.edit_measurement.ablation_edits import build_ablation_edits
lazy from microtome.causal.edit_measurement.analysis import measure_edits
lazy from microtome.causal.patching.analysis import patch
lazy from microtome.causal.patching.streaming import patch_stream
lazy from microtome.core.distributed import distributed_run
lazy from microtome.core.errors import InputError
lazy from microtome.core.result import Result, load_result
lazy from microtome.data.collection.activation_set import ActivationSet
lazy from microtome.data.collection.collect import collect_activations
lazy from microtome.data.collection.storage import load_activations
lazy from microtome.data.sources import Source
lazy from microtome.graphs.analysis import graph, trace_graph
lazy from microtome.graphs.interventions import Intervention
lazy from microtome.graphs.neuron_edits import build_neuron_edits
lazy from microtome.heads.attention.analysis import attention
lazy from microtome.heads.composition import composition
lazy from microtome.heads.detection.analysis import find_heads
lazy from microtome.heads.detection.formation import heads_over_training
lazy from microtome.heads.explanation.analysis import explain_attention
lazy from microtome.inspection.analysis import inspect_model
lazy from microtome.lens.display.analysis import show_lens
lazy from microtome.lens.jacobian import JacobianLens
lazy from microtome.lens.loading import load_lens
lazy from microtome.lens.training.analysis import train_lens
lazy from microtome.model import (
    ActivationMetric,
    Edit,
    Family,
    GeneratedToken,
    GenerationTrace,
    Model,
    Readout,
    Sweep,
    Tokens,
    Trace,
    load,
    register_family,
    sweep,
)
lazy from microtome.model_diff.analysis import compare_models
lazy from microtome.prediction.analysis import predict
lazy from microtome.probes.loading import load_probe
lazy from microtome.probes.probe import Probe
lazy from microtome.probes.scanning.analysis import scan_text
lazy from microtome.probes.steering.analysis import steer_with_probe
lazy from microtome.probes.token_scores import TokenScores
lazy from microtome.probes.training.analysis import train_probe
lazy from microtome.sae.active_features.analysis import list_active_features
lazy from microtome.sae.browsing.analysis import browse
lazy from microtome.sae.comparison.analysis import compare
lazy from microtome.sae.dictionary import Dictionary
lazy from microtome.sae.evaluation.analysis import evaluate_dictionary
lazy from microtome.sae.export.analysis import export_dictionary
lazy from microtome.sae.feature_edits import build_feature_edits
lazy from microtome.sae.oversampling.analysis import oversample
lazy from microtome.sae.probing.analysis import probe
lazy from microtome.sae.steering.analysis import steer
lazy from microtome.sae.storage import load_dictionary, save_dictionary
lazy from microtome.sae.training.analysis import train_clt, train_sae
lazy from microtome.successor_heads.analysis import successor
lazy from microtome.superposition.analysis import toy

__all__ = [
    "ActivationMetric",
    "ActivationSet",
    "Dictionary",
    "Edit",
    "Family",
    "GeneratedToken",
    "GenerationTrace",
    "InputError",
    "Intervention",
    "JacobianLens",
    "Model",
    "Probe",
    "Readout",
    "Result",
    "Source",
    "Sweep",
    "TokenScores",
    "Tokens",
    "Trace",
    "ablate",
    "attention",
    "browse",
    "build_ablation_edits",
    "build_feature_edits",
    "build_neuron_edits",
    "circuit",
    "collect_activations",
    "compare",
    "compare_models",
    "composition",
    "direct",
    "distributed_run",
    "evaluate_dictionary",
    "explain_attention",
    "export_dictionary",
    "find_heads",
    "graph",
    "heads_over_training",
    "inspect_model",
    "list_active_features",
    "load",
    "load_activations",
    "load_dictionary",
    "load_lens",
    "load_probe",
    "load_result",
    "measure_edits",
    "oversample",
    "patch",
    "patch_stream",
    "predict",
    "probe",
    "register_family",
    "save_dictionary",
    "scan_text",
    "show_lens",
    "steer",
    "steer_with_probe",
    "successor",
    "sweep",
    "toy",
    "trace_graph",
    "train_clt",
    "train_lens",
    "train_probe",
    "train_sae",
]


def __getattr__(name: str) -> str:
    """Return `__version__`, which is read from the package's metadata only on access."""
    if name == "__version__":
        return version("microtome")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
