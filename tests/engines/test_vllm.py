"""vLLM's own layer classes, through the plugin, on the CPU.

The stand-ins are the platform, the choice among GPU kernels, DeepEP, and the other ranks.
"""

import importlib
import subprocess
import sys
import time
import types

import pytest
import torch
import vllm.platforms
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
    fill_fp8,
    grouped_routing,
    inputs,
    installed_and_on,
    randn,
    softmax_routing,
    weights,
)

import isobit


class Host(vllm.platforms.Platform):
    _enum = vllm.platforms.PlatformEnum.UNSPECIFIED
    device_name = device_type = "cpu"


vllm.platforms.current_platform = Host()

from vllm.config import VllmConfig, set_current_vllm_config  # noqa: E402
from vllm.forward_context import get_forward_context, set_forward_context  # noqa: E402
from vllm.model_executor.layers import fused_moe  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts  # noqa: E402
from vllm.model_executor.layers.fused_moe.prepare_finalize.no_dp_ep import (  # noqa: E402
    MoEPrepareAndFinalizeNoDPEPModular,
)
from vllm.model_executor.layers.quantization.fp8 import Fp8Config  # noqa: E402
from vllm.plugins import load_general_plugins  # noqa: E402
from vllm.v1.metrics.prometheus import get_prometheus_registry  # noqa: E402
from vllm.v1.worker.workspace import current_workspace_manager, init_workspace_manager  # noqa: E402

MOE = fused_moe.__name__
IS_OLDEST = vllm.__version__.startswith("0.26")
make_layer = fused_moe.FusedMoE if IS_OLDEST else fused_moe.FusedMoEFactory


@pytest.fixture(autouse=True, scope="module")
def _plugin():
    with installed_and_on():
        load_general_plugins()
    init_workspace_manager(torch.device("cpu"))


@pytest.fixture(autouse=True)
def config(monkeypatch):
    from vllm.model_executor.layers.fused_moe.oracle import fp8, unquantized

    quantization = "vllm.model_executor.layers.quantization"
    monkeypatch.setattr(
        f"{MOE}.unquantized_fused_moe_method.select_unquantized_moe_backend",
        lambda **_: (unquantized.UnquantizedMoeBackend.TRITON, TritonExperts),
    )
    monkeypatch.setattr(
        f"{quantization}.fp8.select_fp8_moe_backend",
        lambda **_: (fp8.Fp8MoeBackend.DEEPGEMM, TritonExperts),
    )
    group = types.SimpleNamespace(world_size=1, rank_in_group=0)
    monkeypatch.setattr("vllm.distributed.parallel_state._TP", group)
    monkeypatch.setattr(f"{MOE}.runner.moe_runner.tensor_model_parallel_all_reduce", lambda x: x)
    config = VllmConfig()
    config.scheduler_config.max_num_batched_tokens = MOST_TOKENS
    with set_current_vllm_config(config), torch.no_grad():
        yield config


def build(config, **options):
    config.compilation_config.static_forward_context.clear()
    config.compilation_config.static_all_moe_layers.clear()
    defaults = {"params_dtype": torch.bfloat16, "top_k": TOP_K, "tp_size": 1, "dp_size": 1}
    sizes = {"num_experts": EXPERTS, "hidden_size": HIDDEN, "intermediate_size": WIDTH}
    return make_layer(**sizes | defaults | options, pcp_size=1, prefix="layers.0.mlp")


def finish_loading(layer):
    layer.routed_experts.quant_method.process_weights_after_loading(layer.routed_experts)


def load(layer, w1, w2):
    """Through vLLM's loader, which takes this rank's part."""
    experts = layer.routed_experts
    for index in range(EXPERTS):
        pieces = dict(zip(("w1", "w3"), w1[index].split(WIDTH), strict=False), w2=w2[index])
        for shard, piece in pieces.items():
            name = "w2_weight" if shard == "w2" else "w13_weight"
            experts.weight_loader(getattr(experts, name), piece, name, shard, index)
    finish_loading(layer)
    return layer


