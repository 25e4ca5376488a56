"""Draws the results of `moe.py --json` as the plot in docs/performance.md. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    report = json.loads(arguments.results.read_text())

    layers: dict[str, dict[int, float]] = {}
    for row in report["results"]:
        layer, tokens = row["name"].split(" T=")
        if row["speedup"] is not None:
            layers.setdefault(layer, {})[int(tokens)] = row["speedup"]

    figure, axes = plt.subplots(figsize=(8, 4), layout="constrained")
    axes.axhline(1, color="gray", linewidth=1)
    for layer, speedups in layers.items():
        axes.semilogx(list(speedups), list(speedups.values()), marker="o", label=layer)
    ticks = sorted({tokens for speedups in layers.values() for tokens in speedups})
    axes.set_xticks(ticks, [f"{tokens:,}" for tokens in ticks])
    axes.minorticks_off()
    axes.set(xlabel="tokens", ylabel="best peer's time / isobit's", title=report["device"])
    axes.legend(frameon=False)
    figure.savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
