"""Describes what programs are written against: Python signatures, flags, C functions, kernels."""

import importlib
import inspect
import re
import subprocess
import sys

import isobit

MODULES = ["isobit", "isobit.ops", "isobit.edge", "isobit.transformers"]


def command(*words, **options):
    line = [sys.executable, "-m", "isobit", *map(str, words)]
    done = subprocess.run(line, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def parameters(function):
    """A [name, kind, default] for each. A default is its repr, or None if there is none."""
    try:
        listed = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return None
    return [
        [p.name, p.kind.name, None if p.default is p.empty else repr(p.default)] for p in listed
    ]


def _is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("isobit")


def python_names():
    """The parameters of each public name, or None for one that has no signature."""
    names = {}
    for path in MODULES:
        module = importlib.import_module(path)
        own = [n for n, v in vars(module).items() if getattr(v, "__module__", None) == path]
        for name in getattr(module, "__all__", [n for n in own if not n.startswith("_")]):
            value = getattr(module, name)
            names[f"{path}.{name}"] = parameters(value)
            if not inspect.isclass(value):
                continue
            for base in filter(_is_ours, value.__mro__):
                for member in vars(base):
                    if member == "__call__" or not member.startswith("_"):
                        names[f"{path}.{name}.{member}"] = parameters(getattr(value, member))
    return names


def flags():
    listed = command("--help").partition("Subcommands:")[2]
    return {
        name: sorted(re.findall(r"(?:^  |,)(--?[a-z][a-z-]*)", command(name, "--help"), re.M))
        for name in re.findall(r"^  ([a-z][a-z-]*)", listed, re.M)
    }


def c_declarations(header):
    """Each function, struct and numbered constant of the C header, without comments."""
    text = " ".join(re.sub(r"/\*.*?\*/|^#(?!define).*?$", "", header, flags=re.S | re.M).split())
    functions = r"(?:const char\*|void|size_t|isobit_status) isobit_\w+\([^)]*\)"
    return re.findall(rf"{functions}|struct \w+ {{[^}}]*}}|ISOBIT_\w+ (?:= )?\d+", text)


def kernels(names):
    return {name: repr(isobit.load(name)) for name in names}
