"""A decode step at Qwen3-0.6B's shape in bf16, beside the same module under torch.compile.

Everyone is timed in a CUDA graph, on random weights and a full cache. The floor is the time to read
the weights and the cache once. Rows are named like "qwen3-0.6b L=256".
"""

import argparse
import re
from collections.abc import Iterator, Sequence

import ceilings
import harness
import torch
from harness import Contender, Trial

from isobit import edge

Inputs = Sequence[torch.Tensor]

QWEN3_06B = edge.DecodeStepConfig(1024, 28, 16, 8, 128, 3072, 151936)
ROWS = {f"qwen3-0.6b L={slots}": slots for slots in (256, 4096)}
# With it, Inductor writes and tunes its own one-row products, with their neighbours fused in.
TUNED_INDUCTOR = {"coordinate_descent_tuning": True}


def make_trial(name: str, step: edge.DecodeStep, read_tbs: float) -> Trial[Inputs]:
    with torch.device("cuda"):
        x, cos, sin, mask, *caches = edge.example_inputs(step.config, ROWS[name])
    inputs = (x.bfloat16(), cos, sin, mask, *(cache.bfloat16() for cache in caches))
    expected = step.jit().reference(*inputs)

    def check_peer(outputs: Inputs) -> None:
        logits = expected[0].float()
        error = float((outputs[0] - logits).norm() / logits.norm())
        assert error < 0.1, f"the logits are off by {error:.3f}"

    def check_bits(outputs: Inputs) -> None:
        for pair in zip(outputs, expected, strict=True):
            harness.assert_same_bits(*pair)

    weights, cache = (sum(each.nbytes for each in part) for part in (step.parameters(), inputs[4:]))
    print(f"{name}: the weights alone take {weights / read_tbs / 1e6:.1f} us to read")
    return Trial(name, [inputs], (weights + cache) / read_tbs / 1e6, check_peer, check_bits)


def compiled(step: edge.DecodeStep, options: harness.Config, per_layer: bool) -> torch.nn.Module:
    if not per_layer:
        return torch.compile(step, fullgraph=True, dynamic=False, options=options)
    with torch.device("meta"):
        twin = edge.DecodeStep(step.config)
    twin.load_state_dict(step.state_dict(), assign=True)
    for layer in twin.layers:
        layer.compile(fullgraph=True, dynamic=False, options=options)
    return twin


def results(arguments: argparse.Namespace) -> Iterator[harness.Result]:
    with torch.device("cuda"):
        step = edge.DecodeStep(QWEN3_06B).bfloat16().eval()
    jitted = step.jit()

    def prepare_compiled(inputs: Inputs, options: harness.Config):
        module = compiled(step, options, arguments.per_layer)
        return lambda: module(*inputs)

    ours = [Contender("isobit", lambda inputs, _: lambda: jitted(*inputs))]
    options = [{}, TUNED_INDUCTOR] if arguments.tune else [TUNED_INDUCTOR]
    peers = [] if arguments.no_peers else [Contender("torch.compile", prepare_compiled, options)]
    best, read_tbs = harness.BestConfigs(arguments.configs), ceilings.read_tbs()
    for name in ROWS:
        if re.search(arguments.only, name):
            trial = make_trial(name, step, read_tbs)
            yield harness.compare(trial, ours, peers, best, arguments.tune)


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument(
        "--per-layer", action="store_true", help="compile one layer for the peer, and reuse it"
    )
    harness.main(parser, results, {"decode step": ""})


if __name__ == "__main__":
    main()
