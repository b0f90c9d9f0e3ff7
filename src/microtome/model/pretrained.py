"""Loading and validation of transformers checkpoints. Only configs, vocabularies and safetensors files are read."""

import copy
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForMultimodalLM, AutoTokenizer, TokenizersBackend
from transformers.models.auto.tokenization_auto import (
    MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS,
    tokenizer_class_from_name,
)
from transformers.utils import logging
lazy from accelerate.hooks import remove_hook_from_module

from microtome.core.errors import InputError, translate_resource_errors
from microtome.model import hub
from microtome.model.multimodal import is_multimodal, list_text_weights
from microtome.model.placement import build_device_map
from microtome.model.quantization import configure_quantization, has_batch_dependent_quantization
from microtome.model.validation import require_causal_decoder, require_weight_memory

ADAPTER_CONFIG = "adapter_config.json"

_WEIGHT_INDEX = "model.safetensors.index.json"
_REQUIRED_CONFIG_FILES = ("config.json", ADAPTER_CONFIG)
_CONFIG_FILES = (*_REQUIRED_CONFIG_FILES, "generation_config.json", _WEIGHT_INDEX)
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")
_REQUIRED_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja")
_TOKENIZER_FILES = ("*.json", "merges.txt", "chat_template.jinja", *_VOCABULARY_FILES)

# Causal masks, rotary frequencies and position indices: constants that older versions of transformers saved.
_OBSOLETE_BUFFER_PATTERN = re.compile(
    r"(\.(attn|attention)\.(bias|masked_bias|causal_mask)|rotary_emb\.(inv_freq|cos_cached|sin_cached)|position_ids)$"
)
_OTHER_TASK_PATTERN = re.compile(r"Classification|QuestionAnswering|Reward")
# The weights of a multimodal checkpoint that its text-only class has no use for.
_OTHER_MODALITY_PATTERN = re.compile(r"^(model\.)?\w*(vision|visual|image|audio|vqmodel|multi_?modal)\w*\.")
# The prefixes of the text decoder's weights in a multimodal checkpoint, and those in the decoder's own class.
_TEXT_KEY_MAPPING = frozendict({r"^model\.language_model\.": "model.", r"^language_model\.": ""})
# A config can name an attention kernel on the hub, which transformers would download and run.
_NO_REMOTE_CODE = frozendict(trust_remote_code=False, attn_implementation="eager")


def fetch_configs(name: str, revision: str | None) -> Path:
    """Return a directory with the config files of a model or an adapter, and perhaps none of its weights."""
    return hub.fetch_snapshot(name, revision, [*_CONFIG_FILES], [*_REQUIRED_CONFIG_FILES])


def load_weights(
    name: str, directory: Path, dtype: torch.dtype, devices: Sequence[torch.device], *, prefer_multimodal: bool = False
) -> Any:
    """Return the model whose configs `fetch_configs` put in `directory`, without any adapter.

    The config and `devices` are checked before the download. Each tensor is read from its file straight to its device.
    `prefer_multimodal` selects the multimodal class even if transformers has a text-only one for the checkpoint.
    """
    config = _read_config(name, directory)
    options = configure_quantization(name, config, devices)
    stays_quantized = bool(options)
    with translate_read_errors(f"the config.json of {name}", _build_config_advice(name, directory)):
        empty_model = _build_empty_model(config, dtype, prefer_multimodal=prefer_multimodal)
    if not stays_quantized:
        options |= _configure_placement(name, config, empty_model, devices, dtype)
    is_text_part = is_multimodal(config) and not is_multimodal(empty_model.config)
    if is_text_part:
        quantization_config = getattr(config, "quantization_config", None)
        config = config.get_text_config(decoder=True)
        if quantization_config:
            config.quantization_config = quantization_config
        options["key_mapping"] = dict(_TEXT_KEY_MAPPING)

    directory = _fetch_weights(name, directory)
    with translate_read_errors(f"the weights of {name}"), _hide_adapter(directory) as base_directory:
        model, report = type(empty_model).from_pretrained(
            base_directory,
            config=config,
            dtype=dtype,
            use_safetensors=True,
            # For a model on a GPU, transformers would download kernels from the hub and run them.
            use_kernels=False,
            **_NO_REMOTE_CODE,
            output_loading_info=True,
            # Mismatches are then listed in the report, where `_validate_loading_report` names them.
            ignore_mismatched_sizes=True,
            **options,
        )
        if hasattr(model, "_hf_hook"):
            # A map with several devices adds it. Its reference cycles would keep the model alive after loading.
            remove_hook_from_module(model)
            del model.forward
        if has_batch_dependent_quantization(model):
            model = model.dequantize(dtype)
    if is_text_part:
        report["unexpected_keys"] = [key for key in report["unexpected_keys"] if not _OTHER_MODALITY_PATTERN.match(key)]
    _validate_loading_report(name, type(model).__name__, report)
    return model


