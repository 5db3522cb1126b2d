"""CustomResourceDefinitions from the model. Run `scripts/crds` after changing either."""

import json
import sys
from copy import copy
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import core_schema

from dispatcher.model.base import parse_duration
from dispatcher.model.kubernetes import GROUP, KINDS, VERSION, CustomKind

Schema = dict[str, Any]

_HEADER = "# Written by scripts/crds from dispatcher/model. Do not edit.\n"
_INT_OR_STRING = {"x-kubernetes-int-or-string": True}
_DURATION = r"^([0-9]+(\.[0-9]+)?(ms|s|m|h|d))+$"
_SCALE = {
    "specReplicasPath": ".spec.replicas",
    "statusReplicasPath": ".status.replicas",
    "labelSelectorPath": ".status.selector",
}
_KEPT = (
    *("type", "description", "enum", "pattern", "required", "minimum", "maximum"),
    *("minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"),
    *_INT_OR_STRING,
)


class _Generator(GenerateJsonSchema):
    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> Schema:
        if schema["function"]["function"] is parse_duration:
            return _INT_OR_STRING | {"pattern": _DURATION, "minimum": 0}
        return super().function_before_schema(schema)


def structural_schema(model: type[BaseModel]) -> Schema:
    """The subset of OpenAPI 3.0 that Kubernetes takes: no references, and a type at every level."""
    schema = model.model_json_schema(schema_generator=_Generator)
    return _convert(schema, schema.get("$defs", {}))


def _convert(node: Schema, definitions: Schema) -> Schema:
    node = dict(node)
    if reference := node.pop("$ref", None):
        return _convert(definitions[reference.rpartition("/")[2]] | node, definitions)
    if choices := [each for each in node.pop("anyOf", ()) if each != {"type": "null"}]:
        if len(choices) == 1:
            return _convert(choices[0] | node, definitions)
        if sorted(each.get("type", "") for each in choices) != ["integer", "string"]:
            raise TypeError(f"Kubernetes can't express the union {choices}")
        node = choices[0] | choices[1] | node | _INT_OR_STRING
        del node["type"]
    result = {key: copy(node[key]) for key in _KEPT if key in node}
    # A default in the schema would be stored with the object, and outlive a better one.
    if isinstance(default := node.get("default"), str | int | float) and default != "":
        shown = default if isinstance(default, str) else json.dumps(default)
        result["description"] = f"{result.get('description', '')} Default: {shown}.".lstrip()
    if "description" in result:
        result["description"] = " ".join(result["description"].split())
    for bound in ("minimum", "maximum"):
        if (exclusive := f"exclusive{bound.title()}") in node:
            result |= {bound: node[exclusive], exclusive: True}
    if "const" in node:
        result["enum"] = [node["const"]]
    if node.get("format") == "ipvanynetwork":
        result["format"] = "cidr"
    if "items" in node:
        result["items"] = _convert(node["items"], definitions)
    if "properties" in node:
        result["properties"] = {k: _convert(v, definitions) for k, v in node["properties"].items()}
    for values in (node.get("additionalProperties"), *node.get("patternProperties", {}).values()):
        if isinstance(values, dict):
            result["additionalProperties"] = _convert(values, definitions)
    return result


def definition(kind: CustomKind) -> Schema:
    spec = structural_schema(kind.spec)
    columns = [{"name": c.name, "type": c.type, "jsonPath": c.path} for c in kind.columns]
    age = {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}
    version = {
        "name": VERSION,
        "served": True,
        "storage": True,
        "subresources": {"status": {}, **({"scale": _SCALE} if kind.scales else {})},
        "additionalPrinterColumns": [*columns, age],
        "schema": {
            "openAPIV3Schema": {
                "type": "object",
                "description": spec["description"],
                "required": ["spec"],
                "properties": {"spec": spec, "status": structural_schema(kind.status)},
            }
        },
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": f"{kind.plural}.{GROUP}",
            # Deleting a definition deletes every object of its kind.
            "annotations": {"helm.sh/resource-policy": "keep"},
        },
        "spec": {
            "group": GROUP,
            "scope": "Namespaced" if kind.namespaced else "Cluster",
            "names": {"kind": kind.name, "plural": kind.plural, "categories": ["headroom"]},
            "versions": [version],
        },
    }


def files() -> dict[str, str]:
    return {
        f"{kind.plural}.yaml": _HEADER + yaml.safe_dump(definition(kind), sort_keys=False, width=96)
        for kind in KINDS
    }


if __name__ == "__main__":
    for name, text in files().items():
        Path(sys.argv[1], name).write_text(text)
