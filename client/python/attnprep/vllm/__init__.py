"""The plugin for vLLM. docs/engines.md is its manual, and `seams` lists all that it replaces."""


def register() -> None:
    """vLLM calls this in each of its processes. Without the option, nothing changes."""
    from attnprep.vllm import config, seams

    seams.install(seams.START, config)
