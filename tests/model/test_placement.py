"""A checkpoint is read straight to its devices, which are simulated unless the machine has GPUs."""

import peft
import pytest
import tiny
import torch
from hooks import assert_close
from simulated_gpu import simulate_gpu

import microtome
from microtome import InputError
from microtome.model import backend_selection, pretrained, validation

TOKEN_IDS = [[5, 9, 2, 7]]
TWO_GPUS = [torch.device("cuda", 0), torch.device("cuda", 1)]


@pytest.fixture(scope="module")
def checkpoint_directory(tmp_path_factory):
    """A bfloat16 model in `base`, and a DoRA adapter for it in `adapter`."""
    directory = tmp_path_factory.mktemp("checkpoints")
    base_model = tiny.build_reference_model("llama", intermediate_size=48).to(torch.bfloat16)
    base_model.save_pretrained(directory / "base")
    tiny.get_tokenizer().save_pretrained(directory / "base")
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False, use_dora=True)
    peft_model = peft.get_peft_model(base_model, config)
    peft_model.peft_config["default"].base_model_name_or_path = str(directory / "base")
    peft_model.save_pretrained(directory / "adapter")
    return directory


@pytest.fixture
def no_host_memory(monkeypatch):
    monkeypatch.setattr(validation, "get_free_memory", lambda device: 0 if device.type == "cpu" else 1 << 30)


def read_weights(directory, devices):
    return pretrained.load_weights(str(directory), directory, torch.float32, devices)


@pytest.mark.usefixtures("no_host_memory")
def test_weights_are_converted_onto_the_gpu_without_host_memory(checkpoint_directory):
    with simulate_gpu():
        hf_model = read_weights(checkpoint_directory / "base", TWO_GPUS[:1])
        assert {(weight.device.type, weight.dtype) for weight in hf_model.parameters()} == {("cuda", torch.float32)}


@pytest.mark.usefixtures("no_host_memory")
def test_device_map_divides_only_the_projections_among_gpus(checkpoint_directory):
    with simulate_gpu():
        hf_model = read_weights(checkpoint_directory / "base", TWO_GPUS)
    second_gpu_names = {name for name, device in hf_model.hf_device_map.items() if device == TWO_GPUS[1]}
    last_layer_names = [name for name, _ in hf_model.named_parameters() if ".2." in name]
    assert second_gpu_names == {name for name in last_layer_names if "_proj." in name}
    assert not any("forward" in vars(module) for module in hf_model.modules())


@pytest.mark.usefixtures("no_host_memory")
def test_devices_that_include_the_cpu_need_host_memory(checkpoint_directory):
    with simulate_gpu(), pytest.raises(InputError, match="is free on cpu"):
        microtome.load(checkpoint_directory / "base", device="cuda,cpu")


@pytest.mark.parametrize("name", ["base", "adapter"])
@pytest.mark.parametrize("device", ["cuda", "cuda,cpu"])
def test_logits_match_the_cpu_on_simulated_gpus(checkpoint_directory, name, device):
    expected_logits = microtome.load(checkpoint_directory / name, device="cpu").run(TOKEN_IDS).logits
    with simulate_gpu():
        logits = microtome.load(checkpoint_directory / name, device=device).run(TOKEN_IDS).logits
        assert logits.is_cuda
    assert_close(logits, expected_logits)


@pytest.mark.parametrize("name", ["base", "adapter"])
@pytest.mark.parametrize("device", ["cuda", "cuda:0,cuda:1"])
def test_logits_match_the_cpu_on_real_gpus(checkpoint_directory, name, device):
    if torch.cuda.device_count() < len(device.split(",")):
        pytest.skip("Too few GPUs")
    expected_logits = microtome.load(checkpoint_directory / name, device="cpu").run(TOKEN_IDS).logits
    logits = microtome.load(checkpoint_directory / name, device=device).run(TOKEN_IDS).logits
    assert_close(logits.cpu(), expected_logits, 0.01)


def test_saved_adapter_is_merged_without_a_second_copy_of_the_weights(checkpoint_directory, monkeypatch):
    source_models = []
    monkeypatch.setattr(backend_selection, "validate_modules", lambda model, **_options: source_models.append(model))
    model = microtome.load(checkpoint_directory / "adapter", device="cpu")
    source_addresses = {weight.data_ptr() for weight in source_models[0].parameters()}
    assert {weight.data_ptr() for weight in model._network.named_weights.values()} == source_addresses


def test_hub_kernels_are_never_requested(checkpoint_directory):
    assert not read_weights(checkpoint_directory / "base", [torch.device("cpu")]).use_kernels