def run(config, layer, x, logits):
    before = isobit.stats()["launches"]
    with set_forward_context(None, config):
        out = layer(x.clone(), logits)
    assert isobit.stats()["launches"] > before
    return out


def startup_line(capsys, make):
    """What the plugin prints when vLLM's loader has made a model with `make`."""
    from vllm.model_executor.model_loader import base_loader, dummy_loader

    def load_model(make):
        config = VllmConfig()
        model = types.SimpleNamespace(dtype=torch.bfloat16, quantization=None)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(base_loader, "initialize_model", lambda **_: make())
            patch.setattr(base_loader, "process_weights_after_loading", lambda *_: None)
            patch.setattr(dummy_loader.DummyModelLoader, "load_weights", lambda *_: None)
            dummy_loader.DummyModelLoader(config.load_config).load_model(config, model)
        return [line for line in capsys.readouterr().err.splitlines() if "isobit: " in line]

    load_model(torch.nn.Module)  # This one reports the layers of earlier tests.
    (line,) = load_model(make)
    return line


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_a_layer_runs_and_compiles_nothing_after_its_first_call(config, dtype, monkeypatch):
    w1, w2 = weights(dtype)
    layer = load(build(config, params_dtype=dtype), w1, w2)
    run(config, layer, *inputs(1, dtype))
    loaded = binaries()
    monkeypatch.setattr(current_workspace_manager(), "_locked", True)
    for tokens in range(1, MOST_TOKENS + 1):
        x, logits = inputs(tokens, dtype)
        assert_near(run(config, layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))
    assert binaries() == loaded


@pytest.mark.parametrize("has_bias", [False, True])
def test_a_gate_with_no_bias_is_replaced_for_few_tokens(config, has_bias):
    from vllm.model_executor.layers.linear import ReplicatedLinear

    gate = ReplicatedLinear(HIDDEN, EXPERTS, has_bias, params_dtype=torch.bfloat16, disable_tp=True)
    for each in gate.parameters():
        each.copy_(randn(*each.shape) * HIDDEN**-0.5)
    w1, w2 = weights()
    layer = load(build(config, gate=gate), w1, w2)
    run(config, layer, *[inputs(MOST_TOKENS)[0]] * 2)
    loaded = binaries()
    for tokens in range(1, 7):
        x = inputs(tokens)[0]
        before = isobit.stats()["launches"]
        logits = gate(x)[0]
        assert (isobit.stats()["launches"] > before) == (tokens <= 4 and not has_bias)
        assert_near(logits, torch.nn.functional.linear(x, gate.weight, gate.bias).double())
        assert_near(run(config, layer, x, x), exact_layer(x, w1, w2, softmax_routing(logits)))
    assert binaries() == loaded


def test_a_layer_works_in_vllms_workspace_and_adds_no_operation_of_pytorchs(config):
    # The intermediates of a narrower layer would stay on the CPU's stack.
    layer = build(config, hidden_size=16384, intermediate_size=8)
    finish_loading(layer)
    fill(layer.routed_experts, is_fp8=False)
    x, logits = randn(MOST_TOKENS, 16384), inputs()[1]
    run(config, layer, x, logits)
    (memory,) = current_workspace_manager().get_simultaneous(((16,), torch.uint8))
    memory.fill_(0xFF)
    with set_forward_context(None, config), torch.profiler.profile() as profile:
        layer(x, logits)
    assert (memory != 0xFF).any()
    names = {each.name.removeprefix("aten::") for each in profile.events() if "aten::" in each.name}
    assert names <= {"empty", "as_strided", "slice", "view", "reshape", "to", "alias"}


