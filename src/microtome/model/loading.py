"""`microtome.load`: from a hub name, a directory or a transformers model to a validated `Model`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from microtome.core.errors import InputError, require_one_of
from microtome.model import hub, pretrained, saved_adapters
from microtome.model.adapters import list_active_adapters, unwrap_peft_model
from microtome.model.backend_selection import build_network
from microtome.model.devices import resolve_devices, reuse_freed_memory
from microtome.model.model import Model
from microtome.model.multimodal import list_text_weights
from microtome.model.quantization import is_quantized_weight
from microtome.model.tokenizer import TokenizerAdapter
from microtome.model.torch_state import isolate_torch_state
from microtome.model.validation import require_weight_memory, validate_model

DTYPES = ("float32", "bfloat16", "float16", "float64")


@dataclass(frozen=True)
class _ModelSource:
    """A transformers model, with its origin and the devices that it will run on."""

    hf_model: Any
    name: str
    revision: str | None
    devices: list[torch.device]
    # The name and the revision of the repository or directory that has the default tokenizer.
    tokenizer_location: tuple[str, str | None] | None = None


@isolate_torch_state()
def load(
    model: Any,
    tokenizer: Any = None,
    *,
    revision: str | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    start_token: bool = True,
) -> Model:
    """Load a causal language model, to record and edit its activations.

    The weights are used as they are stored: no norm is folded and no matrix is centered, so the activations equal those
    of transformers. Only safetensors weights are read, and no code from the model's repository is run. The model has
    the sites that can be verified against its own forward pass; `inspect_model` lists them.

    A PEFT adapter is merged into a private copy of its base model. Of a multimodal model, the text decoder is loaded.
    Quantized weights are dequantized if transformers can do that while loading, and otherwise run as they are.

    Parameters
    ----------
    model
        A Hugging Face hub name such as `"openai-community/gpt2"`, a directory written by `save_pretrained`, or a
        transformers or peft model in memory. A model in memory is never modified. Its weights are shared unless
        `device`, `dtype` or an adapter requires a copy, and later changes to them, or to which adapters are active,
        take effect in the next call.
    tokenizer
        A hub name, a directory or a transformers tokenizer. By default, the one saved with `model`, or else with an
        adapter's base model. It is required for a model in memory.
    revision
        A branch, tag or commit of a hub model, such as Pythia's `"step1000"`. By default, the main branch.
    device
        A device such as `"cpu"`, `"cuda"` or `"mps"`. Several, as in `"cuda:0,cuda:1"`, divide the layers among them.
        By default, the device of a model in memory, and otherwise an accelerator if there is one.
    dtype
        `"float32"` (the default, whatever the checkpoint's dtype), `"bfloat16"`, `"float16"` or `"float64"`, or the
        corresponding `torch.dtype`.
    start_token
        Whether to prepend a start token to text prompts. Token ids and chat prompts are never changed.

    Returns
    -------
    Model
        The loaded model, which every analysis takes as its first argument.

    Raises
    ------
    InputError
        If the model or tokenizer cannot be found or read; if it is an encoder or a classifier, needs remote code, or
        has a residual stream that cannot be verified; if an adapter cannot be merged; if its quantization method cannot
        run here; if it has non-finite weights; if a model in memory has hooks; if `device` or `dtype` is not available;
        or if the weights do not fit in memory.

    Examples
    --------
    >>> gpt2 = microtome.load("openai-community/gpt2")  # doctest: +SKIP
    >>> pythia = microtome.load("EleutherAI/pythia-70m", revision="step1000", dtype="bfloat16")  # doctest: +SKIP

    A transformers model that is already in memory:

    >>> import transformers
    >>> hf_tokenizer = model.tokenizer.backend
    >>> config = transformers.GPTNeoXConfig(
    ...     vocab_size=len(hf_tokenizer), num_hidden_layers=2, num_attention_heads=2,
    ...     hidden_size=16, intermediate_size=64
    ... )
    >>> untrained = microtome.load(transformers.GPTNeoXForCausalLM(config), hf_tokenizer)
    """
    dtype = resolve_dtype(dtype)
    reuse_freed_memory()
    if isinstance(model, str | Path):
        source = _load_checkpoint(str(model), revision, device, dtype)
    elif _is_transformers_model(model) and tokenizer is not None:
        source = _wrap_model_in_memory(model, revision, device, dtype)
    else:
        raise InputError(
            "`model` must be a hub name, a directory, or a transformers model together with its tokenizer; "
            f"got {type(model).__name__}, and {type(tokenizer).__name__} as `tokenizer`."
        )
    validate_model(source.name, source.hf_model, dtype)
    if tokenizer is None and source.tokenizer_location:
        tokenizer = pretrained.load_tokenizer(*source.tokenizer_location)
    tokenizer = _resolve_tokenizer(tokenizer)
    # The verification runs would log advice on optional kernels, which concerns only transformers' speed.
    with hub.disable_logger_warnings("transformers"):
        is_private = isinstance(model, str | Path)
        network = build_network(source.name, source.hf_model, source.devices, dtype, is_private=is_private)
    end_token_ids = _collect_end_token_ids(source.hf_model, tokenizer)
    return Model(
        network, TokenizerAdapter(tokenizer, start_token=start_token), source.name, source.revision, end_token_ids
    )


def resolve_dtype(dtype: str | torch.dtype | None) -> torch.dtype:
    """Convert one of `DTYPES`, as a name or a dtype, to a dtype. None means float32."""
    name = str(dtype or "float32").removeprefix("torch.")
    require_one_of("dtype", name, DTYPES)
    return getattr(torch, name)


def _is_transformers_model(model: object) -> bool:
    return isinstance(model, torch.nn.Module) and hasattr(model, "config") and hasattr(model, "get_output_embeddings")


def _load_checkpoint(
    name: str, revision: str | None, device: str | torch.device | None, dtype: torch.dtype
) -> _ModelSource:
    devices = resolve_devices(device)
    directory = pretrained.fetch_configs(name, revision)
    commit = hub.get_commit(name, directory)
    if (directory / pretrained.ADAPTER_CONFIG).exists():
        hf_model, tokenizer_location = saved_adapters.load_adapted_model(name, directory, dtype, devices)
        return _ModelSource(hf_model, name, commit, devices, tokenizer_location)
    return _ModelSource(pretrained.load_weights(name, directory, dtype, devices), name, commit, devices, (name, commit))


def _wrap_model_in_memory(
    model: Any, revision: str | None, device: str | torch.device | None, dtype: torch.dtype
) -> _ModelSource:
    hf_model = unwrap_peft_model(model.name_or_path or type(model).__name__, model)
    name = hf_model.name_or_path or type(hf_model).__name__
    if adapter_names := list_active_adapters(hf_model):
        name += f" with adapter {' + '.join(adapter_names)}"
    current_device = None if hf_model.device.type == "meta" else hf_model.device
    devices = resolve_devices(device or current_device)
    device_types = {target.type for target in devices}
    weights_to_copy = [
        weight
        for weight in list_text_weights(hf_model)
        if not is_quantized_weight(weight) and (weight.dtype != dtype or weight.device.type not in device_types)
    ]
    require_weight_memory(name, weights_to_copy, dtype, devices)
    return _ModelSource(hf_model, name, revision, devices)


def _resolve_tokenizer(tokenizer: Any) -> Any:
    if isinstance(tokenizer, str | Path):
        return pretrained.load_tokenizer(str(tokenizer))
    if not hasattr(tokenizer, "eos_token_id"):
        raise InputError(
            f"`tokenizer` must be a hub name, a directory or a transformers tokenizer; got {type(tokenizer)}."
        )
    return tokenizer


def _collect_end_token_ids(hf_model: Any, tokenizer: Any) -> set[int]:
    """Return the ids that end generation. A chat model's generation config can list more than its tokenizer does."""
    configured_ids = getattr(getattr(hf_model, "generation_config", None), "eos_token_id", None)
    if not isinstance(configured_ids, list):
        configured_ids = [configured_ids]
    return {token_id for token_id in (tokenizer.eos_token_id, *configured_ids) if token_id is not None}