def _configure_placement(
    name: str, config: Any, empty_model: Any, devices: Sequence[torch.device], dtype: torch.dtype
) -> dict[str, Any]:
    """Check that the weights fit, and return the options with which `from_pretrained` loads them onto `devices`."""
    is_dequantized = any(getattr(owner, "quantization_config", None) for owner in (config, config.get_text_config()))
    # accelerate treats the CPU in a `device_map` as offloading, and rejects a map that omits a quantizer's tensors.
    if all(device.type != "cpu" for device in devices) and (len(set(devices)) == 1 or not is_dequantized):
        require_weight_memory(name, empty_model.parameters(), dtype, devices)
        return {"device_map": build_device_map(empty_model, devices)}
    require_weight_memory(name, list_text_weights(empty_model), dtype, devices)
    # A tensor that needs no conversion stays memory-mapped.
    if is_dequantized or config.dtype not in (None, dtype):
        require_weight_memory(name, empty_model.parameters(), dtype, [torch.device("cpu")])
    return {}


def _read_config(name: str, directory: Path) -> Any:
    """Return the config in `directory`. Raise `InputError` unless it is a causal language model's."""
    if not (directory / "config.json").is_file():
        raise InputError(f"{name} has no readable config.json. Pass a model saved by `save_pretrained`.")
    fields = read_json_object(name, directory / "config.json")
    _require_library_architecture(name, fields)
    if _OTHER_TASK_PATTERN.search(str(fields.get("architectures"))):
        raise InputError(
            f"{name} has `architectures` {fields['architectures']}: it is a classifier or reward model, and does not "
            "predict tokens. Pass a causal language model, such as the one that it was fine-tuned from."
        )
    with translate_read_errors(f"the config.json of {name}", _build_config_advice(name, directory)):
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
    require_causal_decoder(name, config)
    if not _list_auto_classes(config):
        raise InputError(
            f"The architecture {config.model_type!r} of {name} is not supported: transformers has no causal language "
            "model of that `model_type`. Pass a decoder-only language model, not an encoder."
        )
    return config


def _require_library_architecture(name: str, fields: dict[str, Any]) -> None:
    """Raise `InputError` unless transformers itself implements the model with these config fields."""
    model_type = fields.get("model_type")
    is_known_type = isinstance(model_type, str) and model_type in transformers.CONFIG_MAPPING
    remote_class = str(fields["auto_map"].get("AutoModelForCausalLM", "")) if fields.get("auto_map") else ""
    class_name = remote_class.rpartition(".")[2]
    # Many repositories keep the code that transformers has since adopted, sometimes with other capitalization.
    is_adopted = class_name.lower() in map(str.lower, dir(transformers))
    is_custom_class = class_name in (fields.get("architectures") or ()) and not is_adopted
    if is_custom_class or (fields.get("auto_map") and not is_known_type):
        raise InputError(
            f"{name} (`model_type` {model_type!r}) needs remote code ({remote_class or 'see `auto_map`'}), which "
            "microtome never runs. If you trust it, load the model with transformers' `trust_remote_code=True`, and "
            "pass that model and its tokenizer to `microtome.load`."
        )
    if not is_known_type:
        raise InputError(
            f"The architecture {model_type!r} of {name} is not supported: transformers {transformers.__version__} has "
            "no such `model_type`. Correct its config.json, or upgrade transformers."
        )


def _build_config_advice(name: str, directory: Path) -> str:
    fields = read_json_object(name, directory / "config.json")
    null_fields = ", ".join(key for key, value in fields.items() if value is None)
    return f"Correct that file. Its null fields are: {null_fields}." if null_fields else "Correct that file."


def _list_auto_classes(config: Any) -> list[Any]:
    """Return the auto classes that can build a language model from `config`, the text-only one first."""
    auto_classes: list[Any] = [AutoModelForCausalLM, AutoModelForMultimodalLM]
    return [auto_class for auto_class in auto_classes if type(config) in auto_class._model_mapping]


