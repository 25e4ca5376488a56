"""Times `top` over a vocabulary against torch.topk, and checks it against a stable sort."""

from functools import partial

import torch
from harness import Graph, argument_parser, microseconds_per_call, start_gpu, write_json

import isobit

_SOURCE = """
kernel best<K>(x: f32[dyn T, V]) -> (y: i64[T, K]) {
  y[t, j] = top(j, v: x[t, v])
}"""
_CANDIDATES = 150_000
_ROWS_AND_PLACES = ((1, 8), (1, 32), (1, 50), (1, 1024), (16, 50), (256, 50))
_CALLS = 4


def main() -> None:
    arguments = argument_parser(__doc__).parse_args()
    start_gpu()
    best = isobit.kernel(_SOURCE)
    results = []
    for rows, places in _ROWS_AND_PLACES:
        # Rounded to bf16, many scores tie.
        inputs = [
            torch.randn(rows, _CANDIDATES, device="cuda").bfloat16().float() for _ in range(_CALLS)
        ]
        graphs = {
            "isobit": Graph([partial(best, x, K=places) for x in inputs]),
            "torch": Graph([partial(torch.topk, x, places) for x in inputs]),
        }
        times = microseconds_per_call(graphs, lambda: None)
        for x, found in zip(inputs, graphs["isobit"].results, strict=True):
            order = torch.sort(x, descending=True, stable=True).indices
            if not torch.equal(found, order[:, :places]):
                raise SystemExit(f"T={rows} K={places}: the places differ from a stable sort's")
        print(
            f"T={rows:<4} K={places:<5} isobit {times['isobit']:7.1f} us,"
            f" torch.topk {times['torch']:7.1f} us",
            flush=True,
        )
        results.append({"rows": rows, "places": places, "us": times})
    write_json(arguments.json, results)


if __name__ == "__main__":
    main()
