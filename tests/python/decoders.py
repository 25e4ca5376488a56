"""Small decoders with random weights, as modules and as checkpoints."""

import torch
import transformers

from isobit import edge


def small_step(group=2, layers=2, qk_norm=True):
    config = edge.DecodeStepConfig(48, layers, 2 * group, 2, 16, 72, 50, qk_norm=qk_norm)
    return with_random_norms(edge.DecodeStep(config))


def small_model(kind="qwen3", rope=(), **options):
    config = transformers.AutoConfig.for_model(
        kind,
        hidden_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        intermediate_size=72,
        vocab_size=50,
        rms_norm_eps=1e-3,
        rope_parameters={"rope_type": "default", "rope_theta": 500.0} | dict(rope),
        initializer_range=0.2,
        **options,
    )
    return with_random_norms(transformers.AutoModelForCausalLM.from_config(config))


def with_random_norms(module):
    """A norm's weights start as ones, which would hide a mix-up."""
    for weight in module.eval().requires_grad_(False).parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)
    return module


def assert_all_close(actual, expected, tolerance):
    for one, other in zip(actual, expected, strict=True):
        one, other = (torch.as_tensor(each).cpu().double() for each in (one, other))
        torch.testing.assert_close(one, other, rtol=tolerance, atol=tolerance)
