"""Stand-ins for GLM-5.3-Flash. The copies and checkpoints of its recurrent state stay vLLM's."""

import itertools

import torch
import torch.nn.functional as F

from no_gpu import kernels


def convolve(x, weight, bias, conv_states, has_initial_state, cache_indices, query_start_loc, **_):
    out, spans = torch.empty_like(x), itertools.pairwise(query_start_loc.tolist())
    for (a, b), page, goes_on in zip(spans, cache_indices, has_initial_state, strict=True):
        history = conv_states[page] if goes_on else torch.zeros_like(conv_states[page])
        inputs = torch.cat([history, x[:, a:b]], 1)
        out[:, a:b] = F.silu(F.conv1d(inputs.float(), weight[:, None], bias, groups=len(x)))
        conv_states[page] = inputs[:, b - a :]
    return out


def delta_rule(q, k, v, raw_g, beta, A_log, g_bias, initial_state, cu_seqlens, **named):
    """Token by token. A state is [heads, values, keys]."""
    q, k, out = F.normalize(q[0].float(), dim=2), F.normalize(k[0].float(), dim=2), v.clone()
    gate = (raw_g[0] + g_bias.view(q.shape[1:])) * A_log.view(-1, 1).exp()
    decay, states = (named["lower_bound"] * gate.sigmoid()).exp(), initial_state.clone()
    for n, (start, stop) in enumerate(itertools.pairwise(cu_seqlens.tolist())):
        state = states[n]
        for t in range(start, stop):
            state *= decay[t, :, None]
            error = v[0, t] - (state * k[t, :, None]).sum(2)
            state += (beta[0, t, :, None] * error)[:, :, None] * k[t, :, None]
            out[0, t] = (state * q[t, :, None]).sum(2) * q.shape[2] ** -0.5
            offsets = named.get("checkpoint_offsets")
            if offsets is not None and offsets[n] == t + 1 - start:
                named["checkpoint_state"][n] = state
    return out, states


def decode(q, k, v, g, beta, initial_state, ssm_state_indices, out, a_log, g_bias, **named):
    pages = ssm_state_indices[: q.shape[1]].long()
    out[:], initial_state[pages] = delta_rule(
        q, k, v, g, beta.float().sigmoid(), a_log, g_bias, initial_state[pages], **named
    )
    return out, None


def install():
    from vllm import _custom_ops
    from vllm.models.glm5next.common import kda
    from vllm.models.glm5next.nvidia import sparse_indexer

    kda.causal_conv1d_fn, kda.chunk_kda_with_fused_gate = convolve, delta_rule
    kda.fused_recurrent_kda = decode
    sparse_indexer.ops = _custom_ops
    sparse_indexer.fp8_fp4_mqa_logits = kernels.mqa_logits
    sparse_indexer.fp8_fp4_paged_mqa_logits = kernels.paged_mqa_logits
