import re
import sys

import pytest

from support import launchers
from support.digits import EXAMPLES, assert_trained_for
from support.processes import Processes


def train(launcher, size, epochs, directory, seconds=480):
    commands = launcher(size, [EXAMPLES / "train.sh", "--epochs", epochs])
    return Processes(commands, directory, PYTHON=sys.executable).succeed(seconds)


@pytest.mark.large
@pytest.mark.timeout(1000)
def test_32_ranks_give_the_weights_of_one_process(tmp_path):
    # Importing torch 32 times takes minutes on two busy cores.
    output = train(launchers.mpirun, 32, 5, tmp_path, seconds=900)
    assert "32 ranks on 1 host; transport shared memory" in output
    assert_trained_for(5, tmp_path / "checkpoint.pt")
    assert float(re.search(r"held-out images: ([\d.]+)%", output)[1]) > 90


def test_it_resumes_with_another_launcher_and_size(tmp_path):
    train(launchers.alone, 1, 2, tmp_path)
    assert "after epoch 2" in train(launchers.perseusrun, 3, 4, tmp_path)
    assert_trained_for(4, tmp_path / "checkpoint.pt")
