"""A command keeps what it has finished when it is stopped, and fails if it can't store it."""

import json
import os
import resource
import signal
import subprocess

import pytest
from helpers import COMMAND, run_command

KERNEL = ["silu_and_mul", "--device", "cpu", "--set", "F=bf16", "--set", "T=1"]
# Far more than can finish before a signal arrives.
WIDTHS = range(8, 2008)


@pytest.fixture
def environment(tmp_path):
    return os.environ | {"ISOBIT_CACHE_DIR": str(tmp_path / "cache")}


def stop_after_one_row(words, number, environment):
    """Sends the signal to the command and its workers, as a terminal does. Returns the row."""
    with subprocess.Popen(
        [*COMMAND, *words, *KERNEL, "--set", f"D={','.join(map(str, WIDTHS))}"],
        env=environment,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(number, signal.SIG_DFL),
    ) as process:
        _, row = process.stdout.readline(), process.stdout.readline()
        os.killpg(process.pid, number)
        assert process.wait(60) == -number
    return row


@pytest.mark.parametrize(
    ("number", "flags"),
    [(signal.SIGINT, []), (signal.SIGTERM, ["--in-process"]), (signal.SIGHUP, [])],
    ids=["SIGINT", "SIGTERM in process", "SIGHUP"],
)
def test_an_interrupted_tune_writes_what_it_finished(tmp_path, environment, number, flags):
    table = tmp_path / "table.jsonl"
    assert "/D=8/" in stop_after_one_row(["tune", "-o", table, *flags], number, environment)
    assert "D=8 " in table.read_text()
    assert run_command("merge", table, env=environment).returncode == 0


def test_an_interrupted_bench_writes_a_run_that_cannot_pass_for_a_whole_one(tmp_path, environment):
    run = tmp_path / "run.json"
    stop_after_one_row(["bench", "-o", run, "--repetitions", "3"], signal.SIGINT, environment)
    entries = json.loads(run.read_text())["benchmarks"]
    assert entries[0]["real_time"] > 0
    assert entries[-1]["error_message"] == "the run was cut short"
    assert run_command("compare", run, run).returncode == 1


def on_a_full_disk(*words, environment):
    # The command inherits Python's indifference to SIGXFSZ, so its writes fail with an error.
    no_room = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # noqa: E731
    return run_command(*words, env=environment, preexec_fn=no_room)


def table_with(path, microseconds):
    entry = {"sku": "host-1", "program": "p", "bucket": [1], "aligned": True, "schedule": "map"}
    lines = [{"format": "isobit-table", "version": 1}, entry | {"microseconds": microseconds}]
    path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return path


def test_a_merge_that_cannot_store_a_faster_entry_fails(tmp_path, environment):
    slow, fast = table_with(tmp_path / "slow.jsonl", 9), table_with(tmp_path / "fast.jsonl", 1)
    assert run_command("merge", slow, env=environment).returncode == 0
    stored = tmp_path / "cache/tables/host-1.jsonl"
    before = stored.read_text()
    done = on_a_full_disk("merge", fast, environment=environment)
    assert (done.returncode, "Merged" in done.stderr, stored.read_text()) == (3, False, before)
    assert on_a_full_disk("merge", slow, environment=environment).returncode == 0
    assert run_command("merge", fast, env=environment).returncode == 0
    assert stored.read_text() != before


@pytest.mark.parametrize("command", ["tune", "tune -o", "bench -o", "bundle -o", "compile -o"])
def test_every_writer_fails_on_a_full_disk(tmp_path, environment, command):
    words = [*command.split(), *[tmp_path / "out"] * command.endswith("-o")]
    subject = KERNEL if words[0] in ("tune", "bench") else [KERNEL[0], "--target", *KERNEL[2:]]
    done = on_a_full_disk(*words, *subject, "--set", "D=8", environment=environment)
    assert done.returncode == 3, done.stderr
    assert {path.name for path in tmp_path.iterdir()} <= {"cache"}
