"""Who may depend on each layer. Dependencies point down only: see docs/architecture.md."""

ABOVE_SERVICE = [
    "//bench:__subpackages__",
    "//cli:__subpackages__",
    "//tests:__subpackages__",
]

ABOVE_RUNTIME = ABOVE_SERVICE + [
    "//client:__subpackages__",
    "//service:__subpackages__",
]

RUNTIME_AND_ABOVE = ABOVE_RUNTIME + ["//runtime:__subpackages__"]

# The folders of service/, from the top down.
_SERVICE = ["server", "rpc", "transfer", "prefixes", "sequences", "core", "cache", "durable", "keeper", "model", "scheduler"]

def above(folder):
    """Who may depend on a folder of service/."""
    return ABOVE_SERVICE + ["//service/%s:__subpackages__" % f for f in _SERVICE[:_SERVICE.index(folder)]]
