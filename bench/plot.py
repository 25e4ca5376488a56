"""Draws results of `moe.py --json` as the plot in docs/performance.md. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, nargs="+")
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    reports = [json.loads(path.read_text()) for path in arguments.results]

    panels: dict[str, dict[str, dict[int, float]]] = {}
    for device, row in ((each["device"], row) for each in reports for row in each["results"]):
        model, dtype, routing, tokens = row["name"].split()
        if row["speedup"] is not None:
            speedups = panels.setdefault(f"{dtype}, {routing}\n{device}", {}).setdefault(model, {})
            speedups[int(tokens.removeprefix("T="))] = row["speedup"]

    figure = plt.figure(figsize=(3.7 * len(panels), 3.8), layout="constrained")
    row_of_axes = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
    for axes, (title, models) in zip(row_of_axes, panels.items(), strict=True):
        axes.axhline(1, color="gray", linewidth=1)
        for model, speedups in models.items():
            axes.semilogx(list(speedups), list(speedups.values()), marker="o", label=model)
        ticks = sorted({tokens for speedups in models.values() for tokens in speedups})
        axes.set_xticks(ticks, [f"{tokens:,}" for tokens in ticks], fontsize=8)
        axes.minorticks_off()
        axes.set(xlabel="tokens", title=title)
    row_of_axes[0].set_ylabel("best peer's time / isobit's")
    row_of_axes[0].legend(frameon=False)
    figure.savefig(arguments.picture, dpi=100)


if __name__ == "__main__":
    main()
