"""vLLM's CPU worker, with PyTorch stand-ins put in place of the compiled kernels."""

from contextlib import nullcontext

# First, since it replaces CUDA's streams and events.
from vllm.v1.worker.cpu_worker import CPUWorker
from vllm.v1.worker.gpu.warmup import warmup_kernels
from vllm.v1.worker.workspace import init_workspace_manager

from no_gpu import dense, glm53, kernels, v41, watch


class NoGpuWorker(CPUWorker):
    def __init__(self, vllm_config, *args, **kwargs):
        kernels.install()
        dense.install()
        watch.install()
        own = {"deepseek_v41": v41, "glm5_next": glm53}
        if family := own.get(vllm_config.model_config.hf_config.model_type):
            family.install()
        super().__init__(vllm_config, *args, **kwargs)

    def _maybe_get_memory_pool_context(self, *args, **kwargs):
        return nullcontext()

    def init_device(self):
        super().init_device()
        init_workspace_manager(self.device)

    def compile_or_warm_up_model(self):
        watch.drafts(self.get_draft_model())
        # As on a GPU, where it writes real pages.
        warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)
        return super().compile_or_warm_up_model()
