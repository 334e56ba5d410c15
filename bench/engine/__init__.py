"""Serves models with vLLM, stock and through attnprep. `python -m bench.engine` compares them."""
