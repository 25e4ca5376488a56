"""Runs the manual's examples: each page's blocks in order, in a folder of its own.

docs/testing.md lists the words that may follow a block's language.
"""

import functools
import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from textwrap import dedent

import pytest
import yaml
from docs_stand_ins import provide_stand_ins
from helpers import run_command

import isobit

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])}
BLOCK = re.compile(r"^ *```(\w*)(.*)\n((?s:.*?))^ *```$", re.M)
SHOWN_OUTPUT = ("", "text")


@functools.cache
def installed():
    components = json.loads(run_command("doctor", "--json").stdout)["components"]
    return {each["component"]: each["found"] for each in components}


def run_shell(text, **variables):
    environment = os.environ | {"ISOBIT_PYTHON": sys.executable} | variables
    done = subprocess.run(
        ["bash", "-euo", "pipefail", "-c", text], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{text}\n{done.stdout}{done.stderr}"


def check_kernels(text):
    """Each against the reference, in bf16 and with every size 128."""
    Path("example.kern").write_text(text)
    names = re.findall(r"^kernel (\w+)", text, re.M)
    if not names:
        isobit.kernel(text + "kernel k(x: f32[]) -> (y: f32[]) { y = x }")
    for name in names:
        words = re.findall(r"\b([A-Z]\w*)(\[?)", repr(isobit.kernel(text, name)))
        values = {word: 128 for word, _ in words} | {word: "bf16" for word, axes in words if axes}
        settings = " ".join(f"--set {word}={value}" for word, value in values.items())
        run_shell(f"isobit check example.kern:{name} {settings}")


def run_workflow(text):
    """The shell steps of a GitHub Actions job, with its folders moved into this one."""
    (job,) = yaml.safe_load(text)["jobs"].values()
    variables = {name: f".{path}" for name, path in job["env"].items()}
    for step in job["steps"]:
        if "run" in step:
            run_shell(step["run"], GITHUB_STEP_SUMMARY="summary.md", **variables)


def blocks_of(page):
    for language, words, text in BLOCK.findall(PAGES[page].read_text("utf-8")):
        if language not in SHOWN_OUTPUT:
            yield language, dict(word.split("=") for word in shlex.split(words)), dedent(text)


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks_of(page))])
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ISOBIT_CACHE_DIR", str(tmp_path / "cache"))
    names, unused, skipped = {}, set(), []
    runners = {
        "kern": check_kernels,
        "python": lambda text: exec(compile(text, page, "exec"), names),
        "sh": run_shell,
        "yaml": run_workflow,
    }
    for language, options, text in blocks_of(page):
        unused = {name for name in unused if not re.search(uses_of(name), text)}
        if "file" in options:
            Path(options["file"]).parent.mkdir(exist_ok=True)
            Path(options["file"]).write_text(text)
            unused.add(options["file"])
        elif "needs" in options and not installed()[options["needs"]]:
            skipped.append(f"there is no {options['needs']}")
        else:
            provide_stand_ins(text, ROOT, monkeypatch)
            runners[language](text)
    assert not unused, "no later block uses these files"
    if skipped:
        pytest.skip(f"all blocks ran but {len(skipped)}: {'; '.join(dict.fromkeys(skipped))}")


def uses_of(path):
    """A block uses a file if it names it or its folder."""
    return re.escape(path.split("/")[0])


@pytest.mark.parametrize("page", PAGES)
def test_the_links_lead_somewhere(page):
    prose = BLOCK.sub("", PAGES[page].read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8").lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
