"""Changing a model by structure: the file stays well formed, and what it says does not."""

import copy
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
from ai_edge_litert import schema_py_generated as tflite
from onnx import numpy_helper

from tests.safety.seeds import random_seed
from tests.support.tflite_files import pack
from ulna import flatbuffers
from ulna.formats.armnn.schema import Network
from ulna.tosa import schema as tosa

SMALL = (0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 16, 17, 33, 64, -1, -1, -2, -3)
LARGE = (127, 255, 1000, 4097, 65536, 10**6, 2**24, 2**30, 2**31 - 1, -(2**31), -1000)
HUGE = (2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
REALS = (0.0, -0.0, -1.0, 0.5, 3.0, 1e-3, 1e3, 1e6, 1e-30, 1e-45, 1e30, 3e38)
REALS += (np.inf, -np.inf, np.nan)

# What may be changed, and how often.
_COMMON_KINDS = {"size": 5, "values": 5, "options": 6, "type": 2, "code": 2, "open": 3, "feed": 2}
_TFLITE_KINDS = _COMMON_KINDS | {"shape": 4, "scale": 3, "links": 2}
_ONNX_KINDS = _COMMON_KINDS | {"new": 2, "rank": 2, "opset": 1, "store": 8, "follow": 4, "any": 3}
# What can follow most layers, with the number of times that it reads their result.
_FOLLOWERS = dict.fromkeys(("Transpose", "Flatten", "Squeeze", "ReduceSum", "ArgMax", "Softmax"), 1)
_FOLLOWERS |= dict.fromkeys(("Relu", "Shape", "NonZero", "Unique", "GlobalMaxPool"), 1)
_FOLLOWERS |= dict.fromkeys(("Add", "Div", "MatMul", "Gather", "Expand", "Tile"), 2)


class Place(NamedTuple):
    """Something in a model, and how to replace it."""

    value: Any
    put: Any


def _drawn(random, kinds):
    return random.choices(list(kinds), list(kinds.values()))[0]


def integer(random, old, bits=32):
    kinds = [SMALL, (old - 1, old + 1, 2 * old, -old), LARGE, HUGE]
    new = random.choice(random.choices(kinds, [5, 3, 3, 2 * (bits == 64)])[0])
    return (new + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


def changed_array(random, array):
    """The same shape and dtype, with one element changed, or all."""
    flat = array.flatten()
    if flat.size:
        at = random.randrange(flat.size)
        if flat.dtype.kind in "iu":
            new = integer(random, int(flat[at]), 64 if flat.itemsize == 8 else 32)
        else:
            new = random.choice(REALS)
        with np.errstate(all="ignore"):
            flat[at if random.random() < 0.8 else ...] = np.array(new).astype(flat.dtype)
    return flat.reshape(array.shape)


def _changed_list(random, items):
    items, at = list(items), random.randrange(len(items))
    choice = random.random()
    if choice < 0.35:
        del items[at]
    elif choice < 0.7:
        items[at:at] = [items[at]] * random.choice((1, 1, 1, 2, 5, 70))
    elif choice < 0.9:
        random.shuffle(items)
    else:
        items = []
    return items


def _changed(random, value, bits=32):
    if isinstance(value, bool):
        return not value
    if isinstance(value, int):
        return integer(random, value, bits)
    if isinstance(value, float):
        return random.choice(REALS)
    if isinstance(value, np.ndarray):
        if random.random() < 0.8:
            return changed_array(random, value)
        return np.array(_changed_list(random, value) if value.size else [1], value.dtype)
    if not value:
        return value
    if isinstance(value[0], int | float) and random.random() < 0.75:
        items, at = list(value), random.randrange(len(value))
        items[at] = _changed(random, items[at], bits)
        return items
    return _changed_list(random, value)


def _attribute(owner, name):
    return Place(getattr(owner, name), partial(setattr, owner, name))


def _fields(table):
    """All that is set in one of LiteRT's tables, and in those below it."""
    for name, value in vars(table).items() if table is not None else ():
        if hasattr(value, "Pack"):
            yield from _fields(value)
        elif isinstance(value, int | float | list | np.ndarray):
            yield _attribute(table, name)


def _tflite(random, data, arrays):
    model = tflite.ModelT.InitFromPackedBuf(bytearray(data))
    graph = random.choice(model.subgraphs)
    layer, tensor = random.choice(graph.operators or [None]), random.choice(graph.tensors or [None])
    if layer is None or tensor is None:
        return data
    kind = _drawn(random, _TFLITE_KINDS)
    places = [_attribute(tensor, "shape")]
    if kind == "open":
        tensor.shapeSignature = [random.choice((-1, size)) for size in tensor.shape]
        places = []
    elif kind == "size" and len(tensor.shape):
        new = integer(random, old := int(random.choice(tensor.shape)))
        for each in graph.tensors:
            each.shape = np.where(each.shape == old, new, each.shape)
            if (buffer := model.buffers[each.buffer % len(model.buffers)]).data is not None:
                buffer.data = np.resize(buffer.data, min(buffer.data.size * abs(new) ** 2, 1 << 16))
        places = []
    elif kind == "values":
        dtypes = {tflite.TensorType.INT64: np.int64, tflite.TensorType.FLOAT32: np.float32}
        for each in random.sample(graph.tensors, len(graph.tensors)):
            buffer = model.buffers[each.buffer % len(model.buffers)]
            if buffer.data is not None and buffer.data.size % 4 == 0:
                dtype = dtypes.get(each.type, np.int32) if buffer.data.size % 8 == 0 else np.int32
                buffer.data, places = changed_array(random, buffer.data.view(dtype)).view("B"), []
                break
    elif kind == "feed":
        main, places = model.subgraphs[0], []
        stored = [n for n, x in enumerate(main.tensors) if model.buffers[x.buffer].data is not None]
        fed = main.tensors[number := random.choice(stored)]
        dtype = next(name for name, code in vars(tflite.TensorType).items() if code == fed.type)
        arrays.append(model.buffers[fed.buffer].data.view(dtype.lower()))
        main.inputs, fed.buffer = [*main.inputs, number], 0
    elif kind == "options":
        places = [*_fields(layer.builtinOptions), *_fields(layer.builtinOptions2)] or [
            *_fields(layer)
        ]
    elif kind == "scale":
        places = [place for each in graph.tensors for place in _fields(each.quantization)] or places
    elif kind == "type":
        old, new, places = tensor.type, random.randrange(20), []
        for each in random.choice(([tensor], graph.tensors)):
            each.type = new if each.type == old else each.type
    elif kind == "code":
        other = tflite.ModelT.InitFromPackedBuf(random_seed(random, "tflite").data)
        model.operatorCodes[layer.opcodeIndex % len(model.operatorCodes)] = other.operatorCodes[0]
        donor, places = other.subgraphs[0].operators[0], []
        layer.builtinOptions, layer.builtinOptionsType = (
            donor.builtinOptions,
            donor.builtinOptionsType,
        )
    elif kind == "links":
        places = [*_fields(layer), *_fields(graph), *_fields(tensor)]
    if places:
        place = random.choice(places)
        place.put(_changed(random, place.value))
    return pack(model)


def _messages(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for child in value if hasattr(value, "extend") else [value]:
                yield from _messages(child)


def _change_field(random, message, names):
    """`names` are what a text field may become."""
    field, value = random.choice(message.ListFields())
    bits = 64 if field.type == field.TYPE_INT64 else 32
    if hasattr(value, "extend"):
        items = copy.deepcopy(list(value))
        if isinstance(items[0], str) and random.random() < 0.6:
            items[random.randrange(len(items))] = random.choice(names)
        else:
            items = _changed(random, items, bits)
        del value[:]
        value.extend(items)
    elif isinstance(value, str):
        setattr(message, field.name, random.choice(names))
    elif isinstance(value, int | float):
        setattr(message, field.name, _changed(random, value, bits))
    else:
        message.ClearField(field.name)


def _onnx(random, data, arrays):
    model = onnx.load_from_string(data)
    parts = list(_messages(model))

    def every(kind):
        return [part for part in parts if isinstance(part, kind)]

    sizes, tensors = every(onnx.TensorShapeProto.Dimension), every(onnx.TensorProto)
    nodes, attributes = every(onnx.NodeProto), every(onnx.AttributeProto)
    names = ["", *(name for node in nodes for name in (*node.input, *node.output))]
    kind = _drawn(random, _ONNX_KINDS)
    if kind == "size" and sizes:
        size = random.choice(sizes)
        new = integer(random, old := size.dim_value, 64)
        for each in random.choice(([size], sizes)):
            if each.dim_value == old:
                each.dim_value = new
    elif kind == "values" and tensors:
        tensor = random.choice(tensors)
        array = numpy_helper.to_array(tensor)
        array = changed_array(random, array) if array.ndim != 1 else _changed(random, array)
        tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    elif kind == "options" and attributes:
        attribute = random.choice(attributes)
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, int | float | list) and (new := _changed(random, value, 64)) != []:
            attribute.CopyFrom(onnx.helper.make_attribute(attribute.name, new))
    elif kind == "new" and nodes:
        node = random.choice(nodes)
        if onnx.defs.has(node.op_type):
            allowed = sorted(onnx.defs.get_schema(node.op_type).attributes.items())
            for name, known in random.sample(allowed, min(len(allowed), 1)):
                number = (
                    random.choice(REALS) if "FLOAT" in known.type.name else integer(random, 1, 64)
                )
                value = (
                    [number] * random.choice((1, 2, 4)) if known.type.name[-1] == "S" else number
                )
                node.attribute.append(onnx.helper.make_attribute(name, value))
    elif kind == "type":
        ends, new = every(onnx.TypeProto.Tensor), random.randrange(28)
        for end in random.choice((ends, random.sample(ends, min(len(ends), 1)))):
            end.elem_type = new
    elif kind == "code" and nodes:
        node, operator = random.choice(nodes), random.choice(onnx.defs.get_all_schemas())
        node.op_type, node.domain = operator.name, ""
        kept = [copy.copy(each) for each in node.attribute if each.name in operator.attributes]
        del node.attribute[:], node.input[operator.max_input :]
        node.attribute.extend(kept)
    elif kind == "store":
        # What has only constants for operands is computed while loading.
        for _ in range(max(len(arrays) - random.choice((0, 1, 1, 1, 2)), 0)):
            name = model.graph.input.pop().name
            model.graph.initializer.append(numpy_helper.from_array(arrays.pop(), name))
        return _onnx(random, model.SerializeToString(), arrays)
    elif kind == "feed" and model.graph.initializer:
        tensor = model.graph.initializer.pop(random.randrange(len(model.graph.initializer)))
        end = onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
        model.graph.input.append(end)
        arrays.append(numpy_helper.to_array(tensor))
    elif kind == "open":
        for size in random.sample(sizes, random.randint(1, len(sizes))):
            size.dim_param = f"n{size.dim_value}"
    elif kind == "follow":
        end, operator = random.choice(model.graph.output), random.choice(list(_FOLLOWERS))
        operands, name = [end.name] * _FOLLOWERS[operator], f"{end.name}+"
        model.graph.node.append(onnx.helper.make_node(operator, operands, [name]))
        end.CopyFrom(onnx.ValueInfoProto(name=name))
    elif kind == "opset" and model.opset_import:
        model.opset_import[0].version = random.randrange(30)
    else:
        among = every(onnx.TensorShapeProto) if kind == "rank" else []
        filled = [part for part in among if part.dim] or [p for p in parts if p.ListFields()]
        _change_field(random, random.choice(filled), names)
    return model.SerializeToString()


def _table_fields(table):
    """Every field in and below one of our own tables. Reading them lets it be written again."""
    for name, field in table.fields.items():
        value = getattr(table, name)
        yield table, field
        for child in value if isinstance(value, tuple) else [value]:
            if isinstance(child, flatbuffers.Table):
                yield from _table_fields(child)


def _is_options(table):
    return type(table).__name__.endswith(("Descriptor", "Attribute"))


def _tables(root, random, data, arrays):
    model = flatbuffers.decode(root, data)
    fields = [(t, f) for t, f in _table_fields(model) if not isinstance(f, flatbuffers.Text)]
    weights = [
        8 if _is_options(t) else 6 if isinstance(f, flatbuffers.Numbers) else 1 for t, f in fields
    ]
    table, field = random.choices(fields, weights)[0]
    value = getattr(table, field.name)
    if isinstance(field, flatbuffers.Choice):
        value = random.choice(field.names)
    elif isinstance(value, flatbuffers.Table | None):
        value = None
    elif isinstance(field, flatbuffers.Numbers) and value and random.random() < 0.5:
        new = _changed(random, old := random.choice(value))
        for other, alike in fields:
            if alike is field:
                numbers = [new if n == old else n for n in getattr(other, field.name)]
                setattr(other, field.name, _as_stored(field, numbers))
        value = getattr(table, field.name)
    else:
        value = _as_stored(field, _changed(random, value))
    setattr(table, field.name, value)
    return flatbuffers.encode(model, data[4:8])


def _as_stored(field, value):
    code = getattr(field, "code", None)
    return np.array(value).astype(code).tolist() if code else value


_MUTATORS = {
    "tflite": _tflite,
    "onnx": _onnx,
    "armnn": partial(_tables, Network),
    "tosa": partial(_tables, tosa.File),
}


def mutated(random, format, seed):
    """`seed` after one to three changes. One that moves an input keeps `arrays` in step."""
    data, arrays = seed.data, list(seed.arrays)
    for _ in range(random.choice((1, 1, 1, 2, 2, 3))):
        try:
            data = _MUTATORS[format](random, data, arrays)
        except Exception:
            # The format cannot hold that change, or an earlier one has broken what it needs.
            continue
    return seed._replace(data=data, arrays=arrays)