NO_UP = {} if IS_OLDEST else {"ckpt_names": ("up_proj", "down_proj", None)}
ACTIVATIONS = {
    "gelu_tanh": {"activation": "gelu_tanh"},
    "limit": {"swiglu_limit": 0.5},
    "minimax": {
        "activation": "swigluoai_uninterleave",
        "swiglu_limit": 0.5,
        "swiglu_alpha": 1.5,
        "swiglu_beta": 1.0,
    },
    "limit_after": {"activation": "swiglustep", "swiglu_limit": 0.5},
    "relu2": {"activation": "relu2_no_mul", **NO_UP},
}
if not IS_OLDEST:
    CAPS = {"activation_situ_beta": 1.0, "activation_situ_linear_beta": 2.0}
    ACTIVATIONS["situ"] = {"activation": "situ", **CAPS}


@pytest.mark.parametrize("formula", ACTIVATIONS)
def test_activations(config, formula, monkeypatch):
    # For a layer with no gate, vLLM asks for a GPU.
    monkeypatch.setattr(type(vllm.platforms.current_platform), "is_cuda_alike", lambda _: True)
    (x, logits), (w1, w2) = inputs(), weights(rows=WIDTH if formula == "relu2" else 2 * WIDTH)
    out = run(config, load(build(config, **ACTIVATIONS[formula]), w1, w2), x, logits)
    assert_near(out, exact_layer(x, w1, w2, softmax_routing(logits), formula))


def test_gpt_oss_biases(config):
    (x, logits), (w1, w2) = inputs(), weights()
    layer = load(build(config, activation="swigluoai", has_bias=True), w1, w2)
    experts = layer.routed_experts
    biases = [each.copy_(randn(*each.shape)) for each in (experts.w13_bias, experts.w2_bias)]
    exact = exact_layer(x, w1, w2, softmax_routing(logits), "gpt_oss", biases)
    assert_near(run(config, layer, x, logits), exact)


def test_deepseek_router(config):
    (x, logits), (w1, w2), bias = inputs(), weights(), torch.nn.Parameter(torch.rand(EXPERTS))
    groups = {"use_grouped_topk": True, "num_expert_group": 2, "topk_group": 1}
    scores = {"scoring_func": "sigmoid", "e_score_correction_bias": bias}
    layer = load(build(config, **groups, **scores, routed_scaling_factor=2.5), w1, w2)
    exact = exact_layer(x, w1, w2, grouped_routing(logits, bias, 2.5))
    assert_near(run(config, layer, x, logits), exact)


@pytest.mark.parametrize("exchanges", [False, True])
def test_llama4_weighs_the_input_once(config, exchanges):
    def routing(gating_output, **_):
        best, ids = gating_output.topk(1)
        return (best.float() - 2).sigmoid(), ids

    (x, logits), (w1, w2) = inputs(), weights()
    options = {"apply_router_weight_on_input": True, "custom_routing_function": routing}
    layer = load(build(config, top_k=1, **options), w1, w2)
    if exchanges:  # Any other class of exchange takes vLLM's whole path, with its workspace.
        exchange = layer.routed_experts.quant_method.moe_kernel.prepare_finalize
        exchange.__class__ = type("Exchange", (type(exchange),), {})
    exact = exact_layer(x, w1, w2, routing(logits), on_input=True)
    assert_near(run(config, layer, x, logits), exact)


@pytest.mark.parametrize("blocks", [[128, 128], None], ids=["blocks", "tensors"])
def test_fp8(config, blocks, monkeypatch):
    if not blocks:  # A GPU kernel joins the scales of gate and up.
        joining = (
            "vllm.model_executor.layers.quantization.fp8.process_fp8_weight_tensor_strategy_moe"
        )
        monkeypatch.setattr(joining, lambda w, scale, *_, **__: (w, scale[:, 0].contiguous()))
    quantization = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=blocks)
    layer, (x, logits) = build(config, quant_config=quantization), inputs()
    finish_loading(layer)
    found, suffix = layer.routed_experts.get_parameter, "_scale_inv" if blocks else "_scale"
    w1, w2 = (fill_fp8(found(name), found(name + suffix)) for name in ("w13_weight", "w2_weight"))
    exact = exact_layer(x, w1, w2, softmax_routing(logits))
    assert_near(run(config, layer, x, logits), exact, is_fp8=True)


