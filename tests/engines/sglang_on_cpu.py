"""Runs SGLang's scheduler and model runner on the CPU, in this process, behind their own sockets.

Triton's interpreter runs the scheduler's kernels. Import this before anything else of SGLang.
"""

import os

os.environ |= {
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "SGLANG_UNIFIED_RADIX_TREE_CORE_BACKEND": "python",  # The one in Rust needs another PyTorch.
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
}

import array
import copy
import itertools

import torch
import zmq
from sglang.srt import runtime_context
from sglang.srt.distributed import bootstrap
from sglang.srt.layers import quantization
from sglang.srt.layers.logits_processor import LogitsProcessorOutput
from sglang.srt.layers.quantization.awq import awq
from sglang.srt.layers.quantization.gptq import gptq
from sglang.srt.layers.rotary_embedding import base as rotary
from sglang.srt.managers import io_struct
from sglang.srt.managers.scheduler import Scheduler
from sglang.srt.sampling.sampling_params import SamplingParams
from sglang.srt.server_args import PortArgs, prepare_server_args
from torch.fx.experimental.proxy_tensor import make_fx

_init_parallel_runtime = bootstrap.init_parallel_runtime
bootstrap.init_parallel_runtime = lambda **given: (
    bootstrap._PARALLEL_INITIALISED or _init_parallel_runtime(**given)
)
# These two are calls of sgl_kernel.
bootstrap._bind_threads_if_cpu = bootstrap._init_cpu_threads_env = lambda **_: None
rotary._is_cpu = True  # Or else it imports a kernel from vLLM.
# SGLang offers these formats only where it finds a GPU.
torch.cuda.get_device_capability = lambda *_: (9, 0)
quantization.QUANTIZATION_METHODS["mxfp4"] = quantization.Mxfp4Config
awq.verify_marlin_supported = lambda *_, **__: None
awq.AWQMarlinConfig.is_awq_marlin_compatible = lambda config: config["quant_method"] == "awq"
gptq.GPTQMarlinConfig.is_gptq_marlin_compatible = lambda config: config["quant_method"] == "gptq"
# A context of ZeroMQ's hangs if it is collected together with its sockets.
zmq.Context.__del__ = lambda _: None
_ids = itertools.count()


def settings_for(folder, *flags):
    fixed = "--device cpu --skip-tokenizer-init --context-length 48 --max-total-tokens 128"
    fixed += " --watchdog-timeout 1e6"  # The watchdog would signal the parent of this process.
    return prepare_server_args(["--model-path", str(folder), *fixed.split(), *flags])


def request(tokens, settings, **more):
    sampling = SamplingParams(**settings)
    sampling.normalize(None)
    unused = ("input_text", "input_embeds", "mm_inputs", "token_type_ids", "token_ids_logprob")
    fields = {"return_logprob": True, "logprob_start_len": -1, "top_logprobs_num": 0}
    return io_struct.TokenizedGenerateReqInput(
        rid=str(next(_ids)),
        input_ids=array.array("q", tokens),
        sampling_params=sampling,
        stream=False,
        **dict.fromkeys(unused) | fields | more,
    )


class Server:
    """It stands where SGLang's tokenizer manager does."""

    def __init__(self, folder, *flags):
        settings = settings_for(folder, "--max-running-requests", "4", *flags)
        settings.resolve_once()
        ranks = runtime_context.SpawnRanks(world_rank=0, dp_rank=None, gpu_id=0)
        runtime_context.publish(settings, role="scheduler", ranks=ranks)
        runtime_context.get_resources().expert_location_metadata = None  # The last server's.
        ports, context = PortArgs.init_new(settings), zmq.Context.instance()
        self._requests, self._replies = context.socket(zmq.PUSH), context.socket(zmq.PULL)
        self._requests.bind(ports.scheduler_input_ipc_name)
        self._replies.bind(ports.tokenizer_ipc_name)
        self.scheduler = Scheduler(settings, ports)
        self.runner = self.scheduler.tp_worker.model_runner

    def serve(self, requests):
        """For each request, its own entry of every list in the scheduler's reply."""
        scheduler, replies = self.scheduler, {}

        def on_idle():
            Scheduler.on_idle(scheduler)
            while self._replies.poll(1):
                replies.update(_entries(io_struct.sock_recv(self._replies)))
            scheduler.gracefully_exit = len(replies) == len(requests)

        for each in requests:
            io_struct.sock_send(self._requests, each)
        scheduler.on_idle, scheduler.gracefully_exit = on_idle, False
        scheduler.run_event_loop()
        return [replies[each.rid] for each in requests]


def _entries(reply):
    if not isinstance(reply, io_struct.BatchTokenIDOutput):
        yield reply.rid, {"finished_reasons": reply.finished_reason}
        return
    lists = {name: getattr(reply, name) for name in reply.__struct_fields__}
    for index, name in enumerate(reply.rids):
        yield name, {key: x[index] for key, x in lists.items() if isinstance(x, list) and x}


class DecodeGraph:
    """Stands in for a CUDA graph. It records one step's operations on buffers, which are padded as
    SGLang pads them, and then runs those again without any of the Python that made them."""

    def __init__(self, runner, rows):
        fill = runner.attn_backend.get_cuda_graph_seq_len_fill_value()
        names = ("input_ids", "positions", "req_pool_indices", "out_cache_loc")
        self._padding = dict.fromkeys(names, 0) | {"seq_lens": fill}
        self._buffers = {name: torch.full([rows], x) for name, x in self._padding.items()}
        self._backend, self._forward, self._graph = runner.attn_backend, runner.model.forward, None
        self._backend.init_cuda_graph_state(rows, rows)
        self.replays = 0

    def _capture(self, batch):
        blank = copy.copy(batch)
        vars(blank).update(self._buffers)

        def step():
            self._backend.init_forward_metadata_in_graph(blank)
            return self._forward(blank.input_ids, blank.positions, blank).next_token_logits

        step()
        self._graph = make_fx(step)()

    def __call__(self, tokens, positions, batch):
        if not batch.forward_mode.is_decode():
            return self._forward(tokens, positions, batch)
        if self._graph is None:
            self._capture(batch)
        for name, buffer in self._buffers.items():
            buffer.fill_(self._padding[name])[: len(tokens)] = getattr(batch, name)
        self.replays += 1
        return LogitsProcessorOutput(next_token_logits=self._graph()[: len(tokens)])
