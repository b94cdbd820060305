"""Command lines, host files and config files, as people have them."""

import pytest

from perseus.launch import arguments, cli, hosts
from perseus.launch.hosts import Host

A2_B3 = [Host("a", 2), Host("b.example", 3)]


def plan_of(*words):
    return arguments.make_plan(arguments.parse(arguments.make_parser(), list(map(str, words))))


@pytest.mark.parametrize(
    "data",
    [
        b"a slots=2\nb.example slots=3\n",
        b"a:2\nb.example:3",
        b"a\nb.example\nA\nb.example\nb.example\n",
        b"# caf\xe9, rack 1\n\n  a\tslots=2  # spare, slow\n\t\nb.example slots = 3 max_slots=8\n",
        b"\xef\xbb\xbfa slots=2\r\nb.example:3\r\n\x1a",
        b"a 2\rb.example Slots=3\r",
        b"a:2, b.example : 3\n",
        "a\u00a0slots=2\r\nb.example slots=3\r\n".encode("utf-16"),
        b"a max-slots=2\nc slots=0\nb.example:3\nd:4",
    ],
)
def test_host_files(tmp_path, data):
    (tmp_path / "hosts").write_bytes(data)
    assert plan_of("-np", 5, "--hostfile", tmp_path / "hosts", "x").hosts == A2_B3


def test_addresses_and_users():
    assert hosts.from_list("10.0.0.1:2,[fd00::1]:3,fd00::2,me@a:4,") == [
        Host("10.0.0.1", 2),
        Host("fd00::1", 3),
        Host("fd00::2", 1),
        Host("me@a", 4),
    ]


@pytest.mark.parametrize(
    "line",
    [
        "a slots=",
        "a slots=two",
        "a:-1",
        "a:2:3",
        "a b",
        "-oProxyCommand=x",
        "a;b",
        "$(a)",
        "a[1-2]",
        "a:2 slots=3",
    ],
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"# hosts\n{line}\n")
    with pytest.raises(ValueError, match=r"line 2: .* is not of the form"):
        hosts.from_file(tmp_path / "hosts")


@pytest.mark.parametrize(
    "line",
    [
        "--mpi -np 4 -H a:2,b.example:3",
        "--mpi -np=4 --hosts=a:2,b.example:3 --",
        "\u2013-mpi \u2013np 4 \u2013H a:2,b.example:3 \u2013-",
        "\u2014mpi \u2014num\u2011proc 4 -Ha:2,b.example:3 \u2014",
        "\u2013mpi \u2212np\u00a04 -H a:2,b.example:3",
        "--mpi -n 4 --start-t 9 -H a:2,b.example:3",
    ],
)
def test_ways_to_write_options(line):
    command = ["train", "\u2013lr", "--", "-np", "a\u00a0b"]
    plan = plan_of(*line.split(" "), *command)
    assert (plan.uses_mpi, plan.command) == (True, command)
    assert plan.hosts == [Host("a", 2), Host("b.example", 2)]


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("true", "-np, the number of ranks, is required"),
        ("-np 0 true", "'0' is not a whole number of at least 1"),
        ("-np 2", "no command"),
        ("-np 2 --nonsense true", "unknown or ambiguous option '--nonsense'"),
        ("-np 2 --gloo --mpi true", "not allowed with"),
        (
            "-np 4 -H a:2,b true",
            "too few slots: 4 ranks are asked for, but the hosts have 3 (a:2, b:1)",
        ),
        ("-np 1 -H , true", "names no host"),
        ("-np 1 -H a --hostfile b true", "not both"),
        ("-np 1 --hostfile /missing true", "cannot read the host file '/missing'"),
        ("-np 1 --config-file /missing true", "cannot read the config file '/missing'"),
        ("-np 1 -i /missing true", "'/missing' does not exist"),
        ("-np 1 -p 70000 true", "from 1 to 65535"),
        ("-np 1 --output-filename /dev/null/x true", "cannot write '/dev/null/x/rank.0/stdout'"),
        ("-np 1 --gloo-timeout-seconds 0 true", "GLOO_TIMEOUT_SECONDS is '0'"),
        ("-np 1 --cycle-time-ms -1 true", "'-1' is not a number of at least 0"),
        ("-np 1 --mpi --mpi-args=' true", "--mpi-args is"),
        ("-np 2 --min-np 3 true", "-np is 2, which is below --min-np, 3"),
        ("-np 2 --min-np 1 --max-np 1 true", "-np is 2, which is above --max-np, 1"),
        ("-np 2 --min-np 1 --mpi true", "an elastic job needs Gloo"),
        ("-np 3 --min-np 1 -H a,b true", "too few slots"),
        ("-np 1 --host-discovery-script x -H a true", "either a discovery script or hosts"),
        ("-np 1 --min-np 1 --reset-limit -1 true", "'-1' is not a whole number of at least 0"),
        ("-np 1 --min-np 1 --blacklist-cooldown-range 9 3 true", "the shortest and the longest"),
    ],
)
def test_bad_command_lines(line, complaint, capsys):
    with pytest.raises(SystemExit, match="2"):
        cli.main(line.split())
    assert complaint in capsys.readouterr().err


