"""How much room a trained model's bf16 matrices take when they are packed with no loss.

Each is also unpacked, and must have its own bits again. It needs no GPU.
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file

import isobit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder or a name"
    )
    model = parser.parse_args().model
    if not Path(model).is_dir():
        model = snapshot_download(model, allow_patterns="model*.safetensors")
    device = "cuda" if torch.cuda.is_available() else "cpu"
    plain_bytes, packed_bytes, count = 0, 0, 0
    for file in sorted(Path(model).glob("*.safetensors")):
        for name, w in load_file(file, device).items():
            if w.dim() < 2 or w.dtype != torch.bfloat16:
                continue
            packed = isobit.pack(w)
            if not torch.equal(isobit.unpack(packed).view(torch.int16), w.view(torch.int16)):
                raise SystemExit(f"{name} came back with other bits")
            if packed.format == "plain":
                print(f"{name} stays plain")
            plain_bytes += w.nbytes
            packed_bytes += packed.nbytes
            count += 1
    if not count:
        raise SystemExit(f"{model} has no bf16 matrix")
    print(
        f"{count} matrices of {plain_bytes / 1e6:.1f} MB take {packed_bytes / 1e6:.1f} MB: "
        f"{packed_bytes / plain_bytes:.2%}"
    )


if __name__ == "__main__":
    main()
