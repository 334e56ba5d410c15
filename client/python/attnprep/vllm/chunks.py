"""Ends each chunk of a prefill between two pools of index keys, in GLM-5.3-Flash.

vLLM's prefill pools the keys of consecutive tokens of its batch, but its scheduler cuts a prompt
anywhere. A pool that is cut in two gets no key, or one made partly of another request's tokens.
"""

from typing import Any

from attnprep.vllm import seams


def pool_tokens(config: Any) -> int:
    """Returns how many tokens share an index key."""
    return getattr(config.model_config.hf_text_config, "index_kpool", None) or 1


class WholePools:
    def __init__(self, tokens: int) -> None:
        self._tokens = tokens

    def clip(self, stock: seams.Stock, scheduler: Any, request: Any, start: int, count: int) -> int:
        """With vLLM's `prefill_chunk_alignment`, a prompt one token past a block loses its hit."""
        end: int = start + stock(scheduler, request, start, count)
        if end < request.num_tokens:
            end -= end % self._tokens
        return max(end - start, 0)
