"""The job file as a JSON Schema, for editors. It allows the short forms that the validators expand."""

import inspect
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from distinfer.job.feed import ImageFeed, Resize, Size
from distinfer.job.fetch import PLAIN_STEPS, Step
from distinfer.job.schema import Job
from distinfer.job.section import AsList

_SIZE = Size.__metadata__[0].func  # type: ignore[attr-defined]


def schema() -> dict[str, Any]:
    found = Job.model_json_schema(schema_generator=_Generator)
    return {"$schema": _Generator.schema_dialect, **found, "title": "distinfer job"}


def _either(*forms: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": list(forms)}


class _Generator(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        """Behind a validator, pydantic takes the limits of a list for those of a string."""
        found = super().generate_inner(schema)
        if found.get("anyOf", [{}])[0].get("type") == "array":
            found["anyOf"][0] |= {
                f"{end}Items": found.pop(f"{end}Length") for end in ("min", "max") if f"{end}Length" in found
            }
        return found

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def str_schema(self, schema: Any) -> JsonSchemaValue:
        """A column may be named by a number."""
        return {**super().str_schema(schema), "type": ["string", "number"]}

    def tagged_union_schema(self, schema: Any) -> JsonSchemaValue:
        return _either(*map(self.generate_inner, schema["choices"].values()))

    def function_before_schema(self, schema: Any) -> JsonSchemaValue:
        function, inner = schema["function"]["function"], super().function_before_schema(schema)
        if function is AsList.func:
            return _either(inner, inner["items"])
        if function is _SIZE:
            return _either(inner, inner["prefixItems"][0])
        if inspect.isfunction(function) and function.__qualname__.startswith("one_of."):
            return {"enum": list(inspect.getclosurevars(function).nonlocals["values"])}
        return inner

    def model_schema(self, schema: Any) -> JsonSchemaValue:
        section, found = schema["cls"], super().model_schema(schema)
        keys = found["properties"]
        if section is Step:
            del keys["name"], found["required"]
            return _either({"enum": list(PLAIN_STEPS)}, {**found, "minProperties": 1, "maxProperties": 1})
        if section is Resize:
            keys["pad"] = _either(keys["pad"], {"type": "boolean"})
            return _either(found, keys["size"])
        if section is ImageFeed:
            keys["channels"] = _either(keys["channels"], {"enum": [1, 3, "grey", "RGB", "BGR"]})
        return _either(found, keys[section.shorthand]) if section.shorthand else found
