"""Times whole steps of a serving engine, stock and with ISOBIT_ENGINE=experts.

The model has Qwen3-30B-A3B's shape and random normal weights, and each contender runs in a process
of its own. A decode step is the time of 36 new tokens less that of 4, over 32, after prompts of 32.
"""

import argparse
import datetime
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

# Takes prompts, and the number of tokens to add to each.
Generate = Callable[[list[list[int]], int], object]


def fill(model: Any) -> None:
    """An engine's dummy weights are so small that all tokens would choose the same experts."""
    import torch

    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.dtype == torch.float8_e4m3fn:
            weight.data.copy_(torch.randn_like(weight, dtype=torch.bfloat16))
        elif "weight_scale" in name:
            weight.data.fill_(DEVIATION)
        elif weight.dim() > 1:
            weight.data.normal_(0, DEVIATION)
        else:
            weight.data.fill_(1)


def start_vllm(model: str, is_compiled: bool) -> Generate:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    compilation = {"cudagraph_capture_sizes": list(BATCHES)}
    if not is_compiled:
        compilation |= {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    engine = LLM(
        model,
        load_format="dummy",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=2 * PREFILL[1],
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=PREFILL[0] * PREFILL[1],
        gpu_memory_utilization=0.8,
        kv_cache_memory_bytes=4 << 30,
        compilation_config=compilation,
    )
    engine.apply_model(fill)
    return lambda prompts, tokens: engine.generate(
        [{"prompt_token_ids": prompt} for prompt in prompts],
        SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False),
        use_tqdm=False,
    )


def repeat(cell: Callable[[], float], seconds: float) -> list[float]:
    cell()
    times, end = [], time.perf_counter() + seconds
    while len(times) < 3 or time.perf_counter() < end:
        times.append(cell())
    return times


def measure(generate: Generate, seconds: float) -> dict[str, list[float]]:
    """Each cell's times, in milliseconds."""
    numbers = random.Random(0)

    def prompts(count: int, length: int) -> list[list[int]]:
        return [numbers.choices(range(MODEL["vocab_size"]), k=length) for _ in range(count)]

    def milliseconds(batch: list[list[int]], tokens: int) -> float:
        start = time.perf_counter()
        generate(batch, tokens)
        return 1e3 * (time.perf_counter() - start)

    def step(batch: list[list[int]]) -> float:
        return (milliseconds(batch, MANY) - milliseconds(batch, FEW)) / (MANY - FEW)

    cells = {f"decode/batch={n}": lambda n=n: step(prompts(n, PROMPT)) for n in BATCHES}
    cells["prefill/tokens={}x{}".format(*PREFILL)] = lambda: milliseconds(prompts(*PREFILL), 1)
    return {name: repeat(cell, seconds) for name, cell in cells.items()}


def run_contender(arguments: argparse.Namespace) -> None:
    import torch

    import isobit

    # The model's path is part of the key of vLLM's compile cache, so it is the same in each run.
    os.chdir(arguments.contender.parent)
    config = MODEL | {"num_hidden_layers": arguments.layers}
    config |= {"quantization_config": FP8} if arguments.fp8 else {}
    Path("model").mkdir(exist_ok=True)
    Path("model/config.json").write_text(json.dumps(config))
    generate = start_vllm("model", arguments.compile)
    before = isobit.stats()
    times = measure(generate, arguments.seconds)
    counted = {name: value - before[name] for name, value in isobit.stats().items()}
    if bool(counted["launches"]) != bool(os.environ["ISOBIT_ENGINE"]):
        raise SystemExit(f"isobit made {counted['launches']} launches: is its wheel installed?")
    if counted["compiles"] or counted["disk_hits"]:
        raise SystemExit(f"isobit compiled or loaded a kernel after the warm-up: {counted}")
    device = torch.cuda.get_device_properties(0)
    sku = f"sm_{device.major}{device.minor}{'a' * (device.major >= 9)}"
    context = {"device": device.name, "sku": f"{sku}-{device.multi_processor_count}"}
    arguments.contender.write_text(json.dumps({"context": context, "times": times}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, help="write Google Benchmark JSON here")
    parser.add_argument("--fp8", action="store_true", help="FP8 weights, scaled by blocks")
    parser.add_argument("--compile", action="store_true", help="turn torch.compile on")
    parser.add_argument("--layers", type=int, default=48, help="48 need 61 GB in bf16")
    parser.add_argument("--seconds", type=float, default=4, help="how long to repeat each cell")
    parser.add_argument("--contender", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        run_contender(arguments)
        return

    runs = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, setting in (("stock", ""), ("isobit", "experts")):
            result = Path(scratch, name)
            command = [sys.executable, *sys.argv, "--contender", result]
            subprocess.run(command, env=os.environ | {"ISOBIT_ENGINE": setting}, check=True)
            runs[name] = json.loads(result.read_bytes())

    variant = f"vllm/{'fp8' if arguments.fp8 else 'bf16'}/layers={arguments.layers}"
    variant += "/compiled" * arguments.compile
    context = runs["isobit"]["context"]
    print(f"{variant} on {context['device']}, medians in ms")
    for cell in runs["stock"]["times"]:
        stock, ours = (statistics.median(run["times"][cell]) for run in runs.values())
        print(f"{cell:<24} stock {stock:8.2f}  isobit {ours:8.2f}  {stock / ours:.3f}x")
    if arguments.json:
        context["date"] = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        rows = [
            {"name": f"serving/{variant}/{cell}/{name}", "real_time": each, "time_unit": "ms"}
            for name, run in runs.items()
            for cell, times in run["times"].items()
            for each in times
        ]
        arguments.json.write_text(json.dumps({"context": context, "benchmarks": rows}, indent=1))


if __name__ == "__main__":
    main()
