"""Broadcasts of every kind of entry that a model's or an optimizer's state can hold."""

import pytest
import torch
from torch import nn
from torch.ao.nn import quantized

import perseus.torch.horovod as hvd
from support.jobs import CONFORMANCE
from support.pool import on_every_rank
from support.reference import ALL_TYPES, bits, values


@pytest.fixture(scope="module", params=["2 ranks", "GPU, NCCL, 2 ranks"])
def kind_of_job(request):
    return CONFORMANCE[request.param]


def contents(tensor):
    if tensor.is_nested:
        return list(map(bits, tensor.unbind()))
    return bits(tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense())


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert found[name].layout == expected[name].layout, name
        assert contents(found[name]) == contents(expected[name]), name


def holder_of(tensors):
    module = nn.Module()
    for name, tensor in tensors.items():
        register = module.register_parameter if "parameter" in name else module.register_buffer
        register(name, nn.Parameter(tensor) if "parameter" in name else tensor)
    return module


def shared_with_the_model(rank):
    def square(dtype=torch.float32):
        return values(rank, (4, 4), dtype)

    tied, row = square(), values(rank, 9)
    tensors = {
        **{str(dtype).replace(".", " "): square(dtype) for dtype in ALL_TYPES},
        "scalar": torch.tensor(rank),
        "empty": torch.ones(0, 3),
        "expanded": values(rank, 4).expand(2, 3, 4),
        "tied": tied,
        "tied too": tied,
        "tied and transposed": tied.T,
        "windows": row.unfold(0, 3, 2),
        "overlapping": row[2:],
        "conjugate": square(torch.complex64).conj(),
        "negative": square(torch.complex64).conj().imag,
        "COO": torch.diag(values(rank, 4)).roll(rank, 0).to_sparse(),
        "CSR that grows": square().tril(1 - rank).to_sparse_csr(),
        "CSC that shrinks": square().tril(rank).to_sparse_csc(),
        "CSR parameter": square().tril(rank).to_sparse_csr(),
        "BSR": square().tril(-2 * rank).to_sparse_bsr((2, 2)),
        "quantized": torch.quantize_per_tensor(square(), 0.1, 3, torch.qint8),
        "nested": torch.nested.nested_tensor([square(), square()[:1]]),
    }
    if hasattr(torch, "jagged"):
        tensors["jagged"] = torch.nested.nested_tensor([tied, tied[:1]], layout=torch.jagged)
    if torch.backends.mkldnn.is_available():
        tensors["mkldnn"] = square().cpu().to_mkldnn()
    return tensors


def copied_by_state_dict(rank):
    square, scales = values(rank, (4, 4)).cpu(), torch.full([4], 0.1 + rank, device="cpu")
    return {
        "COO": square.tril(rank).to_sparse(),
        "COO parameter": square.tril(-rank).to_sparse(),
        "uncoalesced": torch.sparse_coo_tensor([[rank, 0]], [1.0, 2.0], [2]).coalesce()
        if rank
        else torch.sparse_coo_tensor([[1, 1]], [3.0, 4.0], [2]),
        "by tensor": torch.quantize_per_tensor(square, 0.1 + rank, rank, torch.quint8),
        "by channel": torch.quantize_per_channel(square, scales, scales.long(), 0, torch.qint8),
        "4 bits": torch.quantize_per_channel(square, scales, scales, 0, torch.quint4x2),
    }


@on_every_rank
def test_entries_that_reach_the_model():
    for made_for_inference in (False, True):
        for tensors_of, keep_vars in (shared_with_the_model, False), (copied_by_state_dict, True):
            with torch.inference_mode(made_for_inference):
                model = holder_of(tensors_of(hvd.rank()))
                state = model.state_dict(keep_vars=keep_vars)
            hvd.broadcast_parameters(state, 0)
            with torch.inference_mode(made_for_inference):
                assert_same(model.state_dict(keep_vars=True), tensors_of(0))


@on_every_rank
def test_a_copy_changes_without_corrupting_the_model():
    model = holder_of(copied_by_state_dict(hvd.rank()))
    state = model.state_dict()
    hvd.broadcast_parameters(state, 0)
    assert_same(state, copied_by_state_dict(0))
    assert_same(model.state_dict(), copied_by_state_dict(hvd.rank()))


class WithExtraState(nn.Module):
    def __init__(self, extra):
        super().__init__()
        self.extra = extra

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra


@on_every_rank
def test_quantized_modules_and_extra_state_can_be_loaded():
    def model_of(rank):
        torch.manual_seed(rank)
        floats = nn.Sequential(nn.Linear(4, 4), nn.LSTM(4, 4))
        convolution = quantized.Conv1d(4, 4, 1)
        weight = torch.quantize_per_tensor(torch.randn(4, 4, 1), 0.1 + rank, 0, torch.qint8)
        convolution.set_weight_bias(weight, torch.randn(4))
        convolution.scale = 0.2 + rank
        extras = [
            {"seen": torch.tensor(rank)},
            torch.ones(rank + 1),
            None if rank else torch.ones(1),
        ]
        dynamic = torch.ao.quantization.quantize_dynamic(floats)
        return nn.ModuleList([dynamic, convolution, *map(WithExtraState, extras)])

    def behaviour(model):
        inputs = values(0, (2, 4, 4)).cpu()
        integers = torch.quantize_per_tensor(inputs, 0.1, 64, torch.quint8)
        return model[0](inputs), model[1](integers).dequantize(), [each.extra for each in model[2:]]

    with torch.device("cpu"):
        model = model_of(hvd.rank())
        state = model.state_dict()
        hvd.broadcast_parameters(state, 0)
        model.load_state_dict(state)
        torch.testing.assert_close(behaviour(model), behaviour(model_of(0)), rtol=0, atol=0)


@on_every_rank
def test_what_cannot_be_overwritten_raises_on_all_ranks():
    for bad, words in [(nn.LazyLinear(2), "lazy"), (nn.Linear(2, 2, device="meta"), "meta")]:
        for model in bad, bad if hvd.rank() else nn.Linear(2, 2):
            optimizer = torch.optim.SGD(model.parameters(), lr=1)
            with pytest.raises((ValueError, hvd.MismatchError), match=f"'weight' .*{words}"):
                hvd.broadcast_parameters(model.state_dict(), 0)
            with pytest.raises((ValueError, hvd.MismatchError), match=f"parameter 0 .*{words}"):
                hvd.broadcast_optimizer_state(optimizer, 0)
    for odd, words in [(torch.ones(1).expand(2), "expanded"), (torch.ones(2).to_sparse(), "coo")]:
        with pytest.raises(hvd.MismatchError, match=f"{words}.* on rank 1"):
            hvd.broadcast_parameters({"x": odd if hvd.rank() else torch.ones(2)}, 0)


@on_every_rank
def test_optimizer_state_of_any_layout():
    def state_of(rank):
        state = {**shared_with_the_model(rank), **copied_by_state_dict(rank)}
        return {name: each for name, each in state.items() if not each.is_nested}

    weight = nn.Parameter(torch.ones(2))
    optimizer = torch.optim.SGD([weight], lr=1)
    optimizer.state[weight] = state_of(hvd.rank())
    with torch.inference_mode():
        hvd.broadcast_optimizer_state(optimizer, 0)
    assert_same(optimizer.state[weight], state_of(0))
    assert not any(each.is_inference() for each in optimizer.state[weight].values())
