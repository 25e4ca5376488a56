"""Counts the requests whose log-probabilities change with the way in which vLLM serves them.

The same seeded requests go through an engine for each case, all at once and each in a process of
its own. The status is 1 if any request differs from the first case, or if a case didn't happen.
"""

import argparse
import concurrent.futures
import importlib.util
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

LONGEST, NEW, PREFIX = 640, 16, 48
EAGER = {"enforce_eager": True}
CASES: dict[str, dict[str, Any]] = {
    "one batch": EAGER,
    "CUDA graphs": {},
    "batches of 1": {"max_num_seqs": 1},
    "batches of 7": {"max_num_seqs": 7},
    "chunked prefill": {"max_num_batched_tokens": 100, "max_num_seqs": 64, **EAGER},
    "prefix caching": {"enable_prefix_caching": True, **EAGER},
    "preemption": {"num_gpu_blocks_override": LONGEST // 16 * 6, "block_size": 16, **EAGER},
}


def prompts_of(count: int, vocabulary: int) -> list[list[int]]:
    """Some share a prefix. Each tenth is long, and the rest are short enough to replay soon."""
    numbers = random.Random(0)
    prefixes = [numbers.choices(range(vocabulary), k=size) for size in (0, 0, PREFIX, PREFIX)]
    most = [LONGEST - NEW - PREFIX if index % 10 == 9 else 32 for index in range(count)]
    return [
        numbers.choice(prefixes) + numbers.choices(range(vocabulary), k=numbers.randint(1, size))
        for size in most
    ]


def serve(arguments: argparse.Namespace, case: str) -> dict[str, Any]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    from isobit.exact.records import from_vllm

    options = {"enable_prefix_caching": False, "max_num_seqs": 256} | CASES[case]
    sizes = [size for size in (1, 4, 16, 64, 256) if size < options["max_num_seqs"]]
    engine = LLM(
        arguments.model,
        skip_tokenizer_init=True,
        disable_log_stats=False,
        max_model_len=LONGEST,
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=arguments.cache_mib << 20,
        compilation_config={"cudagraph_capture_sizes": [*sizes, options["max_num_seqs"]]},
        **options,
    )
    vocabulary = engine.llm_engine.model_config.get_vocab_size()
    prompts = [{"prompt_token_ids": each} for each in prompts_of(arguments.requests, vocabulary)]
    # A request for the prompt's log-probabilities would bypass the prefix cache.
    scored = {"logprobs": 0, "prompt_logprobs": None if case == "prefix caching" else 0}
    settings = [
        SamplingParams(
            temperature=(0, 0.7, 1.0)[seed % 3],
            top_p=(1.0, 0.9)[seed % 2],
            seed=seed,
            max_tokens=NEW,
            ignore_eos=True,
            **scored,
        )
        for seed in range(len(prompts))
    ]
    if case == "prefix caching":  # Half of the prompts are then cached, and prefixes of the rest.
        engine.generate(prompts[::2], settings[::2], use_tqdm=False)
    outputs = engine.generate(prompts, settings, use_tqdm=False)
    metrics = {each.name: each for each in engine.get_metrics()}
    return {
        "records": [from_vllm(each)[0] for each in outputs],
        "preemption": metrics["vllm:num_preemptions"].value,
        "prefix caching": sum(bool(each.num_cached_tokens) for each in outputs),
    }


def run(case: str, folder: Path, is_stock: bool) -> dict[str, Any]:
    result = folder / case
    command = [sys.executable, __file__, *sys.argv[1:], "--case", case, str(result)]
    environment = os.environ | {"ISOBIT_ENGINE": "" if is_stock else "exact"}
    done = subprocess.run(
        command, env=environment, capture_output=True, text=True, errors="replace"
    )
    if not result.exists():
        raise RuntimeError("\n".join((done.stdout + done.stderr).splitlines()[-20:]))
    if not is_stock and "isobit: all " not in done.stderr:
        raise RuntimeError("vLLM didn't load isobit's plugin; install the wheel beside it")
    return dict(json.loads(result.read_bytes()))


def differs(line: str, first: str) -> bool:
    record, expected = json.loads(line), json.loads(first)
    return any(value != expected[key] for key, value in record.items() if key != "id")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, or a name on the Hugging Face Hub")
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--records", type=Path, help="a new file, for `isobit replay`")
    parser.add_argument("--stock", action="store_true", help="without ISOBIT_ENGINE=exact")
    parser.add_argument("--jobs", type=int, default=len(CASES), help="the engines at one time")
    parser.add_argument("--cache-mib", type=int, default=2048, help="of each engine")
    parser.add_argument("--case", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if min(arguments.requests, arguments.jobs, arguments.cache_mib) < 1:
        parser.error("--requests, --jobs and --cache-mib must be positive")
    if arguments.case:
        case, result = arguments.case
        Path(result).write_text(json.dumps(serve(arguments, case)))
        return
    if arguments.records and (arguments.records.exists() or not arguments.records.parent.is_dir()):
        parser.error(f"{arguments.records} exists, or its folder doesn't")
    if not importlib.util.find_spec("vllm"):
        sys.exit("vLLM is not installed")
    from isobit.exact.records import HEADER

    is_fine, first = True, None
    with (
        tempfile.TemporaryDirectory() as folder,
        concurrent.futures.ThreadPoolExecutor(arguments.jobs) as pool,
    ):
        runs = {case: pool.submit(run, case, Path(folder), arguments.stock) for case in CASES}
        for case, future in runs.items():
            if error := future.exception():
                print(f"{case:<16} failed:\n{error}", flush=True)
                is_fine = False
                continue
            result = future.result()
            if first is None:
                first = result["records"]
                print(f"{case:<16} is what the others are compared with", flush=True)
                if arguments.records:
                    arguments.records.write_text("\n".join([HEADER, *first, ""]))
                continue
            count = sum(map(differs, result["records"], first))
            happened = f"; it happened {result[case]} times" if case in result else ""
            print(f"{case:<16} {count} of {len(first)} requests differ{happened}", flush=True)
            is_fine &= count == 0 and result.get(case, 1) > 0
    sys.exit(not is_fine)


if __name__ == "__main__":
    main()
