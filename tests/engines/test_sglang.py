"""SGLang's own layer classes, through the plugin, on the CPU.

The stand-ins are the model runner's loading, which needs a GPU, DeepEP, and the other ranks.
The layers take the path that they take on a GPU.
"""

import contextlib
import types

import pytest
import torch
from layer_cases import (
    EXPERTS,
    HIDDEN,
    MOST_TOKENS,
    TOP_K,
    WIDTH,
    LowLatency,
    as_sent,
    assert_near,
    binaries,
    exact_layer,
    fill,
    grouped_routing,
    inputs,
    installed_and_on,
    randn,
    softmax_routing,
    weights,
)
from sglang.srt.layers.moe.ep_moe.layer import DeepEPMoE
from sglang.srt.layers.moe.fused_moe_triton.layer import FusedMoE
from sglang.srt.layers.moe.token_dispatcher import deepep
from sglang.srt.layers.moe.topk import TopK, TopKOutputFormat
from sglang.srt.layers.moe.utils import MoeA2ABackend, MoeRunnerBackend
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod
from sglang.srt.model_executor.model_runner import ModelRunner
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_flags, get_parallel, get_server_args

import isobit


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    settings = {"max_prefill_tokens": MOST_TOKENS, "chunked_prefill_size": MOST_TOKENS}
    with (
        pytest.MonkeyPatch.context() as patch,
        get_context().override_server_args(**settings),
        torch.no_grad(),
    ):
        patch.setattr(ModelRunner, "load_model", lambda _: None)
        for each in (TopK, UnquantizedFusedMoEMethod):
            patch.setattr(each, "forward", each.forward_cuda)
        with installed_and_on():
            load_plugins()
        yield


@contextlib.contextmanager
def rank_of(size, rank, by_experts=False):
    group = types.SimpleNamespace(world_size=size, rank_in_group=rank)
    divided, whole = ("moe_ep", "moe_tp") if by_experts else ("moe_tp", "moe_ep")
    places = {f"{whole}_size": 1, f"{whole}_rank": 0, "tp_group": group}
    for name in ("tp", "attn_tp", divided):
        places |= {f"{name}_size": size, f"{name}_rank": rank}
    with get_parallel().override(**places):
        yield


@pytest.fixture(autouse=True)
def _alone():
    with rank_of(1, 0):
        yield


class Layer(torch.nn.Module):
    def __init__(self, router=None, top_k=TOP_K, params_dtype=torch.bfloat16, **options):
        super().__init__()
        standard = TopKOutputFormat.STANDARD
        self.router = TopK(top_k, layer_id=0, output_format=standard, **router or {})
        self.experts = FusedMoE(
            EXPERTS, HIDDEN, WIDTH, 0, top_k, params_dtype=params_dtype, **options
        )
        start(self)

    def load(self, w1, w2):
        """Through SGLang's loader, which takes this rank's part."""
        for index in range(EXPERTS):
            pieces = dict(zip(("w1", "w3"), w1[index].split(WIDTH), strict=False), w2=w2[index])
            for shard, piece in pieces.items():
                name = "w2_weight" if shard == "w2" else "w13_weight"
                self.experts.weight_loader(getattr(self.experts, name), piece, name, shard, index)
        return self

    def forward(self, x, logits):
        return self.experts(x, self.router(x, logits))


def start(model):
    ModelRunner.load_model(types.SimpleNamespace(model=model, server_args=get_server_args()))


def run(layer, x, logits):
    before = isobit.stats()["launches"]
    out = layer(x.clone(), logits)
    assert isobit.stats()["launches"] > before
    return out


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_layer_runs_and_compiles_nothing_after_its_first_call(dtype, capsys):
    w1, w2 = weights(dtype)
    layer = Layer(params_dtype=dtype).load(w1, w2)
    line = "isobit: replaced the router of 1 layer and the experts of 1 layer\n"
    assert line in capsys.readouterr().err
    run(layer, *inputs(1, dtype))
    loaded = binaries()
    for tokens in range(1, MOST_TOKENS + 1):
        x, logits = inputs(tokens, dtype)
        assert_near(run(layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))
    assert binaries() == loaded


