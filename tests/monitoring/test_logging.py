import contextlib
import logging
import time

import pytest
import torch

import perseus.torch.horovod as hvd
from support import stuck
from support.jobs import TWO_RANKS
from support.pool import environment
from support.processes import wait_until

START = "perseus 0.1.0: 2 ranks on 1 host"
DELAY = "perseus: 'loss', allreduce (Average) of float32 [1], has waited"
QUICK_TO_WARN = {"HOROVOD_STALL_CHECK_TIME_SECONDS": "0.2"}


@contextlib.contextmanager
def records_of(name, level=logging.NOTSET):
    records, handler, logger = [], logging.Handler(), logging.getLogger(name)
    handler.emit, before = records.append, logger.level
    logger.addHandler(handler)
    logger.setLevel(level or before)
    try:
        yield records
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)


def restart(**variables):
    hvd.shutdown()
    with environment(variables):
        hvd.init()


def summary_of(records):
    return [(each.name, each.levelname, each.getMessage()) for each in records]


@pytest.fixture
def job(pools):
    pool = pools[TWO_RANKS].configure()
    pool.forget_job()
    return pool


@pytest.mark.parametrize("handled_by", ["perseus", None], ids=["its own logger", "the root"])
def test_a_handler_gets_all_messages_and_stderr_gets_none(job, tmp_path, handled_by):
    def work():
        with records_of(handled_by) as records:
            restart(**QUICK_TO_WARN)
            if hvd.rank() == 1:
                stuck.asleep(tmp_path / "go")
            handle = hvd.allreduce_async(torch.ones(1), name="loss")
            if hvd.rank() == 0:
                logging.getLogger(handled_by).handlers[-1].addFilter(release_at_the_warning)
            hvd.synchronize(handle)
            restart(HOROVOD_LOG_LEVEL="error")
        return summary_of(records)

    def release_at_the_warning(record):
        (tmp_path / "go").touch()
        return True

    found = []
    printed = job.printed_by(lambda: found.extend(job.run(work)))
    start, delay, *_ = found[0]
    assert start[:2] == ("perseus", "INFO") and start[2].startswith(START)
    assert delay[:2] == ("perseus", "WARNING") and delay[2].startswith(DELAY)
    assert found[1] == [] and printed == ""


@pytest.mark.parametrize(
    ("level", "variable", "expected"),
    [
        (logging.NOTSET, "", {"INFO"}),
        (logging.DEBUG, "", {"INFO", "DEBUG"}),
        (logging.WARNING, "", set()),
        (logging.NOTSET, "warning", set()),
        (logging.ERROR, "debug", {"INFO", "DEBUG"}),
    ],
)
def test_the_level_is_the_variables_or_else_the_loggers(job, level, variable, expected):
    def work():
        with records_of("perseus", level) as records:
            restart(HOROVOD_LOG_LEVEL=variable)
        return {each.levelname for each in records}

    assert job.run(work)[0] == expected


def test_a_configuration_that_disables_existing_loggers_still_gets_the_messages(job):
    def work():
        with records_of(None) as records:
            logging.getLogger("perseus").disabled = True  # as dictConfig does
            restart()
            logging.getLogger("perseus").disabled = False
        return summary_of(records)

    assert job.run(work)[0][0][2].startswith(START)


def test_a_python_warning_reaches_the_log_too(job):
    def work():
        warns = pytest.warns(UserWarning, match="PERSEUS_WIRE_BIT is not")
        with records_of("perseus") as records, contextlib.ExitStack() as stack:
            if hvd.rank() == 0:
                stack.enter_context(warns)
            restart(PERSEUS_WIRE_BIT="8", HOROVOD_LOG_LEVEL="warning")
        return summary_of(records)

    ((_, level, text),) = job.run(work)[0]
    assert level == "WARNING" and text.startswith("perseus: PERSEUS_WIRE_BIT is not a variable")


def test_a_rank_that_keeps_the_gil_still_reports_that_it_is_late(job, tmp_path):
    def work():
        restart(**QUICK_TO_WARN)
        with records_of("perseus"):
            if hvd.rank() == 0:
                stuck.holding_the_gil(tmp_path / "go")
            hvd.allreduce(torch.ones(1), name="loss")

    before = len(job.processes.output)
    ranks = job.start(range(2), work)
    is_reported = wait_until(lambda: "in holding_the_gil" in job.processes.output[before:], 60)
    (tmp_path / "go").touch()
    job.collect(ranks)
    assert is_reported and DELAY in job.processes.output[before:]


def test_a_handler_that_blocks_holds_up_no_collective(job, tmp_path):
    def work():
        restart(**QUICK_TO_WARN)
        with records_of("perseus"):
            logging.getLogger("perseus").handlers[-1].addFilter(block)
            if hvd.rank() == 1:
                stuck.asleep(tmp_path / "blocked")
            total = hvd.allreduce(torch.ones(1), op=hvd.Sum)
            (tmp_path / "go").touch()
            time.sleep(0.1)
        return total.item()

    def block(record):
        (tmp_path / "blocked").touch()
        stuck.asleep(tmp_path / "go")

    assert job.run(work) == [2, 2]
