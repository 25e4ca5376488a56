"""Compares a serving engine's log-probabilities with those of transformers in float32.

Each family is a small model with random bf16 weights. It runs in the stock engine and with
ISOBIT_ENGINE=experts, each in a process of its own, and all at once.
"""

import argparse
import concurrent.futures
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

VOCABULARY, PROMPTS, LENGTH = 512, 32, 64
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 4 * LENGTH,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
GROUPS = {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 2.5, "norm_topk_prob": True}
FAMILIES = {
    "mixtral": {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2_moe": {"num_experts": 16, "moe_intermediate_size": 128},
    "qwen3_moe": {"num_experts": 16, "moe_intermediate_size": 128, "norm_topk_prob": True},
    "olmoe": {"num_experts": 16},
    "granitemoe": {"num_local_experts": 16, "attention_multiplier": 0.125},
    "ernie4_5_moe": {"moe_num_experts": 16, "moe_intermediate_size": 128, "moe_k": 4},
    "minimax_m2": {
        "num_local_experts": 16,
        "rotary_dim": 64,
        "scoring_func": "sigmoid",
        "use_routing_bias": True,
    },
    "glm4_moe": {"n_routed_experts": 16, "moe_intermediate_size": 128, **GROUPS},
    "gpt_oss": {"num_local_experts": 16, "max_position_embeddings": 131072},
}


def make_model(family: str, folder: Path) -> None:
    """Saves the model, with prompts and the float32 log-probability of each token but the first."""
    import torch
    import transformers

    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, weight in model.state_dict().items():
        weight.normal_(1 if "norm" in name else 0, SIZES["hidden_size"] ** -0.5)
    model.bfloat16().save_pretrained(folder)
    exact = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    prompts = torch.randint(3, VOCABULARY, (PROMPTS, LENGTH))
    with torch.no_grad():
        scores = exact(prompts).logits[:, :-1].log_softmax(-1).gather(2, prompts[:, 1:, None])
    (folder / "prompts").write_text(json.dumps(prompts.tolist()))
    (folder / "float32").write_text(json.dumps(scores.flatten().tolist()))


def score_with_vllm(folder: Path, prompts: list[list[int]]) -> list[float]:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"
    from vllm import LLM, SamplingParams

    engine = LLM(
        str(folder),
        skip_tokenizer_init=True,
        max_model_len=2 * LENGTH,
        max_num_batched_tokens=PROMPTS * LENGTH,
        max_num_seqs=PROMPTS,
        enforce_eager=True,
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=1 << 26,
    )
    settings = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
    results = engine.generate([{"prompt_token_ids": each} for each in prompts], settings)
    return [
        scores[token].logprob
        for prompt, result in zip(prompts, results, strict=True)
        for token, scores in zip(prompt[1:], result.prompt_logprobs[1:], strict=True)
    ]


def score_with_sglang(folder: Path, prompts: list[list[int]]) -> list[float]:
    import sglang

    engine = sglang.Engine(
        model_path=str(folder),
        skip_tokenizer_init=True,
        max_total_tokens=4 * PROMPTS * LENGTH,
        mem_fraction_static=0.95,
        attention_backend="triton",
        sampling_backend="pytorch",
        grammar_backend="none",
        cuda_graph_max_bs_decode=2,
        disable_prefill_cuda_graph=True,
        log_level="info",
    )
    try:
        results = engine.generate(
            input_ids=prompts,
            sampling_params={"max_new_tokens": 4, "temperature": 0},
            return_logprob=True,
            logprob_start_len=0,
        )
    finally:
        engine.shutdown()
    return [each[0] for one in results for each in one["meta_info"]["input_token_logprobs"][1:]]


ENGINES = {"vllm": score_with_vllm, "sglang": score_with_sglang}


def read(path: Path) -> Any:
    return json.loads(path.read_bytes())


def run_step(engine: str, step: str, folder: Path) -> None:
    if step == "float32":
        make_model(folder.name, folder)
    else:
        (folder / step).write_text(json.dumps(ENGINES[engine](folder, read(folder / "prompts"))))


def compare(engine: str, folder: Path) -> str:
    """A line of the table."""

    def run(step: str) -> str:
        command = [sys.executable, __file__, "--engine", engine, "--step", step, folder]
        environment = os.environ | {"ISOBIT_ENGINE": "experts" * (step == "isobit")}
        log = folder.parent / f"{folder.name}-{step}.log"
        with log.open("wb") as file:
            subprocess.run(command, env=environment, stdout=file, stderr=file)
        lines = log.read_text("utf-8", "replace").splitlines(keepends=True)
        if not (folder / step).exists():
            raise RuntimeError(f"{folder.name} failed in {step}:\n{''.join(lines[-10:])}")
        said = "".join(line for line in lines if "isobit: " in line)
        if step == "isobit" and not re.search("replaced [^;]*the experts of", said):
            raise RuntimeError(f"{folder.name} didn't run on isobit; is its wheel there? {said}")
        return said

    def errors(step: str) -> str:
        pairs = zip(read(folder / step), read(folder / "float32"), strict=True)
        values = [abs(ours - exact) for ours, exact in pairs]
        return f"{step} {statistics.mean(values):.5f} ({statistics.median(values):.5f})"

    run("float32")
    with concurrent.futures.ThreadPoolExecutor() as threads:
        _, said = threads.map(run, ("stock", "isobit"))
    return f"{folder.name:<13} {errors('stock')}  {errors('isobit')}  {said.strip()}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(FAMILIES), help=", ".join(FAMILIES))
    parser.add_argument("--engine", choices=ENGINES, default="vllm")
    parser.add_argument("--keep", type=Path, help="a new folder for the models and the logs")
    parser.add_argument("--step", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.step:
        run_step(arguments.engine, arguments.step, Path(*arguments.families))
        return
    if unknown := set(arguments.families) - set(FAMILIES):
        parser.error(f"no such family: {', '.join(sorted(unknown))}")
    if arguments.keep:
        arguments.keep.mkdir()
    print("mean (median) distance of a token's log-probability from float32's")
    with tempfile.TemporaryDirectory() as scratch, concurrent.futures.ThreadPoolExecutor() as pool:
        folders = [Path(arguments.keep or scratch, family) for family in arguments.families]
        rows = [pool.submit(compare, arguments.engine, folder) for folder in folders]
        for row in rows:
            print(row.exception() or row.result(), flush=True)
    sys.exit(any(row.exception() for row in rows))


if __name__ == "__main__":
    main()
