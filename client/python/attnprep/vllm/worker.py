"""vLLM's worker, with the service's pages and attnprep's kernels."""

import importlib
from typing import Any

import torch

import attnprep
from attnprep import errors
from attnprep.vllm import config, seams
from attnprep.vllm.graphs import Graphs
from attnprep.vllm.pages import Pages
from attnprep.vllm.settings import Settings

_Base: Any = object  # `seams.layered` puts vLLM's class here.


class Worker(_Base):  # type: ignore[misc]
    def init_device(self) -> None:
        self._settings = Settings.of(self.vllm_config.additional_config) or Settings()
        name = config.FAMILIES[self.model_config.architecture].module
        self._family: Any = name and importlib.import_module(f"attnprep.vllm.{name}").Kernels
        device = torch.device(self.device_config.device_type)
        if device.type == "cuda":
            device = torch.device("cuda", self.local_rank)
            torch.cuda.set_device(device)
        self._pages = Pages(self.vllm_config, self._settings, self.rank, device)
        if self._settings.kernels == "plan" and not self._pages.client.server.device.mps:
            raise errors.FailedPreconditionError(
                "attnprep cannot serve with attnprep.kernels=plan unless the service runs under MPS"
            )
        with seams.install(seams.MEMORY, self._pages):
            super().init_device()

    def determine_available_memory(self) -> int:
        if self._family is not None:
            config.check_layers(self.compilation_config.static_forward_context)
        return self._pages.budget(super().determine_available_memory())

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        if self.cache_config.enable_prefix_caching:
            config.check_plan(kv_cache_config)
        family, layers = self._family, self.compilation_config.static_forward_context
        models = [
            model for model in (self.get_model(), self.get_draft_model()) if model is not None
        ]
        encoding = family and (lambda name, format: family.encoding(layers[name], format))
        plan = self._pages.prepare(kv_cache_config, models, encoding)
        # Only now: vLLM's estimate of its graphs' memory runs on a small cache of its own.
        with seams.install(seams.ALLOCATION, self._pages):
            super().initialize_from_config(plan)
        self.cache_config.num_gpu_blocks = kv_cache_config.num_blocks
        if family is None:
            return

        in_process = attnprep.InProcess(self._pages.cache)
        launch = in_process.launch
        if self._settings.kernels == "plan":
            graphs = Graphs(self._pages.cache, launch, models)
            seams.install(seams.PLANS, graphs)
            launch = graphs.launch
        kernels = family(self.vllm_config, self._pages, models, launch, in_process.bind)
        seams.install(family.SEAMS, kernels)

    def compile_or_warm_up_model(self) -> Any:
        with seams.install(seams.WARM_UP, self._pages):
            times = super().compile_or_warm_up_model()
        self._pages.warming_up = False
        return times

    def execute_model(self, scheduler_output: Any) -> Any:
        # The scheduler takes any step's output as proof that the drafts before it are written.
        drafts = self.speculative_config is not None and self.device.type == "cuda"
        if drafts and scheduler_output.total_num_scheduled_tokens == 0:
            torch.cuda.synchronize()
        return super().execute_model(scheduler_output)

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        raise errors.FailedPreconditionError(
            "attnprep keeps prefixes for the weights that vLLM started with; restart it instead"
        )


def __getattr__(name: str) -> type:
    return seams.layered(Worker, name)