def test_the_flags_of_horovodrun(capsys):
    plan = plan_of(
        *"-np 1 -p 12350 --start-timeout 3600 --gloo-timeout-seconds 240 --network-interface eth0 "  # noqa: SIM905
        "--network-interfaces eth1,eth2 --fusion-threshold-mb 64 --cycle-time-ms 5.0 --tcp "
        "--no-hierarchical-allreduce --no-hierarchical-allgather --autotune --no-stall-check "
        "--log-level debug --disable-cache --mpi --mpi-args --oversubscribe --verbose -- x".split()
    )
    assert plan.variables == {
        "GLOO_TIMEOUT_SECONDS": "240",
        "HOROVOD_AUTOTUNE": "1",
        "HOROVOD_FUSION_THRESHOLD": "67108864",
        "HOROVOD_HIERARCHICAL_ALLREDUCE": "0",
        "HOROVOD_LOG_LEVEL": "DEBUG",
        "HOROVOD_STALL_CHECK_DISABLE": "1",
        "NCCL_IB_DISABLE": "1",
    }
    assert (plan.ssh_port, plan.seconds_to_start, plan.mpi_arguments) == (
        12350,
        3600,
        ["--oversubscribe"],
    )
    assert plan.environment()["PERSEUS_GLOO_NETWORK_INTERFACE"] == "eth0,eth1,eth2"
    assert capsys.readouterr().err == "perseusrun: nothing to tune: --cycle-time-ms\n"


def test_flags_win_over_the_config_file(tmp_path, capsys):
    config = tmp_path / "config.yaml"
    text = """controller: MPI
params: {fusion_threshold_mb: 32, hierarchical_allreduce: true, fusion_threshold: 1}
timeline: {filename: a b.json, mark_cycles: null}
stall_check: {enabled: false, warning_time_seconds: 120}
"""
    config.write_text("\ufeff" + text.replace("\n", "\r\n"), encoding="utf-8")
    plan = plan_of(
        "-np", 1, "--fusion-threshold-mb", 0, "--config-file", config, "--stall-check", "x"
    )
    assert plan.uses_mpi and not plan_of("-np", 1, "--gloo", "--config-file", config, "x").uses_mpi
    assert plan.variables == {
        "HOROVOD_FUSION_THRESHOLD": "0",
        "HOROVOD_HIERARCHICAL_ALLREDUCE": "1",
        "HOROVOD_STALL_CHECK_DISABLE": "0",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "120",
        "HOROVOD_TIMELINE": "a b.json",
    }
    assert "ignored: params.fusion_threshold\n" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("controller: ccl", "controller: 'ccl' is neither"),
        ("params: {cache_capacity: many}", "params.cache_capacity: 'many' is not a number"),
        ("autotune: {enabled: perhaps}", "autotune.enabled: 'perhaps' is neither"),
        ("- a", "not a mapping"),
        ("a: [", "cannot read"),
    ],
)
def test_a_bad_config_file(tmp_path, text, complaint):
    (tmp_path / "config").write_text(text)
    with pytest.raises(ValueError, match=complaint):
        plan_of("-np", 1, "--config-file", tmp_path / "config", "x")


def test_check_build(capsys):
    assert cli.main(["--check-build"]) == 0
    assert "[X] PyTorch" in capsys.readouterr().out
