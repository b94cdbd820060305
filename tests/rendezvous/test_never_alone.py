"""Launch lines that people bring from Horovod and from DDP. Each starts one job or fails."""

import http.server
import importlib.util
import os
import sys
import textwrap
import threading

import pytest

from support import counting_program, launchers, warm
from support.counting_program import lines, printed
from support.groups import HAS_BACKEND
from support.processes import Processes

pytestmark = pytest.mark.oldest

_OWN_BACKEND = "perseus" if HAS_BACKEND else "gloo"


def counting(*front_ends):
    return [warm.python(), counting_program.__file__, *front_ends]


class _KeysAndValues(http.server.BaseHTTPRequestHandler):
    """What Horovod's launcher serves, for the environment that cannot install it."""

    def do_GET(self):
        self._answer(self.server.values.get(self.path))

    def do_PUT(self):
        self.server.values[self.path] = self.rfile.read(int(self.headers["Content-Length"]))
        self._answer(b"")

    def _answer(self, value):
        self.send_response(404 if value is None else 200 if self.path.count("/") == 2 else 400)
        self.end_headers()
        self.wfile.write(value or b"")

    def log_message(self, *_):
        pass


@pytest.fixture
def horovods_variables():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _KeysAndValues) as server:
        server.values = {}
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield {
            "HOROVOD_GLOO_RENDEZVOUS_ADDR": "127.0.0.1",
            "HOROVOD_GLOO_RENDEZVOUS_PORT": str(server.server_address[1]),
            "HOROVOD_GLOO_IFACE": "lo",
            "HOROVOD_SIZE": "3",
            "http_proxy": "http://127.0.0.1:1",
        }
        server.shutdown()


def test_through_horovods_server_twice(horovods_variables):
    commands = [
        ["env", f"HOROVOD_RANK={rank}", f"HOROVOD_HOSTNAME={host}", *counting("hvd")]
        for rank, host in enumerate("aab")
    ]
    for _ in range(2):
        output = Processes(commands, **horovods_variables).succeed()
        assert printed(output) == lines("hvd", [0, 1, 0]) and "Warning" not in output


def test_horovods_elastic_launcher_is_refused(horovods_variables):
    rank = Processes([counting("hvd")], **horovods_variables, HOROVOD_RANK="0", HOROVOD_ELASTIC="1")
    assert "elastic job of Perseus. Start the job with perseusrun" in rank.finish().output


if importlib.util.find_spec("horovod"):

    def test_under_horovods_own_launcher():
        """conda-forge builds Horovod's core without Gloo, which the launcher does not use."""
        horovodrun = (
            "from horovod.runner import launch; launch.gloo_built = lambda verbose: True; "
            "launch.run_commandline()"
        )
        options = ["--gloo", "-np", "3", "-H", "localhost:2,127.0.0.1:1"]
        command = [sys.executable, "-c", horovodrun, *options, *counting("hvd", "gloo")]
        output = Processes([command]).succeed()
        assert printed(output) == lines("gloo", [0, 1, 2]) + lines("hvd", [0, 1, 0])
        assert "has no effect" not in output

    def test_mpichs_pmi_port():
        command = ["mpirun", "-pmi-port", "-np", "2", *counting("hvd")]
        assert printed(Processes([command]).succeed()) == lines("MPI", [0, 1])


def test_a_pmi_port_that_the_library_does_not_use():
    launchers.require_mpirun()
    rank = Processes([counting("hvd")], PMI_ID="0", MPI_LOCALNRANKS="2").finish()
    assert "started at least 2 ranks, but MPI counts 1" in rank.output


@pytest.mark.parametrize("options", [[], ["--mpi"]], ids=["Gloo", "MPI"])
def test_a_stock_ddp_script_under_perseusrun(cluster, options):
    """ssh alone knows the hosts' names, so neither MASTER_ADDR nor Gloo can go by them."""
    slots = "beta:1,alpha:2"
    if options:
        slots = ",".join(f"{host.address}:{n + 1}" for n, host in enumerate(cluster.hosts[:2]))
    output = cluster.perseusrun(*options, "-np", 3, "-H", slots, *counting("gloo")).succeed()
    assert printed(output) == lines("gloo", [0, 0, 1])


