"""Reads the JSON form of a program, which Paddle 3 writes."""

import json
from collections.abc import Sequence
from typing import Any

from distinfer.errors import one_line
from distinfer.models.paddle.source import (
    DEEPEST_NESTING,
    DTYPES,
    Operation,
    Slots,
    Source,
    Unusable,
    Variable,
    declared_shape,
)

# In the legacy form these names belong to other operators.
_LEGACY_NAMES = {
    "sum": "reduce_sum",
    "mean": "reduce_mean",
    "expand": "expand_v2",
    "expand_as": "expand_as_v2",
    "flatten": "flatten_contiguous_range",
    "one_hot": "one_hot_v2",
    **{f"{kind}_interp": f"{kind}_interp_v2" for kind in ("nearest", "linear", "bilinear", "trilinear", "bicubic")},
}
# An operator that ends in "_" overwrites its first operand, except these: another one, or only training's state.
_OVERWRITTEN = {
    "assign_out_": 1,
    **dict.fromkeys(
        ("batch_norm_", "sync_batch_norm_", "rnn_", "share_data_", "quantize_linear_", "dequantize_linear_")
    ),
}


def read_pir(data: bytes) -> Source:
    reader = _Reader()
    try:
        document = json.loads(data)
        if not isinstance(document, dict) or document.get("base_code", {}).get("magic") != "pir":
            raise Unusable("it is JSON, but not a Paddle program")
        operations = reader.block(document["program"]["regions"][0], [], 0)
        outputs = [name for _, name in sorted(reader.outputs)]
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise Unusable(f"it is not valid JSON, or is cut short: {one_line(error, 80)}") from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise Unusable(f"its JSON is not laid out as a Paddle program: {one_line(repr(error), 80)}") from None
    return Source(operations, reader.variables, sorted(reader.parameters), reader.inputs, outputs, release=3)


def _copy(source: str, target: str) -> Operation:
    return Operation("assign", {0: [source]}, {0: [target]})


def _name(given: Any) -> str:
    if not isinstance(given, str) or not given or not given.isprintable():
        raise Unusable(f"{one_line(repr(given), 40)} is not a name")
    return given


def _attribute(tagged: Any) -> Any:
    if "VD" in tagged:  # a number that JSON cannot hold
        return float(tagged["VD"])
    if tagged["#"] == "0.a_array":
        return [_attribute(item) for item in tagged["D"]]
    return tagged["D"][1] if tagged["#"] == "1.a_scalar" else tagged.get("D")


class _Reader:
    """Gives the numbered values names. A value that is a list of tensors has several."""

    def __init__(self) -> None:
        self.variables: dict[str, Variable] = {}
        self.parameters: set[str] = set()
        self.inputs: list[str] = []
        self.outputs: list[tuple[int, str]] = []
        self._names: dict[int, list[str]] = {0: []}

    def block(self, region: Any, results: Sequence[str], depth: int) -> list[Operation]:
        """What the block yields is copied to `results`."""
        if depth > DEEPEST_NESTING:
            raise Unusable("its loops and branches are nested too deeply")
        entries = [entry for block in region["blocks"] for entry in block["ops"]]
        return [operation for entry in entries for operation in self._operations(entry, results, depth)]

    def _declare(self, number: int, kind: Any, name: str) -> list[str]:
        tag = kind["#"].partition(".")[2]
        if tag == "t_vec":
            names = [self._declare(number, item, f"{name}.{n}")[0] for n, item in enumerate(kind["D"])]
        else:
            names = [name]
        if tag in ("t_dtensor", "t_dtensor_array"):
            dtype, is_array = DTYPES.get(kind["D"][0]["#"].partition(".")[2]), tag == "t_dtensor_array"
            self.variables[name] = Variable(dtype, declared_shape(kind["D"][1]), is_array=is_array)
        if number:
            self._names[number] = names
        return names

    def _results(self, entry: Any, kind: str) -> Slots:
        return {n: self._declare(out["%"], out["TT"], f"{kind}_{out['%']}") for n, out in enumerate(entry["O"])}

    def _operations(self, entry: Any, results: Sequence[str], depth: int) -> list[Operation]:
        if entry["#"] == "p":
            self._declare(entry["O"]["%"], entry["O"]["TT"], name := _name(entry["A"][3]))
            if name not in self.variables:
                raise Unusable(f"the parameter '{name}' is not a dense tensor")
            # One that is not persistable, such as a recurrent layer's dropout state, has no record.
            if entry.get("OA", [True])[0]:
                self.parameters.add(name)
            return []
        kind = _name(entry["#"].rpartition(".")[2])
        operands = [self._names[operand["%"]] for operand in entry["I"]]
        flat = [name for names in operands for name in names]
        attributes = {_name(attribute["N"]): _attribute(attribute["AT"]) for attribute in entry["A"]}
        if kind in ("data", "feed"):
            self.inputs += self._declare(entry["O"][0]["%"], entry["O"][0]["TT"], _name(attributes["name"]))
        elif kind == "fetch":
            self.outputs.append((int(attributes["col"]), _name(attributes["name"])))
            return [_copy(flat[0], attributes["name"])]
        elif entry["#"] == "0.combine":
            self._names[entry["O"][0]["%"]] = flat
        elif entry["#"] in ("0.split", "0.slice"):
            chosen = [flat[attributes["index"]]] if kind == "slice" else flat
            self._names |= {out["%"]: [name] for out, name in zip(entry["O"], chosen, strict=True)}
        elif kind == "yield":
            # In two steps, since a loop may swap its variables.
            pairs = list(zip(flat, results, strict=True))
            return [_copy(a, f"{b}.next") for a, b in pairs] + [_copy(f"{b}.next", b) for _, b in pairs]
        elif kind == "while":
            return self._loop(entry, flat, depth)
        elif kind == "if":
            targets = [names[0] for names in self._results(entry, kind).values()]
            blocks = [self.block(region, targets, depth + 1) for region in entry["regions"]]
            return [Operation("conditional_block", {0: flat}, {}, attributes, blocks)]
        else:
            outputs, overwritten = self._results(entry, kind), _OVERWRITTEN.get(kind, 0)
            if kind.endswith("_") and overwritten is not None:
                outputs[0] = self._names[entry["O"][0]["%"]] = operands[overwritten]
            inputs: Slots = {position: names for position, names in enumerate(operands) if names}
            kind = kind.removesuffix("_")
            return [Operation(_LEGACY_NAMES.get(kind, kind), inputs, outputs, attributes)]
        return []

    def _loop(self, entry: Any, starts: list[str], depth: int) -> list[Operation]:
        """The block's arguments and the loop's results become the same variables."""
        (region,), carried = entry["regions"], [names[0] for names in self._results(entry, "while").values()]
        arguments = region["blocks"][0]["args"]
        self._names |= {argument["#"]: [name] for argument, name in zip(arguments, carried, strict=True)}
        variables = [f"while_condition_{len(self._names)}", *carried]
        before = [_copy(start, name) for start, name in zip(starts, variables, strict=True)]
        return [*before, Operation("while", {0: variables[:1]}, {}, {}, [self.block(region, variables, depth + 1)])]
