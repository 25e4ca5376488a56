"""Records the isobit that this Python imports: `python make_record.py CHECKOUT FOLDER`.

It is run once for a release, on that release's build. FOLDER must hold config.json and user.kern.
"""

import json
import os
import sys
import tempfile
from pathlib import Path

import interface
import operations

import isobit


def write(path, sections):
    """With a line for each entry."""
    parts = []
    for title, entries in sections.items():
        if isinstance(entries, dict):
            lines = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in entries.items()]
            opening, closing = "{}"
        else:
            lines, (opening, closing) = map(json.dumps, entries), "[]"
        parts.append(f'"{title}": {opening}\n  ' + ",\n  ".join(lines) + f"\n{closing}")
    path.write_text("{\n" + ",\n".join(parts) + "\n}\n")


def main(checkout, folder):
    shipped = sorted(path.stem for path in checkout.glob("templates/kernels/*.kern"))
    described = {
        "python": interface.python_names(),
        "flags": interface.flags(),
        "c": interface.c_declarations((checkout / "include/isobit/isobit.h").read_text()),
        "kernels": interface.kernels(shipped),
        "counters": list(isobit.stats()),
    }
    write(folder / "interface.json", described)

    every = operations.WITH_DOTS | operations.WITHOUT_DOTS
    hashes = {"compiled": {name: operations.compiled_hashes(name) for name in every}}
    for unit in operations.UNITS:
        hashes[unit] = {n: operations.reference_hashes(n, unit) for n in operations.WITH_DOTS}
    write(folder / "results.json", hashes)

    tune = ("tune", "--device", "cpu", "-o", folder / "table.jsonl", "--set", "F=bf16", "--set")
    interface.command(*tune, "T=4", "--set", "D=128", "silu_and_mul")
    interface.command(*tune, "T=4", "--set", "K=64", "--set", "N=32", folder / "user.kern")
    interface.command(*tune, "T=4", "--model", folder / "config.json")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:
        os.environ["ISOBIT_CACHE_DIR"] = cache
        main(*map(Path, sys.argv[1:]))
