"""Tokens per second of a small Qwen3-MoE in transformers, under each experts implementation.

The model has Qwen3-30B's layers, but few of them, and random weights.
"""

import statistics
import time
from typing import Any

import harness
import torch
from transformers import AutoModelForCausalLM, Qwen3MoeConfig

import isobit.transformers

IMPLEMENTATIONS = ("eager", "grouped_mm", isobit.transformers.NAME)
_PROMPT_TOKENS = 64
_ROUNDS = 3


def make_model(layers: int) -> Any:
    config = Qwen3MoeConfig(num_hidden_layers=layers, vocab_size=32000, norm_topk_prob=True)
    with torch.device("cuda"):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def logit_errors(model: Any, prompt: torch.Tensor) -> dict[str, float]:
    """The median over tokens of the logits' relative distance from eager's.

    Rounding sends a few tokens to another expert, so the largest distance says little.
    """
    logits = {}
    for name in IMPLEMENTATIONS:
        model.set_experts_implementation(name)
        logits[name] = model(prompt).logits.float()
    eager = logits["eager"]
    return {
        name: float(((values - eager).norm(dim=-1) / eager.norm(dim=-1)).median())
        for name, values in logits.items()
    }


def tokens_per_second(model: Any, prompt: torch.Tensor, new_tokens: int) -> dict[str, float]:
    options = {"min_new_tokens": new_tokens, "max_new_tokens": new_tokens, "pad_token_id": 0}
    rates: dict[str, list[float]] = {name: [] for name in IMPLEMENTATIONS}
    for _ in range(_ROUNDS):
        for name in IMPLEMENTATIONS:
            model.set_experts_implementation(name)
            torch.cuda.synchronize()
            start = time.perf_counter()
            model.generate(prompt, attention_mask=torch.ones_like(prompt), **options)
            torch.cuda.synchronize()
            rates[name].append(len(prompt) * new_tokens / (time.perf_counter() - start))
    return {name: statistics.median(values) for name, values in rates.items()}


def main() -> None:
    parser = harness.argument_parser(__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--batch", type=int, nargs="+", default=[1, 32])
    parser.add_argument("--new-tokens", type=int, default=16)
    arguments = parser.parse_args()
    harness.start_gpu()
    torch.manual_seed(0)
    model = make_model(arguments.layers)
    results = []
    for batch in arguments.batch:
        prompt = torch.randint(model.config.vocab_size, (batch, _PROMPT_TOKENS), device="cuda")
        errors = logit_errors(model, prompt)
        if not errors[isobit.transformers.NAME] < 0.05:
            raise SystemExit(f"the logits disagree with eager's: {errors}")
        rates = tokens_per_second(model, prompt, arguments.new_tokens)
        for name, rate in rates.items():
            print(
                f"batch {batch:<3} {name:<10} {rate:7.0f} tokens/s, logits off {errors[name]:.4f}"
            )
        results.append({"batch": batch, "tokens_per_second": rates, "logit_errors": errors})
        harness.write_json(arguments.json, results)


if __name__ == "__main__":
    main()
