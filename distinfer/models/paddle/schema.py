"""Our own protobuf schema for Paddle's files: only the fields that we read, under our own names."""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto

# Each field's number and type. A type in brackets is repeated. Enums are read as numbers, so that none is lost.
_MESSAGES: dict[str, dict[str, tuple[int, str]]] = {
    "Program": {"blocks": (1, "[Block]"), "version": (4, "Version")},
    "Version": {"number": (1, "int64")},
    "Block": {"variables": (3, "[Variable]"), "operations": (4, "[Operation]")},
    "Variable": {"name": (1, "string"), "type": (2, "VariableType"), "persistable": (3, "bool")},
    "VariableType": {"kind": (1, "int32"), "tensor": (3, "LodTensor"), "array": (4, "LodTensor")},
    "LodTensor": {"element": (1, "Tensor"), "lod_levels": (2, "int32")},
    "Tensor": {"dtype": (1, "int32"), "dims": (2, "[int64]")},
    "Operation": {
        "inputs": (1, "[Slot]"),
        "outputs": (2, "[Slot]"),
        "type": (3, "string"),
        "attributes": (4, "[Attr]"),
    },
    "Slot": {"name": (1, "string"), "variables": (2, "[string]")},
    "Attr": {
        "name": (1, "string"),
        "kind": (2, "int32"),
        "int": (3, "int32"),
        "float": (4, "float"),
        "string": (5, "string"),
        "ints": (6, "[int32]"),
        "floats": (7, "[float]"),
        "strings": (8, "[string]"),
        "bool": (10, "bool"),
        "bools": (11, "[bool]"),
        "block": (12, "int32"),
        "long": (13, "int64"),
        "blocks": (14, "[int32]"),
        "longs": (15, "[int64]"),
        "doubles": (16, "[double]"),
        "variable": (17, "string"),
        "variables": (18, "[string]"),
        "double": (19, "double"),
        "scalar": (20, "Scalar"),
        "scalars": (21, "[Scalar]"),
    },
    "Scalar": {"kind": (1, "int32"), "bool": (2, "bool"), "long": (3, "int64"), "double": (4, "double")},
    # These two are only ever text, in which the names count and the numbers do not.
    "ShapeRanges": {"shape_range_info": (1, "[ShapeRange]")},
    "ShapeRange": {
        "name": (1, "string"),
        "min_shape": (2, "[int32]"),
        "max_shape": (3, "[int32]"),
        "opt_shape": (4, "[int32]"),
        "min_value": (5, "[int32]"),
        "max_value": (6, "[int32]"),
        "opt_value": (7, "[int32]"),
    },
}


def _message_classes() -> dict[str, Any]:
    file = FileDescriptorProto(name="paddle.proto", syntax="proto2")
    for name, fields in _MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, (number, written) in fields.items():
            field, kind = message.field.add(name=field_name, number=number), written.strip("[]")
            field.label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
            if kind in _MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, kind
            else:
                field.type = FieldDescriptorProto.Type.Value(f"TYPE_{kind.upper()}")
    return message_factory.GetMessages([file], descriptor_pool.DescriptorPool())


_CLASSES = _message_classes()
ProgramMessage, TensorMessage, ShapeRangesMessage = (_CLASSES[name] for name in ("Program", "Tensor", "ShapeRanges"))