ACTIVATIONS = {
    "gelu_tanh": {"activation": "gelu_tanh"},
    "limit": {"swiglu_limit": 0.5},
    "limit_after": {"gemm1_clamp_limit": 0.5},
    "minimax": {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5, "gate_up_interleaved": False},
    "relu2": {"activation": "relu2", "is_gated": False},
    "situ": {"activation": "situ", "gemm1_alpha": 1.0, "gemm1_clamp_limit": 2.0},
}


@pytest.mark.parametrize("formula", ACTIVATIONS)
def test_activations(formula):
    (x, logits), (w1, w2) = inputs(), weights(rows=WIDTH if formula == "relu2" else 2 * WIDTH)
    out = run(Layer(**ACTIVATIONS[formula]).load(w1, w2), x, logits)
    assert_near(out, exact_layer(x, w1, w2, softmax_routing(logits), formula))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_gpt_oss_biases_get_the_dtype_of_the_checkpoints(dtype):
    (x, logits), (w1, w2) = inputs(), weights()
    layer = Layer(gemm1_alpha=1.702, gemm1_clamp_limit=7.0, with_bias=True).load(w1, w2)
    stored = layer.experts.w13_weight_bias, layer.experts.w2_weight_bias
    biases = [randn(*each.shape, dtype=dtype) for each in stored]
    for each, bias in zip(stored, biases, strict=True):
        each.data = bias.float()
    start(layer)
    assert [each.dtype for each in stored] == [dtype, dtype]
    exact = exact_layer(x, w1, w2, softmax_routing(logits), "gpt_oss", biases)
    assert_near(run(layer, x, logits), exact)


@pytest.mark.parametrize("router_scales", [False, True])
def test_deepseek_scales_once(router_scales):
    (x, logits), (w1, w2), bias = inputs(), weights(), torch.nn.Parameter(torch.rand(EXPERTS))
    router = {
        "use_grouped_topk": True,
        "num_expert_group": 2,
        "topk_group": 1,
        "correction_bias": bias,
        "routed_scaling_factor": 2.5,
        "apply_routed_scaling_factor_on_output": router_scales,
    }
    layer = Layer(router, routed_scaling_factor=None if router_scales else 2.5).load(w1, w2)
    assert_near(run(layer, x, logits), exact_layer(x, w1, w2, grouped_routing(logits, bias, 2.5)))


def test_llama4_keeps_its_router_and_weighs_the_input(capsys):
    def routing(gating_output, **_):
        best, ids = gating_output.topk(1)
        return (best - 2).sigmoid(), ids.int()

    (x, logits), (w1, w2) = inputs(), weights()
    layer = Layer({"custom_routing_function": routing}, 1, apply_router_weight_on_input=True)
    assert "SGLang keeps the router of 1 layer: the model has" in capsys.readouterr().err
    exact = exact_layer(x, w1, w2, routing(logits), on_input=True)
    assert_near(run(layer.load(w1, w2), x, logits), exact)


def test_fp8():
    quantization = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    layer, (x, logits) = Layer(quant_config=quantization), inputs()
    w1, w2 = fill(layer.experts, is_fp8=True)
    exact = exact_layer(x, w1, w2, softmax_routing(logits))
    assert_near(run(layer, x, logits), exact, is_fp8=True)


@pytest.mark.parametrize("by_experts", [False, True], ids=["tensor", "expert"])
def test_ranks_add_up_to_the_whole_layer(by_experts, monkeypatch):
    monkeypatch.setattr("sglang.srt.layers.moe.token_dispatcher.standard.get_device", lambda: "cpu")

    def routing(gating_output, **_):  # SGLang's own needs a GPU.
        shares, ids = softmax_routing(gating_output)
        return shares.float(), ids.int()

    (x, logits), (w1, w2), parts = inputs(), weights(), []
    for rank in range(2):
        with rank_of(2, rank, by_experts):
            layer = Layer({"custom_routing_function": routing}).load(w1, w2)
            assert layer.experts.w2_weight.numel() == w2.numel() // 2
            parts.append(run(layer, x, logits).double())
    assert_near(sum(parts), exact_layer(x, w1, w2, softmax_routing(logits)))


@pytest.mark.parametrize("is_symmetric", [False, True])
def test_the_result_stays_in_symmetric_memory(is_symmetric, monkeypatch):
    monkeypatch.setattr("isobit.engines.sglang.is_symmetric_memory_enabled", lambda: is_symmetric)
    (x, logits), (w1, w2) = inputs(), weights()
    exact = exact_layer(x, w1, w2, softmax_routing(logits))
    out = Layer().load(w1, w2)(x, logits)
    assert_near(out, exact)
    assert (out.data_ptr() == x.data_ptr()) == is_symmetric