def test_fp8_by_channels_from_compressed_tensors(config, monkeypatch):
    from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend
    from vllm.model_executor.layers.quantization.compressed_tensors import compressed_tensors
    from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
        compressed_tensors_moe_w8a8_fp8 as method,
    )

    formats, choice = compressed_tensors.CompressedTensorsConfig, Fp8MoeBackend.VLLM_CUTLASS
    monkeypatch.setattr(formats, "_check_scheme_supported", lambda *_, **__: True)
    monkeypatch.setattr(method, "select_fp8_moe_backend", lambda **_: (choice, TritonExperts))
    group = {
        "targets": ["Linear"],
        "weights": {"type": "float", "strategy": "channel"},
        "input_activations": {"type": "float", "strategy": "token", "dynamic": True},
    }
    quantization = formats.from_config({"format": "float-quantized", "config_groups": {"": group}})
    layer, (x, logits) = build(config, quant_config=quantization), inputs()
    finish_loading(layer)
    found = layer.routed_experts.get_parameter
    w1, w2 = (fill_fp8(found(w), found(f"{w}_scale")) for w in ("w13_weight", "w2_weight"))
    exact = exact_layer(x, w1, w2, softmax_routing(logits))
    assert_near(run(config, layer, x, logits), exact, is_fp8=True)


@pytest.mark.parametrize("by_experts", [False, True], ids=["tensor", "expert"])
def test_ranks_add_up_to_the_whole_layer(config, by_experts, monkeypatch):
    (x, logits), (w1, w2), parts = inputs(), weights(), []
    config.parallel_config.enable_expert_parallel = by_experts
    for rank in range(2):
        monkeypatch.setattr(f"{MOE}.config.get_tensor_model_parallel_rank", lambda rank=rank: rank)
        layer = load(build(config, tp_size=2), w1, w2)
        assert layer.routed_experts.w2_weight.numel() == w2.numel() // 2
        parts.append(run(config, layer, x, logits).double())
    assert_near(sum(parts), exact_layer(x, w1, w2, softmax_routing(logits)))


class Buffer(LowLatency):
    def low_latency_dispatch(self, x, ids, *_, use_fp8, **__):
        rows, scale, counts = self.dispatch(x, ids, use_fp8)
        return (rows, scale) if use_fp8 else rows, counts, (), None, lambda: None

    def low_latency_combine(self, results, ids, shares, *_, out, **__):
        return out.copy_(self.combine(results, ids, shares)), None, lambda: None


class HighThroughput(MoEPrepareAndFinalizeNoDPEPModular):
    """vLLM's own class for it quantises with a GPU's kernel."""

    maybe_roundup_layer_hidden_size = staticmethod(lambda size, _: size)

    def __init__(self, *_, **__):
        super().__init__()

    def prepare(self, x, *rest, defer_input_quant):
        assert defer_input_quant == (rest[-1].quant_dtype is None)
        return *as_sent(x, not defer_input_quant), None, None, None


