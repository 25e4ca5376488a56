"""Times whole steps of vLLM: stock, with ISOBIT_ENGINE=experts or exact, and with ISOBIT_PACK=1.

The model has Qwen3-30B-A3B's shape and random normal weights, and each contender runs in a process
of its own. A decode step is the time of 36 new tokens less that of 4, over 32, after prompts of 32.
Packed weights must give the very tokens and log-probabilities that plain isobit gives.
"""

import argparse
import datetime
import functools
import json
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

MODEL = {
    "architectures": ["Qwen3MoeForCausalLM"],
    "model_type": "qwen3_moe",
    "dtype": "bfloat16",
    "head_dim": 128,
    "hidden_act": "silu",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "max_position_embeddings": 40960,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "num_attention_heads": 32,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "num_key_value_heads": 4,
    "tie_word_embeddings": False,
    "vocab_size": 151936,
}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
BATCHES = (1, 32, 256)
PROMPT, FEW, MANY = 32, 4, 36
PREFILL = (8, 1024)
DEVIATION = 0.02
CONTENDERS = {
    "stock": {"ISOBIT_ENGINE": "", "ISOBIT_PACK": ""},
    "isobit": {"ISOBIT_ENGINE": "experts", "ISOBIT_PACK": ""},
    "packed": {"ISOBIT_ENGINE": "experts", "ISOBIT_PACK": "1"},
    "exact": {"ISOBIT_ENGINE": "exact", "ISOBIT_PACK": ""},
    "exact-packed": {"ISOBIT_ENGINE": "exact", "ISOBIT_PACK": "1"},
}
# Each contender, and one that its speed is compared with.
RATIOS = (*((name, "stock") for name in CONTENDERS if name != "stock"), ("packed", "isobit"))

Prompts = list[list[int]]


def fill(model: Any) -> None:
    """An engine's dummy weights are so small that all tokens would choose the same experts."""
    import torch

    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if "weight_scale" in name:
            weight.data.fill_(DEVIATION)
        elif weight.dim() > 1:
            # Drawn in bf16, they may have so many zeros that they don't pack.
            normal = torch.randn_like(weight, dtype=torch.float32)
            weight.data.copy_(normal if weight.itemsize == 1 else normal.mul_(DEVIATION))
        else:
            weight.data.fill_(1)


def start_vllm(model: str, arguments: argparse.Namespace) -> Any:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    # As a loader, it writes the weights before the engine or the plugin rearranges them.
    @register_model_loader("normal")
    class NormalLoader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            fill(model)

    compilation = {"cudagraph_capture_sizes": list(BATCHES)}
    if not arguments.compile:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return LLM(
        model,
        load_format="normal",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=2 * PREFILL[1],
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=PREFILL[0] * PREFILL[1],
        gpu_memory_utilization=0.9 if arguments.fit_cache else 0.8,
        kv_cache_memory_bytes=None if arguments.fit_cache else 4 << 30,
        compilation_config=compilation,
    )


def memory(engine: Any) -> dict[str, int]:
    def parameter_bytes(model: Any) -> int:
        return sum(weight.nbytes for weight in model.parameters())

    cache = engine.llm_engine.vllm_config.cache_config
    return {
        "weight_bytes": engine.apply_model(parameter_bytes)[0],
        "cache_tokens": cache.num_gpu_blocks * cache.block_size,
    }


def generate(engine: Any, prompts: Prompts, tokens: int, **settings: Any) -> Any:
    from vllm import SamplingParams

    return engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(
            temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **settings
        ),
        use_tqdm=False,
    )


def random_prompts(numbers: random.Random, count: int, length: int) -> Prompts:
    return [numbers.choices(range(MODEL["vocab_size"]), k=length) for _ in range(count)]


def answers(engine: Any) -> list[list[tuple[int, float]]]:
    """For the requests of one batch of each cell, the new tokens and their log-probabilities."""
    numbers = random.Random(1)
    outputs = [
        request.outputs[0]
        for shape in (*((count, PROMPT) for count in BATCHES), PREFILL)
        for request in generate(engine, random_prompts(numbers, *shape), FEW, logprobs=0)
    ]
    return [
        [
            (token, of[token].logprob)
            for token, of in zip(each.token_ids, each.logprobs, strict=True)
        ]
        for each in outputs
    ]


def repeat(cell: Callable[[], float], seconds: float) -> list[float]:
    cell()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        times.append(cell())
    return times


def measure(engine: Any, seconds: float) -> dict[str, list[float]]:
    """Each cell's times, in milliseconds."""
    prompts = functools.partial(random_prompts, random.Random(0))

    def milliseconds(batch: Prompts, tokens: int) -> float:
        start = time.perf_counter()
        generate(engine, batch, tokens)
        return 1e3 * (time.perf_counter() - start)

    def step(batch: Prompts) -> float:
        return (milliseconds(batch, MANY) - milliseconds(batch, FEW)) / (MANY - FEW)

    cells = {f"decode/batch={n}": lambda n=n: step(prompts(n, PROMPT)) for n in BATCHES}
    cells["prefill/tokens={}x{}".format(*PREFILL)] = lambda: milliseconds(prompts(*PREFILL), 1)
    return {name: repeat(cell, seconds) for name, cell in cells.items()}


