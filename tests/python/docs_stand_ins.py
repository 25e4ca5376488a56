"""What the manual's examples take the reader to have: a checkout, models and a scheduler."""

import shutil
from pathlib import Path

import transformers
from decoders import small_model

SMALL_WORKLOAD = '{"kernels": [{"kernel": "silu_and_mul", "set": {"F": "f16", "T": 1, "D": 64}}]}'


def _moe_model(folder):
    config = transformers.Qwen3MoeConfig(
        vocab_size=48,
        hidden_size=24,
        num_hidden_layers=1,
        num_attention_heads=6,
        num_key_value_heads=6,
        num_experts=4,
        num_experts_per_tok=2,
        moe_intermediate_size=16,
    )
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(folder)


def _scripts(folder):
    """The real ones build isobit first, and scripts/test is what runs this."""
    folder.mkdir()
    for name, text in {"run": 'exec isobit "$@"', "test": "isobit --version"}.items():
        (folder / name).write_text(f"#!/bin/sh\n{text}\n")
        (folder / name).chmod(0o755)


_MAKERS = {
    "Qwen/Qwen3-30B-A3B": _moe_model,
    "Qwen3-30B-A3B": _moe_model,
    "GLM-5": _moe_model,
    "Qwen3-0.6B": lambda folder: small_model().save_pretrained(folder),
    "scripts": _scripts,
    "workload.json": lambda path: path.write_text(SMALL_WORKLOAD),
}


def provide_stand_ins(example, checkout, monkeypatch):
    """Puts what the example names, and the page has not made, in the current folder."""
    monkeypatch.setenv("SLURM_ARRAY_TASK_ID", "1")
    for name in ("bench", "build", "examples", "tests"):
        if not Path(name).is_symlink():
            Path(name).symlink_to(checkout / name)
    if "templates/kernels/" in example and not Path("templates").exists():
        shutil.copytree(checkout / "templates/kernels", "templates/kernels")
    for name, make in _MAKERS.items():
        if name in example and not Path(name).exists():
            make(Path(name))
