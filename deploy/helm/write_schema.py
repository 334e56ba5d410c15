"""Makes the chart's values.schema.json, which refuses an unknown key at every level.

The fields of Kubernetes' own types come from an API server, and the flags from `attnprep serve`.
`UPDATE_SCHEMA=1 ./dev test-deploy schema` writes the file; without that variable it is compared.
"""

import json
import re
from typing import Any

Schema = dict[str, Any]

_TEXT, _SWITCH = {"type": "string"}, {"type": "boolean"}
_LABELS = {"type": "object", "additionalProperties": _TEXT}
_COUNT = {"type": "integer", "minimum": 0}


def _object(**properties: Schema) -> Schema:
    return {"type": "object", "additionalProperties": False, "properties": properties}


def _type(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _list(name: str) -> Schema:
    return {"type": "array", "items": _type(name)}


def _values(flags: list[str]) -> Schema:
    flag: dict[str, Schema] = {name: {"type": ["string", "integer", "boolean"]} for name in flags}
    flag["tcp_address"] = {"type": "string", "pattern": "^(.+:[1-9][0-9]*)?$"}
    peers, anything = _list("NetworkPolicyPeer"), {"type": "object"}
    mps = _object(
        defaultActiveThreadPercentage=_COUNT,
        defaultPinnedDeviceMemoryLimit=_type("Quantity"),
        defaultPerDevicePinnedMemoryLimit={"additionalProperties": _type("Quantity")},
        multiUser=_SWITCH,
    )
    return _object(
        **{"global": anything},  # Helm gives it to a subchart.
        image=_TEXT,
        imagePullSecrets=_list("LocalObjectReference"),
        replicas=_COUNT,
        engine=_type("Container"),
        gpu=_object(
            count={"type": "integer", "minimum": 1, "maximum": 32},
            deviceClassName={"type": "string", "minLength": 1},
            mps=_object(enabled=_SWITCH, config=mps),
        ),
        # The service checks what is in these, and names the field.
        caches={"additionalProperties": _object(model=anything, layout=anything)},
        durable=_SWITCH,
        updateStrategy={"enum": ["RollingUpdate", "OnDelete"]},
        flags=_object(**flag),
        resources=_type("ResourceRequirements"),
        startupSeconds={"type": "integer", "minimum": 2},
        stopSeconds=_object(engine=_COUNT, drain=_COUNT, snapshot=_COUNT),
        terminationGracePeriodSeconds={"type": ["integer", "null"], "minimum": 0},
        snapshots=_object(enabled=_SWITCH, size=_type("Quantity"), storageClassName=_TEXT),
        shmSize=_type("Quantity"),
        podSecurityContext=_type("PodSecurityContext"),
        volumes=_list("Volume"),
        volumeMounts=_list("VolumeMount"),
        podAnnotations=_LABELS,
        serviceAccountName=_TEXT,
        priorityClassName=_TEXT,
        runtimeClassName=_TEXT,
        affinity=_type("Affinity"),
        nodeSelector=_LABELS,
        tolerations=_list("Toleration"),
        service=_object(
            type={"enum": ["ClusterIP", "NodePort", "LoadBalancer"]}, annotations=_LABELS
        ),
        disruptionBudget=_object(enabled=_SWITCH, maxUnavailable=_type("IntOrString")),
        networkPolicy=_object(enabled=_SWITCH, engineFrom=peers, metricsFrom=peers, tcpFrom=peers),
        monitoring=_object(
            host=_TEXT,
            port={"type": "integer", "minimum": 1, "maximum": 65535},
            podMonitor=_SWITCH,
            alerts=_SWITCH,
            dashboard=_SWITCH,
            labels=_LABELS,
        ),
    )


def _bare(schema: Schema) -> Schema:
    """Keeps only the names and types of an OpenAPI schema."""
    if "allOf" in schema:
        return _bare(schema["allOf"][0])
    if "$ref" in schema:
        return _type(schema["$ref"].rsplit(".", 1)[1])
    if "properties" in schema:
        return _object(**{name: _bare(field) for name, field in schema["properties"].items()})
    if "oneOf" in schema:
        return {"type": [choice["type"] for choice in schema["oneOf"]]}
    within: Schema = {
        key: _bare(schema[key]) for key in ("items", "additionalProperties") if key in schema
    }
    return {"type": schema["type"], **within}


def text(open_api: dict[str, Schema], serve_help: str) -> str:
    """`open_api` has Kubernetes' schemas by their full names. Each value and type gets a line."""
    values = _values(sorted(set(re.findall(r"^ *--(\w+)=", serve_help, re.MULTILINE))))
    known = {name.rsplit(".", 1)[1]: schema for name, schema in open_api.items()}
    types: dict[str, Schema] = {}
    while needed := set(re.findall(r"definitions/(\w+)", json.dumps([values, types]))) - set(types):
        types |= {name: _bare(known[name]) for name in needed}

    def lines(named: dict[str, Schema]) -> str:
        pairs = (f'  "{n}": {json.dumps(s, separators=(",", ":"))}' for n, s in named.items())
        return "{\n" + ",\n".join(pairs) + "\n}"

    return (
        '{"$schema": "http://json-schema.org/draft-07/schema#",\n'
        '"$comment": "Made by deploy/helm/write_schema.py.",\n'
        '"type": "object", "additionalProperties": false, '
        f'"properties": {lines(values["properties"])},\n'
        f'"definitions": {lines(dict(sorted(types.items())))}}}\n'
    )
