"""Our table declarations, compared with the schema that LiteRT's wheel carries."""

import inspect
import re

import pytest
from ai_edge_litert import schema_py_generated as litert

from ulna import flatbuffers as fb
from ulna.formats.tflite import options, schema
from ulna.formats.tflite.builtin_codes import BUILTIN_NAMES

_SCALARS = "Int8 Uint8 Int16 Uint16 Int32 Uint32 Int64 Uint64 Float32 Float64 Bool"
SCALARS = dict(zip("bBhHiIqQfd?", _SCALARS.split(), strict=True))
TABLES = [
    table
    for module in (schema, options)
    for name, table in vars(module).items()
    if inspect.isclass(table) and issubclass(table, fb.Table) and hasattr(litert, name)
]
ENUMS = {
    "Tensor.type": "TensorType",
    "LSHProjectionOptions.type": "LSHProjectionType",
    "fused_activation_function": "ActivationFunctionType",
    "padding": "Padding",
    "output_type": "TensorType",
    "out_type": "TensorType",
    "format": "DimensionType",
    "weights_format": "FullyConnectedOptionsWeightsFormat",
    "kernel_type": "LSTMKernelType",
    "combiner": "CombinerType",
    "mode": "MirrorPadMode",
    "reduce_function": "ReduceWindowFunction",
}
UNIONS = {
    "builtin_options": "BuiltinOptions",
    "builtin_options_2": "BuiltinOptions2",
    "details": "QuantizationDetails",
    "array_segments": "SparseIndexVector",
    "array_indices": "SparseIndexVector",
}


def numbering(enum):
    return {number: name for name, number in vars(getattr(litert, enum)).items() if name[0] != "_"}


@pytest.mark.parametrize("table", TABLES, ids=lambda table: table.__name__)
def test_fields_have_their_slots_types_and_defaults(table):
    for name, field in table.fields.items():
        if isinstance(field, fb.Unused):
            continue
        camel = name.title().replace("_", "")
        source = inspect.getsource(getattr(litert, f"{table.__name__}Add{camel}"))
        kind, slot, default = re.search(r"Prepend(\w+)Slot\((\d+), .*, (\S+)\)", source).groups()
        assert field.slot == int(slot), name
        if isinstance(field, fb.Int | fb.Float | fb.Bool | fb.Choice):
            ours = SCALARS[field.code], field.number(field.default)
            assert ours == (kind, float(default)), name
        if isinstance(field, fb.Numbers | fb.Vector):
            reader = inspect.getsource(getattr(getattr(litert, table.__name__), camel))
            code = (
                field.code if isinstance(field, fb.Numbers) else field.dtype.char.replace("l", "q")
            )
            assert f"{SCALARS[code]}Flags" in reader, name
        if isinstance(field, fb.Choice):
            enum = ENUMS.get(f"{table.__name__}.{name}") or ENUMS[name]
            assert dict(enumerate(field.names)) == numbering(enum)
        if isinstance(field, fb.Union):
            members = {tag: member.__name__ for tag, member in field.members.items()}
            assert members.items() <= numbering(UNIONS[name]).items()


def test_builtin_codes():
    assert dict(enumerate(BUILTIN_NAMES)) == numbering("BuiltinOperator")
