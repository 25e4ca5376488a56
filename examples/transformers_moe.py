"""Generates tokens with a mixture-of-experts model in transformers, its experts run by isobit.

Pass a Qwen3-MoE or Mixtral checkpoint, by folder or hub name. With none, the model is a small one
with random weights.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3MoeConfig

import isobit.transformers  # Registers experts_implementation="isobit".

device = "cuda" if torch.cuda.is_available() else "cpu"
options = {"experts_implementation": "isobit", "dtype": torch.bfloat16}

if len(sys.argv) > 1:
    model = AutoModelForCausalLM.from_pretrained(sys.argv[1], **options).to(device)
    tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
    prompt = tokenizer("A kernel is exact when", return_tensors="pt").to(device)
    print(tokenizer.decode(model.generate(**prompt, max_new_tokens=32)[0]))
else:
    config = Qwen3MoeConfig(
        vocab_size=256, hidden_size=256, num_hidden_layers=2, num_experts=8, num_experts_per_tok=2
    )
    model = AutoModelForCausalLM.from_config(config, **options).to(device).eval()
    print(model.generate(torch.tensor([[1, 2, 3]], device=device), max_new_tokens=8)[0].tolist())

print(f"isobit launched {isobit.stats()['launches']} kernels")
