"""The selection of the matrix multiplication kernel, and the scope of bfloat16 multiplication."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hooks import assert_close

from microtome.model import kernels

requires_onednn = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This PyTorch has no oneDNN")


@pytest.fixture
def get_policy(monkeypatch):
    def get_policy_for(is_amd, has_avx512, **environment):
        for name in ("MICROTOME_MATMUL", "ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA"):
            monkeypatch.setenv(name, environment.get(name, ""))
        monkeypatch.setattr(kernels, "_is_amd_processor", lambda: is_amd)
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_f": has_avx512})
        return kernels.get_matmul_policy.__wrapped__()

    return get_policy_for


@requires_onednn
def test_policy_follows_processor_and_environment(get_policy):
    assert get_policy(is_amd=False, has_avx512=True) == "torch"
    assert get_policy(is_amd=True, has_avx512=True) == "amd-avx512"
    assert get_policy(is_amd=True, has_avx512=False) == "amd-avx2"
    assert get_policy(is_amd=True, has_avx512=True, ONEDNN_MAX_CPU_ISA="AVX2") == "amd-avx2"
    assert get_policy(is_amd=True, has_avx512=True, ONEDNN_MAX_CPU_ISA="AVX512_CORE") == "amd-avx512"
    assert get_policy(is_amd=True, has_avx512=True, MICROTOME_MATMUL="torch") == "torch"


def test_policy_falls_back_without_the_private_operator(get_policy, monkeypatch):
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    assert get_policy(is_amd=True, has_avx512=True, MICROTOME_MATMUL="onednn") == "torch"


def test_avx2_policy_avoids_onednn_for_many_rows_and_transposed_weights(monkeypatch):
    weight = torch.empty(3072, 768)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert not kernels.should_use_onednn("amd-avx2", 8, weight)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
    assert kernels.should_use_onednn("amd-avx2", 8, weight.T)
    assert not kernels.should_use_onednn("amd-avx2", 1, weight.T)
    assert kernels.should_use_onednn("amd-avx2", 120, weight)
    assert not kernels.should_use_onednn("amd-avx2", 120, weight.T)
    assert not kernels.should_use_onednn("amd-avx2", 2000, weight)
    assert not kernels.should_use_onednn("amd-avx2", 4, weight[:32])
    assert kernels.should_use_onednn("amd-avx2", 2000, torch.empty(20_000, 64))


@requires_onednn
@pytest.mark.parametrize("policy", ["onednn", "amd-avx2", "amd-avx512"])
@pytest.mark.parametrize("row_count", [3, 40])
def test_every_policy_equals_pytorch_forward_and_backward(policy, row_count, monkeypatch):
    monkeypatch.setattr(kernels, "get_matmul_policy", lambda: policy)
    generator = torch.Generator().manual_seed(0)
    weight = torch.randn(1024, 512, generator=generator) / 30
    bias = torch.randn(1024, generator=generator)
    inputs = torch.randn(2, row_count, 512, generator=generator).requires_grad_()
    outputs = kernels.apply_linear(inputs, weight, bias)
    expected_outputs = torch.nn.functional.linear(inputs, weight, bias)
    assert_close(outputs, expected_outputs)
    (gradient,) = torch.autograd.grad(outputs.square().sum(), inputs)
    (expected_gradient,) = torch.autograd.grad(expected_outputs.square().sum(), inputs)
    assert_close(gradient, expected_gradient)


def test_bfloat16_multiplication_does_not_leak_into_another_thread():
    projection = kernels.Linear(torch.randn(64, 64), None)
    inputs = torch.randn(4, 64)
    expected_outputs = projection(inputs)
    with kernels.multiply_in_bfloat16([projection]), ThreadPoolExecutor(1) as executor:
        assert projection.uses_bfloat16
        assert torch.equal(executor.submit(projection, inputs).result(), expected_outputs)
    assert not projection.uses_bfloat16
