"""The peak memory of `isobit pad`, on a checkpoint over ten times its largest tensor."""

import argparse
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

INNER, HIDDEN, EXPERTS = 2048, 16384, 4
LARGEST_BYTES = INNER * HIDDEN * 2
SHAPES = {"gate": (INNER, HIDDEN), "up": (INNER, HIDDEN), "down": (HIDDEN, INNER)}


def write_checkpoint(folder: Path) -> None:
    import numpy as np
    from safetensors.numpy import save_file

    values = np.random.default_rng(0).random(INNER * HIDDEN, np.float32).astype(np.float16)
    tensors = {
        f"model.layers.0.mlp.experts.{expert}.{name}_proj.weight": values.reshape(shape)
        for expert in range(EXPERTS)
        for name, shape in SHAPES.items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"moe_intermediate_size": INNER}))


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, out = Path(scratch, "model"), Path(scratch, "padded")
        model.mkdir()
        # A child inherits its parent's peak, so this process stays small.
        writer = multiprocessing.Process(target=write_checkpoint, args=[model])
        writer.start()
        writer.join()
        start = time.perf_counter()
        run = subprocess.Popen([sys.executable, "-m", "isobit", "pad", model, "--tp=3", "-o", out])
        _, status, usage = os.wait4(run.pid, 0)
        seconds = time.perf_counter() - start
        before, after = ((each / "model.safetensors").stat().st_size for each in (model, out))
    if status != 0 or after <= before:
        raise SystemExit("isobit pad failed")
    peak = usage.ru_maxrss * 1024
    print(
        f"{before / 1e6:.0f} MB in {seconds:.1f} s; peak memory {peak / 1e6:.0f} MB, interpreter "
        f"included: {peak / LARGEST_BYTES:.2f}x the largest tensor ({LARGEST_BYTES / 1e6:.0f} MB)"
    )


if __name__ == "__main__":
    main()