@pytest.mark.parametrize("keeps_weights", [False, True])
def test_results_that_are_not_combined(keeps_weights):
    (x, logits), (w1, w2) = inputs(), weights()
    layer = Layer(no_combine=True, inplace=False, routed_scaling_factor=2.5).load(w1, w2)
    layer.experts.moe_runner_config.no_combine_keep_router_weight = keeps_weights
    start(layer)
    out, (shares, ids) = run(layer, x, logits), softmax_routing(logits)
    for slot in range(TOP_K):
        routing = shares[:, slot, None] ** keeps_weights, ids[:, slot, None]
        assert_near(out[:, slot], exact_layer(x, w1, w2, routing))


class Exchange(LowLatency):
    """In the place of SGLang's dispatcher, with its formats."""

    def __init__(self, rank, is_batched, is_fp8):
        super().__init__(rank)
        self.is_batched, self.is_fp8 = is_batched, is_fp8

    def dispatch(self, hidden_states, topk_output):
        shares, ids = topk_output
        if self.is_batched:
            rows, scale, counts = super().dispatch(hidden_states, ids, self.is_fp8)
            return deepep.DeepEPLLDispatchOutput(rows, scale, ids, shares, counts, 1)
        local = torch.where(torch.isin(ids, self.experts), ids - self.experts[0], -1)
        rows = as_sent(hidden_states, self.is_fp8)
        return deepep.DeepEPNormalDispatchOutput(*rows, local, shares, [])

    def combine(self, combine_input):
        assert isinstance(combine_input, deepep.DeepEPLLCombineInput) == self.is_batched
        return super().combine(*combine_input) if self.is_batched else combine_input.hidden_states

    def set_quant_config(self, _):
        pass


@pytest.mark.parametrize("is_fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("is_batched", [False, True], ids=["normal", "low_latency"])
def test_ranks_add_up_through_deepep(is_batched, is_fp8, monkeypatch):
    monkeypatch.setattr(get_flags().moe, "a2a_backend", MoeA2ABackend.DEEPEP)
    monkeypatch.setattr(get_flags().moe, "runner_backend", MoeRunnerBackend.DEEP_GEMM)
    monkeypatch.setattr("sglang.srt.layers.deep_gemm_wrapper.ENABLE_JIT_DEEPGEMM", True)
    quantization = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    options = {"params_dtype": torch.bfloat16, "quant_config": quantization if is_fp8 else None}
    (x, logits), parts, held = inputs(), [], []
    shares, ids = softmax_routing(logits)
    for rank in range(2):
        exchange = Exchange(rank, is_batched, is_fp8)
        maker = f"{FusedMoE.__module__}.create_moe_dispatcher"
        monkeypatch.setattr(maker, lambda *_, exchange=exchange, **__: exchange)
        with rank_of(2, rank, by_experts=True):
            experts = DeepEPMoE(EXPERTS, TOP_K, HIDDEN, WIDTH, 0, **options)
            start(experts)
            held.append(fill(experts, is_fp8))
            parts.append(run(experts, x, (shares.float(), ids)).double())
    w1, w2 = map(torch.cat, zip(*held, strict=True))
    assert_near(sum(parts), exact_layer(x, w1, w2, (shares, ids)), is_fp8)


def test_weights_may_be_overwritten_or_moved():
    layer, (x, logits) = Layer().load(*weights()), inputs()
    run(layer, x, logits)
    w1, w2 = weights()
    layer.load(w1, w2)
    assert_near(run(layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))
    layer.experts.w2_weight.data = -w2
    assert_near(run(layer, x, logits), exact_layer(x, w1, -w2, softmax_routing(logits)))


def test_experts_that_isobit_lacks_stay_with_the_engine(capsys):
    layer = Layer(activation="silu_rounded")
    assert "SGLang keeps the experts of 1 layer: " in capsys.readouterr().err
    assert layer.experts.quant_method.runner.fused_func.__module__.startswith("sglang.")


def test_torch_compile_gives_the_same_bits():
    layer, (x, logits) = Layer().load(*weights()), inputs()
    compiled = torch.compile(layer, backend="aot_eager")
    assert torch.equal(run(compiled, x, logits), run(layer, x, logits))
