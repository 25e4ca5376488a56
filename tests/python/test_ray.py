"""`isobit tune --ray` on a real cluster of one node, which stays on the loopback interface."""

import contextlib
import importlib.util
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import pytest
from helpers import COMMAND, run_command

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

HEAD = """
import sys, ray
context = ray.init(
    "local", num_cpus=2, num_gpus=0, object_store_memory=100 << 20, include_dashboard=False
)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
ray.shutdown()
"""
SWEEP = ["tune", "silu_and_mul", "--set", "F=bf16", "--set", "D=256", "--set", "T=1,8,64"]


@pytest.fixture(scope="module")
def cluster():
    """Yields the head's process, its address, and the environment for a driver."""
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as home:
        # Without this file Ray asks the clouds' metadata services where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = os.environ | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On Linux too, this means loopback only.
            "ISOBIT_CACHE_DIR": f"{home}/cache",
        }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([sys.executable, "-c", HEAD], env=environment, **pipes) as head:
            address = head.stdout.readline().strip()
            assert address.startswith("127.0.0.1:")
            yield head, address, environment


def children(pid):
    found = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            found += map(int, listing.read_text().split())
    return found


def tuning_worker(pid):
    """The process under `pid` that is running `isobit tune`, if any."""
    for child in children(pid):
        with contextlib.suppress(OSError):
            if Path(f"/proc/{child}/cmdline").read_text().split("\0")[1:2] == ["tune"]:
                return pid
        if worker := tuning_worker(child):
            return worker
    return None


def statuses(output):
    return [result["status"] for result in json.loads(output)["results"]]


def test_a_sweep_survives_a_killed_worker_and_its_results_arrive_here(cluster, tmp_path):
    head, address, environment = cluster
    environment = environment | {"ISOBIT_CACHE_DIR": str(tmp_path / "cache")}
    table = tmp_path / "table.jsonl"
    command = [*COMMAND, *SWEEP, "--ray", address, "--json", "--out", table]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as driver:
        while not (worker := tuning_worker(head.pid)):
            assert driver.poll() is None
            time.sleep(0.01)
        os.kill(worker, signal.SIGKILL)
        output, _ = driver.communicate(timeout=200)
    assert driver.returncode == 0
    assert len(statuses(output)) == 3
    assert set(statuses(output)) <= {"measured", "cached"}
    assert table.read_text().count("silu_and_mul") == 3

    local = run_command(*SWEEP, "--device", "cpu", "--json", env=environment)
    assert statuses(local.stdout) == ["cached"] * 3


def test_the_nodes_skip_what_the_driver_has_tuned(cluster, tmp_path):
    _, address, environment = cluster
    environment = environment | {"ISOBIT_CACHE_DIR": str(tmp_path / "cache")}
    sweep = [*SWEEP[:4], "--set", "D=24", "--set", "T=1", "--device", "cpu"]
    assert run_command(*sweep, env=environment).returncode == 0
    done = run_command(*sweep, "--ray", address, env=environment)
    assert (done.returncode, done.stdout.split()[-2:]) == (
        0,
        ["cached", "silu_and_mul/D=24/F=bf16/T=1"],
    )


def test_an_interrupted_sweep_writes_what_it_finished(cluster, tmp_path):
    _, address, environment = cluster
    environment = environment | {"ISOBIT_CACHE_DIR": str(tmp_path / "cache")}
    table, widths = tmp_path / "table.jsonl", ",".join(map(str, range(8, 40)))
    sweep = [*SWEEP[:4], "--set", f"D={widths}", "--set", "T=1", "--ray", address, "--out", table]
    pipes = {"stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, *sweep], env=environment, **pipes) as driver:
        width = driver.stdout.readline().split("/")[-3]
        driver.terminate()
        assert driver.wait(100) != 0
    assert f"{width} " in table.read_text()


def test_two_devices_of_one_sku_are_not_pooled(monkeypatch, capsys):
    from isobit import _ray

    names = ["NVIDIA H100", "NVIDIA H200", "NVIDIA H100"]
    nodes = [{"NodeID": i, "Alive": True, "Resources": {"GPU": 1}} for i in range(len(names))]
    answers = [[{"device": "cuda:0", "sku": "sm_90a-132", "name": name}] for name in names]
    monkeypatch.setattr(_ray, "ray", mock.Mock(nodes=lambda: nodes, get=lambda *_, **__: answers))
    assert [[node["NodeID"] for node in pool.nodes] for pool in _ray._pools("")] == [[0, 2], [1]]
    assert "share the table of sm_90a-132" in capsys.readouterr().err


def test_a_device_that_the_cluster_lacks_is_an_error(cluster):
    _, address, environment = cluster
    done = run_command(*SWEEP, "--ray", address, "--device", "cuda", env=environment)
    assert (done.returncode, "has no cuda device" in done.stderr) == (3, True)


def test_an_address_with_no_cluster_is_refused_at_once():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        done = run_command(*SWEEP, "--ray", f"127.0.0.1:{silent.getsockname()[1]}")
    assert (done.returncode, "no Ray cluster answers" in done.stderr) == (3, True)
