"""The step as a chain of shipped kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isobit import _core
from isobit._kernel import load
from isobit.edge._inputs import check_inputs, input_names

_kernel = functools.cache(load)

# Runs the shipped kernel of this name on its inputs.
_Run = Callable[..., Any]


class _Layer(NamedTuple):
    input_norm: Tensor
    qkv: Tensor
    qkv_bias: Tensor | None  # As one row.
    head_norms: tuple[Tensor, ...]  # Of q and of k, or none.
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


def _weights_of(layer: Any) -> _Layer:
    def stacked(*projections: Any) -> Tensor:
        return torch.cat([each.weight.detach() for each in projections])

    qkv = (layer.q_proj, layer.k_proj, layer.v_proj)
    return _Layer(
        layer.input_layernorm.detach(),
        stacked(*qkv),
        torch.cat([each.bias.detach() for each in qkv])[None] if layer.config.qkv_bias else None,
        tuple(each.detach() for each in (layer.q_norm, layer.k_norm) if each is not None),
        layer.o_proj.weight.detach(),
        layer.post_attention_layernorm.detach(),
        stacked(layer.gate_proj, layer.up_proj),
        layer.down_proj.weight.detach(),
    )


class JittedStep:
    """What `DecodeStep.jit()` returns. It is called as the module is, and launches only isobit's
    kernels, on the device of the weights."""

    def __init__(self, module: Any) -> None:
        self.config = module.config
        self._layers = [_weights_of(layer) for layer in module.layers]
        self._norm = module.norm.detach()
        self._head = module.lm_head.weight.detach()
        # PyTorch would round it in the thread's floating-point mode.
        eps = _core.f32_bits(self.config.rms_norm_eps)
        self._eps = self._head.new_tensor(eps, dtype=torch.int32).view(torch.float32)

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor, *caches: Tensor
    ) -> tuple[Tensor, ...]:
        return self._step(lambda name, *inputs: _kernel(name)(*inputs), x, cos, sin, mask, *caches)

    def reference(self, *inputs: Tensor, target: str = "") -> tuple[Tensor, ...]:
        """The bits that a call must give, from the CPU interpreter.

        The projections round as on `target`, such as "sm_90a"; by default, as on the device.
        """
        return self._step(
            lambda name, *tensors: _kernel(name).reference(*tensors, target=target), *inputs
        )

    def _step(self, run: _Run, *inputs: Tensor) -> tuple[Tensor, ...]:
        self._check(inputs)
        x, cos, sin, mask = (each.detach().view(1, -1) for each in inputs[:4])
        new: list[Tensor] = []
        for layer, *caches in zip(self._layers, inputs[4::2], inputs[5::2], strict=True):
            q, k, v = self._project(run, layer, x, cos, sin)
            attended = run("decode_attention", q, k, v, *caches, mask)
            x = run("gemm_add", attended.view(1, -1), layer.output, x)
            normed = run("rms_norm", x, layer.mlp_norm, self._eps)
            x = run("swiglu_mlp", normed, layer.gate_up, layer.down, x)
            new += (k.unsqueeze(2), v.unsqueeze(2))
        return (run("gemm", run("rms_norm", x, self._norm, self._eps), self._head), *new)

    def _project(
        self, run: _Run, layer: _Layer, x: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        heads, kv_heads = self.config.num_attention_heads, self.config.num_key_value_heads
        normed = run("rms_norm", x, layer.input_norm, self._eps)
        if layer.qkv_bias is None:
            qkv = run("gemm", normed, layer.qkv)
        else:
            qkv = run("gemm_add", normed, layer.qkv, layer.qkv_bias)
        q, k, v = qkv.view(1, -1, self.config.head_dim).split((heads, kv_heads, kv_heads), 1)
        if layer.head_norms:
            return (*run("qk_norm_rope", q, k, cos, sin, *layer.head_norms, self._eps), v)
        return (*run("rope", q, k, cos, sin), v)

    def _check(self, inputs: Sequence[Tensor]) -> None:
        check_inputs(self.config, inputs)
        dtype, device = self._head.dtype, self._head.device
        for name, tensor in zip(input_names(self.config), inputs, strict=True):
            if tensor.device != device:
                raise ValueError(f"{name} is on {tensor.device}, but the weights are on {device}")
            if tensor.dtype != dtype and name not in ("cos", "sin", "mask"):
                raise ValueError(f"{name} is {tensor.dtype}, but the weights are {dtype}")
