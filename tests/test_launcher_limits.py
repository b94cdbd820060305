"""Input beyond the launcher's limits gets a quick and short refusal, and no traceback."""

import math
import os
import random
import subprocess

import pytest

import perseus
from perseus.launch import arguments, cli, hosts, tuning
from perseus.launch.hosts import Host
from support.launchers import run_perseusrun
from support.processes import marked_processes, wait_until

pytestmark = pytest.mark.timeout(60)

DIGITS = "9" * 5000
NUMBERS = ["1e308", "nan", "inf", "-1", DIGITS, "0x" + "f" * 5000, "1:" * 3000 + "1"]


def plan_of(*words):
    return arguments.make_plan(arguments.parse(arguments.make_parser(), [*map(str, words), "x"]))


@pytest.fixture
def refusal(capsys):
    def run(*words):
        with pytest.raises(SystemExit, match="2"):
            cli.main(["-np", "1", *map(str, words), "/missing"])
        complaint = capsys.readouterr().err.partition("error: ")[2]
        assert len(complaint) < 850
        return complaint

    return run


def laughs(form):
    levels = (f"a{n + 1}: &a{n + 1} " + form.format(",".join([f"*a{n}"] * 9)) for n in range(30))
    return "\n".join(["a0: &a0 {x: 1}", *levels, "controller: *a30"])


CONFIGS = {
    "lists": ("[" * 60_000, "nested more than 16 deep"),
    "blocks": ("- " * 30_000, "nested more than 16 deep"),
    "aliases": (laughs("[{}]"), "over 10000 keys and values"),
    "merges": (laughs("{{<<: [{}]}}"), "over 10000 keys and values"),
    "cycle": ("params: &a {<<: *a}", "inside its own anchor"),
    "size": ("#" * 70_000, "larger than 64 KiB"),
    "tag": (f"a: !{DIGITS} 1", "line 1: could not determine a constructor"),
    "escape": ('a: "\\UFFFFFFFF"', "cannot read the config file"),
    "list": (f"controller: [{DIGITS}]", "is not a single value"),
    "null": ('timeline: {filename: "a\\0"}', "cannot be a file's name"),
    **{
        each[:5]: (f"params:\n fusion_threshold_mb: {each}", "fusion_threshold_mb: '")
        for each in NUMBERS
    },
}


@pytest.mark.parametrize("name", CONFIGS)
def test_config_files(refusal, tmp_path, name):
    (tmp_path / "config").write_text(CONFIGS[name][0])
    assert CONFIGS[name][1] in refusal("--config-file", tmp_path / "config")


def test_a_modest_alias_and_a_pasted_indent(tmp_path):
    text = "a: &a {enabled: no}\nautotune: *a\nstall_check:\n~~<<: *a\n~~warning_time_seconds:~1e3"
    (tmp_path / "config").write_text(text.replace("~", "\xa0"), encoding="utf-8")
    assert plan_of("-np", 1, "--config-file", tmp_path / "config").variables == {
        "HOROVOD_AUTOTUNE": "0",
        "HOROVOD_STALL_CHECK_DISABLE": "1",
        "HOROVOD_STALL_CHECK_TIME_SECONDS": "1000",
    }


def test_numbers_in_flags_and_variables(refusal, monkeypatch):
    flags = ["-np", "-p", "--min-np", "--max-np", "--slots-per-host", "--reset-limit"]
    flags += ["--start-timeout", "--elastic-timeout", "--fusion-threshold-mb", "--cycle-time-ms"]
    variables = ["HOROVOD_START_TIMEOUT", "HOROVOD_ELASTIC_TIMEOUT", "HOROVOD_FUSION_THRESHOLD"]
    for number in NUMBERS:
        for flag in flags:
            assert flag in refusal(flag, number)
        for variable in variables:
            with monkeypatch.context() as patch:
                patch.setenv(variable, number)
                assert variable in refusal("--min-np", 1)


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["-np", 65537], "-np is 65537; it must be a whole number from 1 to 65536"),
        (["-np", 1025], "the number of ranks on 'localhost' is 1025"),
        (["--min-np", 1, "-H", "localhost:60000"], "ranks on 'localhost' is 60000"),
        (["-H", "a:999999999"], "makes over 65536 slots"),
        (["-H", f"a:{DIGITS}"], "has over 512 characters"),
        (["-H", "a:0," * 70_000], "over 65536 entries"),
        (["-np", 5000, "-H", ",".join(f"h{n}" for n in range(4000))], "h7:1 and 3992 more)"),
        (["--hostfile", "/dev/zero"], "larger than 1024 KiB"),
        (["--config-file", "/dev/zero"], "larger than 64 KiB"),
        (["--hostfile", f"~{DIGITS}"], "cannot read the host file"),
        ([f"--verbose={DIGITS}"], "ignored explicit argument"),
        ([f"--{DIGITS}"], "unknown or ambiguous option"),
    ],
)
def test_hosts_and_files(refusal, words, complaint):
    assert complaint in refusal(*words)


