"""What GPU tensors add to the conformance tests, on a real GPU or on the stand-in."""

import os
import re
import signal
import time

import pytest
import torch
from torch import nn

import perseus.torch.horovod as hvd
from support import gpu
from support.feed import Feed, assert_all_close, gradients_at
from support.jobs import GPU_KINDS, ONE_RANK, THREE_RANKS, TWO_RANKS
from support.pool import environment, on_every_rank
from support.reference import ALL_TYPES, all_values, assert_rounded, bits, values
from support.training import loss_of, matches_one_process, network, sgd

pytestmark = pytest.mark.gpu

NCCL = r"NCCL 2\.\d+\.\d+, flat; "


@pytest.fixture(scope="module", params=["GPU, NCCL, 2 ranks", "GPU, CPU-Reduce, 2 ranks"])
def kind_of_job(request):
    return GPU_KINDS[request.param]


@on_every_rank
def test_host_and_gpu_tensors_in_flight_together():
    with gpu.float64_on_host() as to_host:
        tensors = [values(hvd.rank(), (70_000,), seed=seed) for seed in range(12)]
        tensors[::2] = map(to_host, tensors[::2])
        order = list(enumerate(tensors))[:: -1 if hvd.rank() else 1]
        handles = {seed: hvd.allreduce_async(each, name=str(seed)) for seed, each in order}
        for seed, handle in handles.items():
            result = hvd.synchronize(handle)
            assert result.device == tensors[seed].device
            assert_rounded(result, all_values(hvd.size(), (70_000,), seed=seed).mean(0))


@matches_one_process
def test_a_model_that_is_partly_on_the_host(side):
    with gpu.float64_on_host() as to_host:
        model = network(width=400, depth=6)
        to_host(model[4:8])
        optimizer = side.wrap(sgd(model), model)

        def forward(inputs):
            return model[8:](model[4:8](to_host(model[:4](inputs))).to(inputs))

        for step in range(4):
            optimizer.zero_grad()
            side.mean(loss_of(forward, step, width=400)).backward()
            optimizer.step()
    return model.float().state_dict()


@on_every_rank
def test_one_name_on_the_host_here_and_on_a_gpu_there():
    with gpu.float64_on_host() as to_host, pytest.raises(hvd.MismatchError) as error:
        own = torch.ones(3)
        hvd.allreduce(to_host(own) if hvd.rank() else own, name="x")
    assert "rank 0: allreduce (Average) of float32 [3] on a GPU\n" in str(error.value)


@on_every_rank
def test_tensors_that_are_larger_than_the_buffers():
    count = 17_000_003
    own = (torch.arange(count) % 1000 + hvd.rank()).float()
    assert torch.equal(hvd.allreduce(own, prescale_factor=2), 2 * (own - hvd.rank()) + 1)
    assert torch.equal(hvd.broadcast(own, 1), own - hvd.rank() + 1)


@on_every_rank
def test_a_bucket_of_thousands_of_tensors():
    parameters = [nn.Parameter(torch.zeros(1 + index % 7)) for index in range(4500)]
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(parameters, lr=0))
    weights = values(hvd.rank(), (sum(map(len, parameters)),))
    (torch.cat(parameters) * weights).sum().backward()
    optimizer.step()
    found = torch.cat([each.grad for each in parameters])
    assert_rounded(found, all_values(hvd.size(), weights.shape).mean(0))


def test_a_lone_rank(pools):
    def echo():
        for dtype in ALL_TYPES:
            own = values(0, (5000,), dtype)
            for result in (hvd.allreduce(own), hvd.broadcast(own, 0), hvd.allgather(own)):
                assert bits(result) == bits(own)
        assert hvd.allreduce(torch.tensor([3.0]), postscale_factor=2) == 6

    pools[ONE_RANK].configure(**gpu.variables()).run(echo)


