"""Lets vLLM's whole engine run on the CPU, with the model runner and the sampler of its GPU path.

Triton's interpreter runs their kernels. The stand-ins are the platform, the worker's first steps,
and the choice among GPU kernels for the layers. Import this before anything else of vLLM.
"""

import contextlib
import gc
import os
import types

os.environ |= {
    "CUDA_VISIBLE_DEVICES": "",  # vLLM then keeps Triton, although it finds no driver.
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "TORCHDYNAMO_DISABLE": "1",
    "TRITON_INTERPRET": "1",
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
}

import torch
import vllm.platforms
from triton.runtime import interpreter


def _patch_tensor(tensor, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 takes int() of a vector, which NumPy 2.4 refuses."""
    original(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


interpreter._patch_lang_tensor = _patch_tensor


class Host(vllm.platforms.Platform):
    _enum = vllm.platforms.PlatformEnum.UNSPECIFIED
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    supported_dtypes = (torch.bfloat16, torch.float16)
    is_pin_memory_available = staticmethod(lambda: False)
    support_hybrid_kv_cache = staticmethod(lambda: True)
    manual_seed_all = staticmethod(lambda _: None)
    get_current_memory_usage = staticmethod(lambda _=None: 0)

    @classmethod
    def check_and_update_config(cls, config):
        config.parallel_config.worker_cls = f"{__name__}.Worker"


vllm.platforms.current_platform = Host()

import vllm.v1.worker.cpu.shm  # noqa: E402 (It has vLLM's own stand-ins for streams and events.)
from vllm.distributed import destroy_model_parallel  # noqa: E402
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method  # noqa: E402
from vllm.model_executor.layers.fused_moe.experts.triton_moe import TritonExperts  # noqa: E402
from vllm.model_executor.layers.fused_moe.oracle.fp8 import Fp8MoeBackend  # noqa: E402
from vllm.model_executor.layers.fused_moe.oracle.unquantized import UnquantizedMoeBackend  # noqa: E402
from vllm.model_executor.layers.quantization import fp8, mxfp4  # noqa: E402
from vllm.model_executor.models import registry  # noqa: E402
from vllm.v1.engine import core  # noqa: E402
from vllm.v1.worker import gpu_worker, worker_base  # noqa: E402
from vllm.v1.worker.cpu.buffer_utils import UvaBuffer  # noqa: E402
from vllm.v1.worker.gpu.model_runner import GPUModelRunner  # noqa: E402

registry._run_in_subprocess = lambda function: function()  # Or it imports vLLM for each family.
core.cleanup_dist_env_and_memory = lambda: None  # An old engine may end while a new one runs.
UvaBuffer.__init__.__globals__["is_uva_available"] = lambda: True
unquantized_fused_moe_method.select_unquantized_moe_backend = lambda **_: (
    UnquantizedMoeBackend.TRITON,
    TritonExperts,
)
mxfp4.select_mxfp4_moe_backend = lambda _: (mxfp4.Mxfp4MoeBackend.MARLIN, TritonExperts)
fp8.select_fp8_moe_backend = lambda **_: (Fp8MoeBackend.TRITON, TritonExperts)
fp8.init_fp8_linear_kernel = lambda **_: types.SimpleNamespace(input_quant_key=lambda: None)


class Worker(gpu_worker.Worker):
    def init_device(self):
        self.device = torch.device("cpu")
        gc.freeze()  # vLLM collects several times as it starts, which is slow.
        destroy_model_parallel()  # That of the last engine.
        gpu_worker.init_worker_distributed_environment(
            self.vllm_config, self.rank, self.distributed_init_method, self.local_rank, "gloo"
        )
        self.model_runner = GPUModelRunner(self.vllm_config, self.device)

    def _maybe_get_memory_pool_context(self, tag):
        return contextlib.nullcontext()

    def determine_available_memory(self):
        self.model_runner.profile_run()
        return 1 << 18

    def compile_or_warm_up_model(self):
        return worker_base.CompilationTimes(0, 0)

    def shutdown(self):
        pass