def test_little_is_quoted_of_a_command_that_cannot_run():
    output = run_perseusrun("-np", 1, "x" * 100_000).finish().output
    assert "cannot run 'xxx" in output and len(output) < 500


def test_a_pipe_is_read_if_it_ends(refusal, tmp_path, monkeypatch):
    os.mkfifo(pipe := tmp_path / "pipe")
    with subprocess.Popen(["sh", "-c", '(echo a; sleep 0.1; echo b:2) >"$0"', pipe]):
        assert hosts.from_file(pipe) == [Host("a", 1), Host("b", 2)]
    monkeypatch.setattr("perseus.launch.bounds._SECONDS_TO_READ", 0.1)
    assert "has not ended after 0.1 s" in refusal("--hostfile", pipe)


@pytest.mark.parametrize("value", [1e308, math.nan, math.inf, -1, 10**5000, DIGITS], ids=range(6))
def test_arguments_of_run(value):
    names = ["num_proc", "min_num_proc", "max_num_proc", "slots", "reset_limit", "start_timeout"]
    for name in (*names, "ssh_port", "hosts", "cooldown_range"):
        given = {"min_num_proc": 1, name: (1, value) if name == "cooldown_range" else value}
        with pytest.raises((TypeError, ValueError)) as caught:
            perseus.run(os.getpid, **given)
        assert len(str(caught.value)) < 300


@pytest.mark.parametrize("script", ["yes", "yes >&2", "head -c 2000000 /dev/zero", "yes & sleep 1"])
def test_a_discovery_script_that_floods_from_the_start(tmp_path, script):
    flags = "-np", 1, "--host-discovery-script", script
    job = run_perseusrun(*flags, "true", TMPDIR=str(tmp_path)).finish(20)
    assert job.output == "perseusrun: the discovery script prints without end, or over 1024 KiB\n"
    assert wait_until(lambda: not marked_processes(str(tmp_path)), 10)


@pytest.mark.parametrize("seed", range(4))
def test_hosts_are_read_alike_however_they_are_typed(tmp_path, seed):
    dice = random.Random(seed)
    forms = ["{}:{}", "{} : {}", "{} {}", "{}\tslots={}", "{} Slots = {} max_slots=99", "{}:0{}"]
    for _ in range(100):
        slots = {f"n{number}.x": dice.randint(1, 9) for number in dice.sample(range(99), 5)}
        lines = [dice.choice(forms).format(*each) for each in slots.items()]
        lines = [dice.choice(["{}", " {}\xa0", "{} # é, b:2", "\n{},"]).format(x) for x in lines]
        text = dice.choice(["\n", "\r\n", "\r"]).join(lines)
        data = text.encode(dice.choice(["utf-8", "utf-8-sig", "utf-16"]))
        (tmp_path / "hosts").write_bytes(data)
        expected = [Host(*each) for each in slots.items()]
        assert hosts.from_file(tmp_path / "hosts") == hosts.from_discovery(data, 1) == expected


@pytest.mark.parametrize("seed", range(4))
def test_a_damaged_file_is_read_or_briefly_refused(tmp_path, seed):
    dice, file = random.Random(seed), tmp_path / "file"
    samples = {
        hosts.from_file: "a slots=2\nme@b:3\n[fd00::1]:4 # c\n",
        tuning.read_config: "controller: mpi\nparams: &p\n  fusion_threshold_mb: 3\nautotune: *p\n",
    }
    pieces = [*NUMBERS[:5], *"[]{}:,@#&*?|'\"\t\n\0\xff", "<<: ", "*p", "&p ", "2020-13-45", "- "]
    pieces += [f"!!{tag} " for tag in ("int", "bool", "set", "omap", "map", "timestamp", "merge")]
    outcomes = set()
    for read, sample in list(samples.items()) * 200:
        parts = sample.replace(" ", " \0").replace("\n", "\0\n\0").split("\0")
        for _ in range(dice.randint(1, 3)):
            at = dice.randrange(len(parts))
            parts[at : at + dice.randint(0, 1)] = [dice.choice(pieces) * dice.choice([1, 1, 1, 9])]
        file.write_text("".join(parts), encoding="latin-1")
        try:
            outcomes.add(bool(read(str(file))))
        except ValueError as error:
            assert file.name in str(error) and len(str(error)) < 500
            outcomes.add("refused")
    assert {True, "refused"} <= outcomes