def _build_empty_model(config: Any, dtype: torch.dtype, *, prefer_multimodal: bool) -> Any:
    """Build the model on the meta device, which selects its class and counts its weights without allocating them."""
    auto_class = _list_auto_classes(config)[-1 if prefer_multimodal else 0]
    config = copy.deepcopy(config)  # `from_config` overwrites its dtype
    with torch.device("meta"):
        try:
            return auto_class.from_config(config, dtype=dtype, **_NO_REMOTE_CODE)
        except ImportError:
            if not is_multimodal(config):
                raise
            # A vision encoder needs a package, such as timm, that the text decoder does not.
            text_config = config.get_text_config(decoder=True)
            return AutoModelForCausalLM.from_config(text_config, dtype=dtype, **_NO_REMOTE_CODE)


def _fetch_weights(name: str, directory: Path) -> Path:
    """Download the safetensors files of the snapshot in `directory`, and return the directory that has them."""
    weight_files = _list_weight_files(name, directory)
    directory = hub.fetch_snapshot(name, hub.get_commit(name, directory), weight_files)
    if weight_files == ["model.safetensors"]:
        require_safetensors_file(name, directory / "model.safetensors")
    return directory


def require_safetensors_file(name: str, path: Path) -> None:
    """Raise `InputError` unless the weight file `path` exists. Libraries would fall back to a pickled file."""
    if not path.exists():
        raise InputError(
            f"{name} has no {path.name}, and pickled weights (.bin, .pt) are never opened, since they can run "
            "code. If you trust them, load them with transformers and write a safe copy with `save_pretrained`."
        )


@contextmanager
def _hide_adapter(directory: Path) -> Iterator[Path]:
    """Yield a view of `directory` without an adapter's config.

    transformers would apply that adapter itself, and its loading report would then omit the base model's weights.
    """
    if not (directory / ADAPTER_CONFIG).exists():
        yield directory
        return
    with TemporaryDirectory() as link_directory:
        for path in directory.iterdir():
            if path.name != ADAPTER_CONFIG:
                Path(link_directory, path.name).symlink_to(path.resolve())
        yield Path(link_directory)


def _list_weight_files(name: str, directory: Path) -> list[str]:
    """Return the names of the checkpoint's safetensors files, which need not be downloaded yet."""
    if (directory / "model.safetensors").exists() or not (directory / _WEIGHT_INDEX).exists():
        return ["model.safetensors"]
    with translate_read_errors(f"the {_WEIGHT_INDEX} of {name}"):
        shard_names = read_json_object(name, directory / _WEIGHT_INDEX)["weight_map"].values()
        if not shard_names or not all(re.fullmatch(r"[\w.-]+\.safetensors", shard) for shard in shard_names):
            raise ValueError("`weight_map` must name safetensors files in the same directory.")
        return sorted(set(shard_names))


def _validate_loading_report(name: str, class_name: str, report: dict[str, Any]) -> None:
    """Raise `InputError` if transformers reported missing, misshapen or unused weights."""
    missing_keys = sorted(report["missing_keys"])
    if missing_keys:
        raise InputError(
            f"{name} lacks {len(missing_keys)} weights, such as {missing_keys[0]}. Pass a complete language model."
        )
    if report["mismatched_keys"]:
        key, stored_shape, expected_shape = min(report["mismatched_keys"])
        raise InputError(
            f"The weight {key} of {name} has shape {tuple(stored_shape)}, and its config.json implies "
            f"{tuple(expected_shape)}. Correct that file, or save the model again."
        )
    unused_keys = sorted(key for key in report["unexpected_keys"] if not _OBSOLETE_BUFFER_PATTERN.search(key))
    if unused_keys:
        raise InputError(
            f"{name} has weights that {class_name} does not use ({len(unused_keys)}, such as {unused_keys[0]}), so it "
            "would run as a different model. Correct its config.json; or, to drop those weights, load it with "
            "transformers and pass that model to `microtome.load` or `save_pretrained`."
        )


def has_weights(directory: Path) -> bool:
    """Return whether `directory` contains a whole model, with its config and its safetensors weights."""
    return (directory / "config.json").exists() and any(directory.glob("model*.safetensors"))