def run_contender(arguments: argparse.Namespace) -> None:
    import harness
    import torch

    import isobit

    # The model's path is part of the key of vLLM's compile cache, so it is the same in each run.
    os.chdir(arguments.result.parent)
    config = MODEL | {"num_hidden_layers": arguments.layers}
    config |= {"quantization_config": FP8} if arguments.fp8 else {}
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config))
    engine = start_vllm("model", arguments)
    before = isobit.stats()
    found = {"times": measure(engine, arguments.seconds), **memory(engine)}
    if os.environ["ISOBIT_ENGINE"]:
        found["answers"] = answers(engine)
    counted = {name: value - before[name] for name, value in isobit.stats().items()}
    if bool(counted["launches"]) != bool(os.environ["ISOBIT_ENGINE"]):
        raise SystemExit(f"isobit made {counted['launches']} launches: is its wheel installed?")
    if os.environ["ISOBIT_ENGINE"] == "experts" and (counted["compiles"] or counted["disk_hits"]):
        raise SystemExit(f"isobit compiled or loaded a kernel after the warm-up: {counted}")
    device = torch.cuda.get_device_properties(0)
    context = {"device": device.name, "sku": f"{harness.target()}-{device.multi_processor_count}"}
    arguments.result.write_text(json.dumps({"context": context, **found}))


def print_table(runs: dict[str, Any]) -> None:
    for cell in next(iter(runs.values()))["times"]:
        ms = {name: statistics.median(run["times"][cell]) for name, run in runs.items()}
        times = [f"{name} {each:8.2f}" for name, each in ms.items()]
        ratios = [f"{a} {ms[b] / ms[a]:.3f}x {b}" for a, b in RATIOS if a in ms and b in ms]
        print(f"{cell:<24}", "  ".join(times), "|", ", ".join(ratios))
    for name, run in runs.items():
        weights, tokens = run["weight_bytes"] / 2**30, run["cache_tokens"]
        print(f"{name}: {weights:.2f} GiB of weights, and a KV cache of {tokens:,} tokens")


def check_packed(plain: dict[str, Any], packed: dict[str, Any]) -> None:
    pairs = list(zip(plain["answers"], packed["answers"], strict=True))
    if different := sum(first != second for first, second in pairs):
        raise SystemExit(f"packing changed the answers to {different} of {len(pairs)} requests")
    if packed["weight_bytes"] >= plain["weight_bytes"]:
        raise SystemExit("the weights didn't pack")
    print(f"packed has plain isobit's tokens and log-probabilities in all {len(pairs)} requests")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write Google Benchmark JSON here")
    parser.add_argument("--fp8", action="store_true", help="FP8 weights, scaled by blocks")
    parser.add_argument("--compile", action="store_true", help="turn torch.compile on")
    parser.add_argument("--layers", type=int, default=48, help="48 need 61 GB in bf16")
    parser.add_argument("--seconds", type=float, default=4, help="how long to repeat each cell")
    parser.add_argument(
        "--contenders", nargs="+", choices=CONTENDERS, help="by default, all that take the weights"
    )
    parser.add_argument(
        "--fit-cache", action="store_true", help="let vLLM size its KV cache, or it has 4 GiB"
    )
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.result:
        run_contender(arguments)
        return
    possible = [name for name in CONTENDERS if not (arguments.fp8 and "packed" in name)]
    if not set(arguments.contenders or ()) <= set(possible):
        parser.error("FP8 weights aren't packed")

    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in arguments.contenders or possible:
            result = Path(scratch, name)
            command = [sys.executable, *sys.argv, "--result", result]
            subprocess.run(command, env=os.environ | CONTENDERS[name], check=True)
            runs[name] = json.loads(result.read_bytes())

    variant = f"vllm/{'fp8' if arguments.fp8 else 'bf16'}/layers={arguments.layers}"
    variant += "/compiled" * arguments.compile
    context = next(iter(runs.values()))["context"]
    print(f"{variant} on {context['device']}, medians in ms")
    print_table(runs)
    if arguments.json:
        context["date"] = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        rows = [
            {"name": f"serving/{variant}/{cell}/{name}", "real_time": each, "time_unit": "ms"}
            for name, run in runs.items()
            for cell, times in run["times"].items()
            for each in times
        ]
        arguments.json.write_text(json.dumps({"context": context, "benchmarks": rows}, indent=1))
    for plain, packed in (("isobit", "packed"), ("exact", "exact-packed")):
        if plain in runs and packed in runs:
            check_packed(runs[plain], runs[packed])


if __name__ == "__main__":
    main()