@pytest.mark.parametrize(
    "connection",
    ["", "127.0.0.1 1 127.0.0.1 22", pytest.param("UNKNOWN 1 UNKNOWN 1", marks=pytest.mark.slow)],
    ids=["kubectl exec", "tunnel", "ProxyCommand"],
)
def test_a_stock_ddp_script_where_ssh_tells_no_address(get_network, tmp_path, connection):
    network = get_network()
    first, second, launcher = network.hosts[:3]
    (tmp_path / "ssh").write_text(
        '#!/bin/sh\n[ "$1" = -G ] && exit\nshift $(($# - 2))\n'
        f'SSH_CONNECTION="{connection}" exec {network.remote_shell} "$@"\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    command = launchers.perseusrun(2, ["-H", f"{first.address},{second.address}"])[0]
    job = Processes(
        [launcher.command(*command, *counting("gloo"))], PATH=f"{tmp_path}:{os.environ['PATH']}"
    )
    assert printed(job.succeed(40)) == lines("gloo", [0, 0])


def test_two_ddp_jobs_on_one_host_and_the_users_own_port():
    port = str(launchers.free_port())
    script = ["sh", "-c", 'echo "port $MASTER_PORT"; exec "$@"', "sh", *counting("gloo")]
    jobs = [
        launchers.run_perseusrun("-np", 2, *script, **variables)
        for variables in ({"MASTER_PORT": port}, {"MASTER_PORT": port, "RANK": "0"}, {})
    ]
    outputs = [job.succeed() for job in jobs]
    assert [printed(each) for each in outputs] == [lines("gloo", [0, 1])] * 3
    assert [f"port {port}\n" in each for each in outputs] == [True, False, False]


def test_a_rank_of_perseusrun_that_starts_several():
    spawn = 'export WORLD_SIZE=2; RANK=0 "$@" & RANK=1 "$@"; wait'
    job = launchers.run_perseusrun("-np", 1, "sh", "-c", spawn, "sh", *counting("hvd"))
    assert printed(job.succeed()) == lines("hvd", [0, 1])


@pytest.mark.parametrize("order", [("import", "gloo", _OWN_BACKEND, "hvd"), ("hvd", _OWN_BACKEND)])
def test_init_process_group_under_mpirun(get_network, order):
    commands = launchers.mpirun_on_hosts(get_network(), (0, 0, 1), counting(*order))
    names = [{"hvd": "MPI"}.get(each, each) for each in order if each != "import"]
    expected = sorted(line for name in names for line in lines(name, [0, 1, 0]))
    assert printed(Processes(commands).succeed()) == expected


def python(source):
    return [warm.python(), "-c", textwrap.dedent(source)]


@pytest.mark.parametrize(
    ("ending", "code", "by_import"), [("1 / 0", 1, True), ("1 / 0", 1, False), ("exit(7)", 7, True)]
)
def test_a_failure_ends_a_group_that_met_through_mpi(ending, code, by_import):
    """MPI_Finalize would wait for the other rank."""
    script = f"""
        import time, mpi4py, torch.distributed as dist, perseus
        mpi4py.rc.initialize = {by_import}
        dist.init_process_group("gloo")
        time.sleep(600) if dist.get_rank() else {ending}
    """
    job = Processes(launchers.mpirun(2, python(script))).finish(60)
    assert job.codes == [code] and ("ZeroDivisionError" in job.output) == (code == 1), job.output


def test_torch_is_left_to_refuse_a_group_that_is_not_the_launchers():
    script = """
        import pytest, torch.distributed as dist, perseus
        with pytest.raises(ValueError, match="MASTER_ADDR expected"):
            dist.init_process_group("gloo", rank=0, world_size=5)
    """
    Processes([*launchers.mpirun(2, python(script)), python(script)]).succeed()


_HVD = "import perseus.torch.horovod as hvd"
_MPI = "from mpi4py import MPI"


@pytest.mark.parametrize(
    "script",
    [
        f"{_MPI}; size = MPI.COMM_WORLD.size; {_HVD}; hvd.init()",
        f"{_HVD}\ndef main(): {_MPI}; hvd.init(comm=MPI.COMM_WORLD.Dup())\nmain()",
        f"{_HVD}\ndef main(): from mpi4py.MPI import COMM_WORLD; hvd.init()\nmain()",
        f"{_HVD}; hvd.init(); {_MPI}; MPI.COMM_WORLD.Get_rank()",
        f"{_HVD}; __import__('mpi4py.MPI'); hvd.init(); {_MPI}; MPI.COMM_WORLD.bcast(1)",
    ],
    ids=["before", "as comm", "in a function", "after", "after a library"],
)
def test_mpi4py_in_a_job_that_mpi_did_not_start(script):
    launchers.require_mpirun()
    job = launchers.run_perseusrun("-np", 2, *python(script)).finish()
    assert any(job.codes) and "Start the job with `perseusrun --mpi`" in job.output


def test_a_library_may_look_for_mpirun_but_not_communicate(tmp_path):
    launchers.require_mpirun()
    folder = tmp_path / "site-packages"
    folder.mkdir()
    library = f"{_MPI}\nworld = MPI.COMM_WORLD\ndef has_mpirun(): return world.Get_size() > 1"
    (folder / "library.py").write_text(f"{library}\ndef total(): return world.allreduce(1)")
    script = f"""
        import library, pytest; {_HVD}; hvd.init()
        with pytest.raises(Exception, match="perseusrun --mpi"):
            library.total()
        print("found", library.has_mpirun(), hvd.size())
    """
    job = launchers.run_perseusrun("-np", 2, *python(script), PYTHONPATH=str(folder))
    assert job.succeed().count("found False 2") == 2
