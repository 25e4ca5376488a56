"""The plugins' start-up, with no engine. tests/engines drives the engines' own layers."""

import functools
import importlib.metadata
import os

import pytest
import torch
from helpers import launches, randn, run_python

import isobit
import isobit_plugins
from isobit._planning import prepare_all
from isobit.engines._startup import check_version


def test_unset_they_load_nothing():
    script = (
        "import sys, isobit_plugins; isobit_plugins.vllm(); isobit_plugins.sglang();"
        "print({'isobit', 'torch'} & set(sys.modules))"
    )
    assert run_python(script, env=os.environ | {"ISOBIT_ENGINE": ""}) == "set()\n"


def test_an_unknown_setting_ends_the_process(monkeypatch):
    monkeypatch.setenv("ISOBIT_ENGINE", "expert")
    with pytest.raises(SystemExit, match="ISOBIT_ENGINE is 'expert', but must be 'experts'"):
        isobit_plugins.sglang()


def test_a_missing_hook_ends_the_process(tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/__init__.py").touch()
    (tmp_path / "vllm-9.0.dist-info").mkdir()
    (tmp_path / "vllm-9.0.dist-info/METADATA").write_text("Name: vllm\nVersion: 9.0\n")
    script = (
        "import isobit_plugins\ntry: isobit_plugins.vllm()\nexcept SystemExit as end: print(end)"
    )
    said = run_python(script, cwd=tmp_path, env=os.environ | {"ISOBIT_ENGINE": "experts"})
    assert "this vllm lacks something that the plugin needs (No module named 'vllm.model" in said


@pytest.mark.parametrize(
    ("version", "is_tested"), [("0.26.0", True), ("0.35.1+cu130", True), ("0.260", False)]
)
def test_an_untested_version_gets_a_warning(version, is_tested, monkeypatch, capsys):
    monkeypatch.setattr(importlib.metadata, "version", lambda _: version)
    check_version("vllm")
    assert (f"vllm {version} is untested" in capsys.readouterr().err) != is_tested


def test_prepared_calls_are_compiled_and_not_run():
    x, out = randn(3, 2 * 1048), torch.full_like(randn(3, 1048), 7)
    call, before = functools.partial(isobit.ops.silu_and_mul, x, out), isobit.stats()["compiles"]
    with launches(0):
        prepare_all([call])
    assert isobit.stats()["compiles"] == before + 1
    assert (out == 7).all()
    with launches(1):
        call()
    assert isobit.stats()["compiles"] == before + 1