@pytest.mark.parametrize("is_fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize("mode", ["low_latency", "high_throughput"])
def test_ranks_add_up_through_deepep(config, mode, is_fp8, monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_ep", types.SimpleNamespace(Buffer=Buffer))
    module = importlib.import_module(f"{MOE}.prepare_finalize.deepep_ll")
    monkeypatch.setattr(module.DeepEPLLPrepareAndFinalize, "SUPPORTED_HIDDEN_SIZES", [HIDDEN])
    exchanges = importlib.import_module(f"{MOE}.all2all_utils")
    for name in ("DeepEPLLPrepareAndFinalize", "DEEPEP_QUANT_BLOCK_SHAPE"):
        monkeypatch.setattr(exchanges, name, getattr(module, name), raising=False)
    monkeypatch.setattr(exchanges, "DeepEPHTPrepareAndFinalize", HighThroughput, raising=False)
    config.parallel_config.enable_expert_parallel = True
    config.parallel_config.all2all_backend = f"deepep_{mode}"
    quantization = Fp8Config(is_checkpoint_fp8_serialized=True, weight_block_size=[128, 128])
    (x, logits), parts, held = inputs(), [], []
    for rank in range(2):
        group = types.SimpleNamespace(rank_in_group=rank, rank=rank, world_size=2, dp_world_size=2)
        group.get_handle = lambda _, rank=rank: Buffer(rank)
        monkeypatch.setattr("vllm.distributed.parallel_state._DP", group)
        monkeypatch.setattr(exchanges, "get_ep_all2all_manager", lambda *_, group=group: group)
        layer = build(config, dp_size=2, quant_config=quantization if is_fp8 else None)
        finish_loading(layer)
        held.append(fill(layer.routed_experts, is_fp8))
        parts.append(run(config, layer, x, logits).double())
    w1, w2 = map(torch.cat, zip(*held, strict=True))
    assert_near(sum(parts), exact_layer(x, w1, w2, softmax_routing(logits)), is_fp8)


def test_weights_may_be_overwritten_or_moved(config):
    layer, (x, logits) = load(build(config), *weights()), inputs()
    run(config, layer, x, logits)
    w1, w2 = weights()
    load(layer, w1, w2)
    assert_near(run(config, layer, x, logits), exact_layer(x, w1, w2, softmax_routing(logits)))
    layer.routed_experts.w2_weight.data = -w2
    assert_near(run(config, layer, x, logits), exact_layer(x, w1, -w2, softmax_routing(logits)))


def test_garbage_in_a_padding_row_stays_there(config):
    layer, (x, logits) = load(build(config), *weights()), inputs()
    clean = run(config, layer, x, logits)
    x[-1], logits[-1] = torch.nan, torch.nan
    assert torch.equal(run(config, layer, x, logits)[:-1], clean[:-1])


@pytest.mark.skipif(IS_OLDEST, reason="its routers don't mark padding")
def test_the_router_marks_padding(config):
    with set_forward_context(None, config):
        get_forward_context().is_padding = torch.tensor([False, False, False, True])
        _, ids = build(config).router.select_experts(*inputs())
    assert (ids < 0).tolist() == [[False] * TOP_K] * 3 + [[True] * TOP_K]


def test_torch_compile_gives_the_same_bits(config):
    layer, (x, logits) = load(build(config), *weights()), inputs()
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    assert torch.equal(run(config, compiled, x, logits), run(config, layer, x, logits))


def test_the_startup_line_says_what_stays_and_why(config, capsys):
    layers = torch.nn.ModuleList()

    def make():
        layers.append(build(config))
        layers.append(build(config, custom_routing_function=print))
        return layers.append(build(config, params_dtype=torch.float32))

    assert startup_line(capsys, make) == (
        "isobit: replaced the experts of 2 layers and the router of 2 layers; "
        "vLLM keeps the router of 1 layer: it is a CustomRoutingRouter; "
        "vLLM keeps the experts of 1 layer: the model's dtype is torch.float32"
    )
    assert layers[2].routed_experts.quant_method.experts_cls is TritonExperts


def test_another_process_sees_the_counters(tmp_path):
    """As the server's process does when it answers /metrics."""
    script = """if True:
        import time, numpy, isobit.engines._startup
        isobit.ops.silu_and_mul(numpy.ones((1, 2), "f"))
        isobit.engines._startup.Report().announce("vLLM")
        time.sleep(60)"""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
        registry = get_prometheus_registry()
        worker = subprocess.Popen([sys.executable, "-c", script])
    try:
        while not registry.get_sample_value("isobit_launches_total") and worker.poll() is None:
            time.sleep(0.2)
    finally:
        worker.kill()
    assert registry.get_sample_value("isobit_launches_total") == 1
