"""What was written against the first release, or stored by it, still works.

record/ was made by make_record.py on the release's own build, and is never edited.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

import interface
import operations
import pytest

import isobit

HERE = Path(__file__).parent
RECORD = HERE / "record"
INTERFACE = json.loads((RECORD / "interface.json").read_text())
RESULTS = json.loads((RECORD / "results.json").read_text())


@pytest.fixture(autouse=True, scope="module")
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ISOBIT_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


def test_python_calls_keep_their_meaning():
    today = interface.python_names()
    for name, released in INTERFACE["python"].items():
        assert name in today
        if released is None:
            continue
        by_place = [each for each in released if each[1] != "KEYWORD_ONLY"]
        assert [each for each in today[name] if each in released] == released, name
        assert all(
            today[name].index(p) == released.index(p) for p in by_place if "VAR_K" not in p[1]
        )
        for _, kind, default in (each for each in today[name] if each not in released):
            assert default is not None or kind.startswith("VAR_"), name


def test_commands_keep_their_flags():
    today = interface.flags()
    for command, flags in INTERFACE["flags"].items():
        assert set(flags) <= set(today[command]), command


def test_the_c_header_only_grows():
    header = (HERE.parents[1] / "include/isobit/isobit.h").read_text()
    assert set(INTERFACE["c"]) <= set(interface.c_declarations(header))


def test_shipped_kernels_and_counters_stay():
    assert interface.kernels(INTERFACE["kernels"]) == INTERFACE["kernels"]
    assert set(INTERFACE["counters"]) <= set(isobit.stats())


@pytest.mark.parametrize("name", RESULTS["compiled"])
def test_an_operation_keeps_its_bits(name):
    assert operations.compiled_hashes(name) == RESULTS["compiled"][name]


@pytest.mark.parametrize("unit", operations.UNITS)
def test_products_keep_their_bits_under(unit):
    today = {name: operations.reference_hashes(name, unit) for name in RESULTS[unit]}
    assert today == RESULTS[unit]


def test_calls_use_the_released_table(tmp_path):
    """Each call must find its entry, and run that entry's schedule."""
    header, *entries = map(json.loads, (RECORD / "table.jsonl").read_text().splitlines())
    environment = {**os.environ, "ISOBIT_CACHE_DIR": str(tmp_path / "cache"), "ISOBIT_LOG": "debug"}
    # A host's SKU has its number of cores.
    sku = json.loads(interface.command("doctor", "--json"))["devices"][-1]["sku"]
    lines = [header, *({**entry, "sku": sku} for entry in entries)]
    (tmp_path / "table.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    interface.command("merge", tmp_path / "table.jsonl", env=environment)

    script = (
        "import isobit, json, operations, pathlib\n"
        "operations.call_tuned(pathlib.Path('record'))\n"
        "print(json.dumps(isobit.stats()))"
    )
    options = {"capture_output": True, "text": True, "cwd": HERE, "env": environment}
    done = subprocess.run([sys.executable, "-c", script], timeout=300, **options)
    assert done.returncode == 0, done.stderr
    counters = json.loads(done.stdout)
    assert (counters["table_hits"], counters["table_misses"]) == (len(entries), 0)
    for entry in entries:
        assert entry["schedule"] in done.stderr
