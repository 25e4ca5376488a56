"""Which NVRTC is taken, among libraries that do nothing but tell their versions."""

import json
import os
import subprocess

from helpers import run_command

NVRTC_FUNCTIONS = (
    "CreateProgram CompileProgram DestroyProgram GetErrorString GetProgramLogSize GetProgramLog "
    "GetPTXSize GetPTX GetCUBINSize GetCUBIN"
)


def build_library(path, source):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["clang-22", "-shared", "-fPIC", "-x", "c", "-", "-o", path]
    subprocess.run(command, input=source, text=True, check=True)


def toolkit(folder, major, minor):
    source = f"int nvrtcVersion(int* a, int* b) {{ *a = {major}; *b = {minor}; return 0; }}"
    source += "".join(f"void nvrtc{name}(void) {{}}" for name in NVRTC_FUNCTIONS.split())
    home = folder / f"{major}.{minor}"
    build_library(home / f"lib/libnvrtc.so.{major}", source)
    return str(home)


def nvrtc_under_a_12_8_driver(folder, **variables):
    source = "int cuDriverGetVersion(int* version) { *version = 12080; return 0; }"
    build_library(folder / "driver/libcuda.so.1", source)
    environment = os.environ | {"LD_LIBRARY_PATH": str(folder / "driver")} | variables
    components = json.loads(run_command("doctor", "--json", env=environment).stdout)["components"]
    return next(
        (each["found"], each["detail"]) for each in components if each["component"] == "NVRTC"
    )


def test_the_newest_that_the_driver_runs_is_taken(tmp_path):
    # No real one that this machine may have is as new as 12.80.
    homes = [toolkit(tmp_path, *version) for version in ((13, 5), (12, 4), (12, 80))]
    variables = dict(zip(("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX"), homes, strict=True))
    assert nvrtc_under_a_12_8_driver(tmp_path, **variables) == (True, "12.80")


def test_doctor_says_when_the_driver_cannot_load_its_code(tmp_path):
    path = f"{toolkit(tmp_path, 13, 5)}/lib/libnvrtc.so.13"
    found, detail = nvrtc_under_a_12_8_driver(tmp_path, ISOBIT_NVRTC=path)
    assert not found
    assert all(words in detail for words in ("NVRTC 13.5", "CUDA 12.8", "nvidia-cuda-nvrtc-cu12"))