@pytest.mark.parametrize(
    ("variables", "line"),
    [
        (gpu.variables(), f"{NCCL}1 lane; wire format FP32, since the GPUs are in one host\n"),
        (gpu.variables(hosts=[0, 1], rdma=True), f"{NCCL}.*FP32, since the hosts have RDMA\n"),
        (
            gpu.variables(hosts=[0, 1]),
            f"{NCCL}.*of 16 bits, since host .* has no RDMA and .* TCP\n",
        ),
        (
            {**gpu.variables(), "AIAK_FP16_COMPRESSION": "2", "PERSEUS_ALLREDUCE_STREAMS": "3"},
            f"{NCCL}up to 3 lanes.*; wire format BF16, as AIAK_FP16_COMPRESSION asks\n",
        ),
        (gpu.variables(nccl=False), "CPU-Reduce.* because rank 1 .*shares a GPU with rank 0"),
        ({**gpu.variables(), "PERSEUS_GPU_TRANSPORT": "cpu"}, "CPU-Reduce.*TRANSPORT is cpu\n"),
    ],
    ids=["one host", "RDMA", "TCP", "compressed", "shared GPU", "chosen"],
)
def test_rank_0_says_how_gpu_tensors_travel(pools, variables, line):
    pools[TWO_RANKS].forget_job()
    job = pools[TWO_RANKS].configure(**variables)
    before = len(job.printed())
    assert job.run(lambda: hvd.allreduce(torch.ones(1), op=hvd.Sum).item()) == [2, 2]
    assert len(re.findall(f"GPU tensors travel by {line}", job.printed()[before:])) == 1


@pytest.mark.skipif(gpu.IS_REAL, reason="it asks the stand-in")
def test_nccl_on_two_networks(pools):
    def train():
        feed = Feed([(10,)] * 8)
        for step, found in enumerate(feed.train(range(3))):
            assert_all_close(found, [g.mean(0) for g in gradients_at(step, feed.shapes)], 1e-2)
        assert (gpu.count("net_ib"), gpu.count("net_socket")) == (3, 1)
        assert 0 < gpu.count("socket_collectives") < gpu.count("collectives")

    variables = {"PERSEUS_NCCL_ENABLE": "1", "HOROVOD_FUSION_THRESHOLD": "0"}
    job = pools[TWO_RANKS].configure(**gpu.variables(hosts=[0, 1]), **variables)
    assert "the last on TCP and the others on RDMA" in job.printed_by(job.run, train)


def test_a_default_value_that_only_one_rank_has_set(pools):
    def step():
        variables = {"PERSEUS_ALLREDUCE_DTYPE": ["", "2"][hvd.rank()]}
        hvd.shutdown()
        with environment(variables):
            hvd.init()
        weight = nn.Parameter(torch.zeros(1))
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=0))
        weight.backward(torch.tensor([1 + 1e-5]))
        optimizer.step()
        assert weight.grad == 1 + 1e-5

    job = pools[TWO_RANKS].configure(**gpu.variables())
    job.forget_job()
    job.run(step)


def test_the_built_queries(pools):
    def ask():
        return hvd.cuda_built(), hvd.nccl_built()

    for has_cuda, version in pools[TWO_RANKS].configure(**gpu.variables()).run(ask):
        assert has_cuda is True and 21800 <= version < 30000
    for variable in ({"PERSEUS_GPU_TRANSPORT": "cpu"}, {"PERSEUS_NCCL_LIBRARY": __file__}):
        job = pools[TWO_RANKS].configure(**{**gpu.variables(), **variable})
        assert job.run(ask) == [(True, 0)] * 2


def test_an_nccl_library_that_does_not_load(pools):
    def reduce():
        with pytest.raises(hvd.HorovodInternalError, match=r"PERSEUS_NCCL_LIBRARY.*test_gpu"):
            hvd.allreduce(torch.ones(1))

    job = pools[TWO_RANKS].configure(**gpu.variables(), PERSEUS_NCCL_LIBRARY=__file__)
    job.forget_job()
    job.run(reduce)


@pytest.mark.parametrize(
    "variables",
    [gpu.variables(), gpu.variables(report_dead_peers=0), gpu.variables(nccl=False)],
    ids=["NCCL notices", "NCCL does not", "CPU-Reduce"],
)
def test_the_survivors_of_a_killed_rank_name_it_and_exit(pools, variables):
    def reduce(steps):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # the launcher gives them little time
        tensors = [torch.zeros(500_000, dtype=dtype) for dtype in (torch.float32, torch.int32) * 4]
        try:
            for _ in range(steps):
                for handle in list(map(hvd.allreduce_async_, tensors)):
                    hvd.synchronize(handle)
        except hvd.HorovodInternalError as error:
            return str(error)

    job = pools[THREE_RANKS].configure(**variables)
    try:
        job.run(reduce, 1)
        job.start(range(3), reduce, 10**9)
        time.sleep(0.5)
        os.kill(job.pid(1), signal.SIGKILL)
        for error in job.collect([0, 2], 30):
            assert re.search("rank 1 .*is gone", error)
        job.collect(job.start([0, 2], hvd.shutdown), 30)
        job.hang_up().finish(30)
    finally:
        job.kill()
