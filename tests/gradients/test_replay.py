"""PERSEUS_OFFLINE_NEG."""

import json
import re
import time

import pytest
import torch

import perseus.torch.horovod as hvd
from support import gpu
from support.feed import Feed, gradients_at
from support.jobs import MPI_HOSTS, TCP_HOSTS, THREE_RANKS, TWO_RANKS
from support.training import compare_with_one_process, loss_of, network, sgd, train

VARIABLES = {
    "PERSEUS_OFFLINE_NEG": "1",
    "PERSEUS_ALLREDUCE_DTYPE": "1",
    "PERSEUS_ALLREDUCE_FUSION": "4",
}
KINDS = {
    "2 ranks": (TWO_RANKS, {}),
    "TCP": (TCP_HOSTS, {}),
    "MPI": (MPI_HOSTS, {}),
    "GPU, NCCL": (THREE_RANKS, gpu.variables(seed=14)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_weights_of_one_process(pools, kind):
    def program(side):
        first, second = network(depth=4), network(depth=3)
        optimizers = [side.wrap(sgd(model), model) for model in (first, second)]
        for step in range(10):
            for optimizer in optimizers:
                optimizer.zero_grad()
            # Rank 1 has a layer fewer than the others, and nobody uses the last.
            side.mean(
                lambda rank, step=step: loss_of(
                    lambda x: second[:4](first[2 * (rank == 1) :](x)), step
                )(rank)
            ).backward()
            hvd.allreduce(torch.ones(3))
            for optimizer in optimizers:
                optimizer.step()
        return first.state_dict(), second.state_dict()

    shape, variables = KINDS[kind]
    job = pools[shape].configure(**VARIABLES, **variables)
    assert job.printed_by(compare_with_one_process, job, program).count("replaying the order") == 2


def test_only_one_vote_a_step_is_still_agreed_on(pools, tmp_path):
    def record():
        feed = Feed([(10,)] * 4)
        feed.train(range(6))
        hvd.start_timeline(tmp_path / "timeline.json")
        feed.train(range(5))
        hvd.stop_timeline()

    pools[TWO_RANKS].configure(**VARIABLES).run(record)
    events = json.loads((tmp_path / "timeline.json").read_text())
    agreed = [event["args"]["tensor"] for event in events if event["ph"] == "b"]
    sent = [name for event in events if event["ph"] == "X" for name in event["args"]["tensors"]]
    assert sum("bucket" in name for name in sent) == 5 * 4
    assert len(agreed) == 5 and all(name.endswith(".vote") for name in agreed)


def test_a_rank_that_is_only_busy_is_waited_for(pools):
    def program(side):
        model = network()
        optimizer = side.wrap(sgd(model), model)
        train(side, model, optimizer, range(6))
        time.sleep(1.5 * (side.is_distributed and hvd.rank() == 0))
        return train(side, model, optimizer, range(2))

    job = pools[TWO_RANKS].configure(**VARIABLES, GLOO_TIMEOUT_SECONDS="1")
    compare_with_one_process(job, program)


def leave_one_out(feed):
    feed.step([*gradients_at(0, feed.shapes[:3]), None])


def thaw(feed):
    feed.model[4].requires_grad = True
    feed.train([0])


def raise_in_backward(feed):
    feed.model[0].register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        feed.train([0])


def make_a_pass_more(feed):
    for _ in range(2):
        feed.loss(gradients_at(0, feed.shapes)).backward()
    feed.optimizer.step()


def make_a_pass_alone(feed):
    feed.loss(gradients_at(0, feed.shapes)).backward()


@pytest.mark.parametrize(
    ("departure", "complaint"),
    [
        (leave_one_out, "'3' has no gradient"),
        (thaw, "'4' has a new gradient"),
        (raise_in_backward, "a backward pass ended halfway"),
        (make_a_pass_more, r"rank \d is at another step"),
        (make_a_pass_alone, "the other ranks did not make this backward pass"),
        (lambda feed: hvd.join(), "rank 1 has joined"),
    ],
)
@pytest.mark.parametrize("shape", [TWO_RANKS, TCP_HOSTS], ids=["one host", "hosts"])
def test_a_departure_is_an_error_on_every_rank(pools, shape, departure, complaint):
    def run():
        feed = Feed([(10,)] * 5)
        feed.model[4].requires_grad = False
        feed.train(range(6))
        with pytest.raises(hvd.HorovodInternalError) as error:
            if hvd.rank() == 1:
                departure(feed)
            elif departure is not make_a_pass_alone:
                feed.train(range(2))
            hvd.barrier()
        return str(error.value)

    job = pools[shape].configure(**VARIABLES)
    job.forget_job()
    for message in job.run(run):
        assert re.search(f"PERSEUS_OFFLINE_NEG=1 has learnt: {complaint}", message)
