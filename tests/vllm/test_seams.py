"""Fails when vLLM changes a function that the plugin replaces.

Read what changed, and adapt the replacement. Then run this file, to write seams.json anew.
"""

import hashlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import attnprep
from attnprep.vllm import seams

DIGESTS = Path(__file__).with_name("seams.json")
TABLES = {n: v for n, v in vars(seams).items() if isinstance(v, dict) and not n.startswith("_")}
del TABLES["OVERRIDES"]


def digest(place):
    """Of a method; or of the files that call a function, and that hold it and its kernel."""
    owner, name = seams.locate(place)
    stock = getattr(owner, name)
    stock = inspect.unwrap(getattr(stock, "_stock", stock))
    parts = [stock] if inspect.isclass(owner) else [owner, inspect.getmodule(stock)]
    return _hashed(*parts)


def _hashed(*parts):
    source = "".join(map(inspect.getsource, parts))
    return hashlib.sha256(source.encode()).hexdigest()[:16]


def digests():
    places = {place for table in TABLES.values() for place in table}
    places |= {f"{base}.{name}" for base, (_, names) in seams.OVERRIDES.items() for name in names}
    found = {place: digest(place) for place in sorted(places)}
    return found | {place: _hashed(pkgutil.resolve_name(place)) for place in seams.RELIED_ON}


def test_vllms_side_is_as_it_was_read():
    assert digests() == json.loads(DIGESTS.read_text())


def test_every_override_is_listed():
    for base, (ours, names) in seams.OVERRIDES.items():
        stock, ours = pkgutil.resolve_name(base), pkgutil.resolve_name(ours)
        overridden = {
            n for n, v in vars(ours).items() if inspect.isfunction(v) and hasattr(stock, n)
        }
        assert overridden == set(names)


def test_a_missing_place_is_named():
    with pytest.raises(attnprep.FailedPreconditionError, match=r"replaces vllm\.envs:gone"):
        seams.install({"vllm.envs:gone": "x"}, None)


if __name__ == "__main__":
    import conftest  # noqa: F401

    DIGESTS.write_text(json.dumps(digests(), indent=2) + "\n")
