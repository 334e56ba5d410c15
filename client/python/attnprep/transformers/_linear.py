"""GLM-5.3-Flash's linear attention, with its state in the service's opaque pages."""

import math
from typing import Any

import torch


class LinearAttention:
    """A page holds, in fp32, the convolution's last inputs and then the delta rule's memory."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self._history = (module.conv_dim, module.conv_kernel_size - 1)
        self._memory = (1, module.num_heads, module.head_dim, module.head_dim)
        self._sizes = [math.prod(self._history), math.prod(self._memory)]
        self.state_bytes = -(-4 * sum(self._sizes) // 16) * 16

    def run(
        self, x: torch.Tensor, pages: torch.Tensor, page: int, slots: list[int]
    ) -> torch.Tensor:
        """Takes one request on from `page`, and saves the state after each token with a slot."""
        states = pages[:, 0, 0].view(torch.float32)[:, : sum(self._sizes)]
        state = states[page] if page >= 0 else torch.zeros_like(states[0])
        outputs, start = [], 0
        for end, slot in enumerate(slots, 1):
            if slot >= 0:
                output, state = self._advance(x[None, start:end], state)
                states[slot], start = state, end
                outputs.append(output)
        return torch.cat(outputs)

    def _advance(self, x: torch.Tensor, state: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        # Here, so that other families' users do not wait for it.
        from transformers.models.glm5_next import modeling_glm5_next

        module, tokens = self.module, x.shape[1]
        by_head = (1, tokens, module.num_heads, module.head_dim)
        history, memory = state.split(self._sizes)
        new = torch.cat([module.q_proj(x), module.k_proj(x), module.v_proj(x)], -1)
        inputs = torch.cat([history.view(1, *self._history).to(x.dtype), new.mT], -1)
        mixed = modeling_glm5_next.causal_conv1d_fn(
            inputs, module.conv1d.weight.squeeze(1), activation=module.activation
        )
        attended, memory = modeling_glm5_next.chunk_kimi_delta_attention(
            *(part.reshape(by_head) for part in mixed[..., -tokens:].mT.chunk(3, -1)),
            g=module.forget_gate(x),
            beta=module.b_proj(x).sigmoid(),
            initial_state=memory.view(self._memory),
            output_final_state=True,
            use_qk_l2norm_in_kernel=True,
        )
        gate = module.g_b_proj(module.g_a_proj(x)).view(by_head)
        output = module.o_proj(module.o_norm(attended, gate).view(tokens, -1))
        return output, torch.cat([inputs[..., tokens:].flatten().float(), memory.flatten().float()])