def has_tokenizer(name: str, revision: str | None) -> bool:
    """Return whether a hub repository or a directory contains a vocabulary."""
    directory = hub.fetch_snapshot(name, revision, [*_TOKENIZER_FILES], [*_REQUIRED_TOKENIZER_FILES])
    return bool(_list_vocabulary_files(directory))


def load_tokenizer(name: str, revision: str | None = None) -> Any:
    """Return the transformers tokenizer of a hub model or a directory."""
    directory = hub.fetch_snapshot(name, revision, [*_TOKENIZER_FILES], [*_REQUIRED_TOKENIZER_FILES])
    advice = "Pass a hub name or a directory that has one as `tokenizer` (`--tokenizer`)."
    # Without any of these, transformers silently builds an empty tokenizer.
    if not _list_vocabulary_files(directory):
        raise InputError(f"{name} contains no tokenizer. {advice}")
    with translate_read_errors(f"the tokenizer of {name}"):
        tokenizer_class = _select_tokenizer_class(name, directory)
        tokenizer = tokenizer_class.from_pretrained(directory, trust_remote_code=False)
        if _should_fix_mistral_regex(tokenizer):
            tokenizer = tokenizer_class.from_pretrained(directory, trust_remote_code=False, fix_mistral_regex=True)
        # Some fields of tokenizer_config.json are first read when text is encoded.
        tokenizer("")
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise InputError(f"{name} contains no tokenizer vocabulary that {type(tokenizer).__name__} can read. {advice}")
    return tokenizer


def _list_vocabulary_files(directory: Path) -> list[str]:
    return [file_name for file_name in _VOCABULARY_FILES if (directory / file_name).exists()]


def _select_tokenizer_class(name: str, directory: Path) -> Any:
    """Select the class that can read the saved vocabulary.

    `AutoTokenizer` can override the saved class with the architecture's, which cannot read a custom vocabulary.
    """
    config = read_json_object(name, directory / "config.json")
    tokenizer_config = read_json_object(name, directory / "tokenizer_config.json")
    class_name = tokenizer_config.get("tokenizer_class") or config.get("tokenizer_class")
    saved_class = tokenizer_class_from_name(class_name) if class_name else None
    if _list_vocabulary_files(directory) == ["vocab.txt"]:
        if saved_class is None:
            raise InputError(
                f"{name} has only vocab.txt, and its `tokenizer_class` is {class_name!r}, which transformers lacks. "
                "Set that field in tokenizer_config.json, or pass a tokenizer object to `microtome.load`."
            )
        return saved_class
    if saved_class and config.get("model_type") in MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS:
        algorithm = read_json_object(name, directory / "tokenizer.json").get("model", {}).get("type", "BPE")
        if algorithm != "BPE":
            return TokenizersBackend
    return AutoTokenizer


def _should_fix_mistral_regex(tokenizer: Any) -> bool:
    """Return whether this is Mistral's Tekken tokenizer, saved with a regex that it was not trained with."""
    backend = getattr(tokenizer, "backend_tokenizer", None)
    # transformers sets this attribute to False exactly when it warns.
    if getattr(backend, "fix_mistral_regex", None) is not False:
        return False
    # It warns for every large vocabulary on that architecture, but the fix would corrupt Llama 3's or SentencePiece's.
    return not {"<|begin_of_text|>", "▁the"} & tokenizer.get_vocab().keys()


def read_json_object(name: str, path: Path) -> dict[str, Any]:
    """Return the file's fields, or an empty dictionary if it does not exist."""
    if not path.exists():
        return {}
    with translate_read_errors(f"the {path.name} of {name}"):
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict):
            raise TypeError(f"Expected a JSON object; got {json.dumps(fields)[:40]}.")
    return fields


@contextmanager
def translate_read_errors(description: str, advice: str = "Save or download the model again.") -> Iterator[None]:
    """Silence transformers, and raise `InputError` for a malformed file, which can cause any type of exception."""
    had_progress_bars = logging.is_progress_bar_enabled()
    try:
        with (
            translate_resource_errors(),
            hub.disable_logger_warnings("transformers"),
            warnings.catch_warnings(action="ignore"),
        ):
            logging.disable_progress_bar()
            yield
    except InputError:
        raise
    except Exception as error:
        detail = " ".join(str(error).split()).rstrip(".")
        raise InputError(f"Cannot read {description} ({type(error).__name__}: {detail}). {advice}") from error
    finally:
        if had_progress_bars:
            logging.enable_progress_bar()
