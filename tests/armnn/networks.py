"""Small `.armnn` files, made from the tables themselves."""

import numpy as np

import ulna
from ulna.flatbuffers import encode
from ulna.formats.armnn import schema
from ulna.formats.armnn.tensors import const_tensor, info_of


def info(array, quantization=None):
    array = np.asarray(array)
    return info_of(ulna.TensorType(array.shape, array.dtype, quantization))


def tensor(array, quantization=None):
    return const_tensor(array, info(array, quantization))


def layer(kind, index, sources=(), results=(), name=None, **fields):
    base = schema.Base(
        index=index,
        name=f"{kind}{index}" if name is None else name,
        input_slots=[schema.InputSlot(index=n, connection=at) for n, at in enumerate(sources)],
        output_slots=[schema.OutputSlot(index=n, tensor_info=x) for n, x in enumerate(results)],
    )
    return schema.make_layer(kind, base, **fields)


def network(layers, inputs=(0,), outputs=(0,), features=(1, 1, 1)):
    """As Arm NN writes it, with no identifier."""
    versions = features and schema.Features(
        **dict(zip(schema.Features.fields, features, strict=True))
    )
    root = schema.Network(layers=layers, input_ids=inputs, output_ids=outputs, features=versions)
    return encode(root)


def one_layer(kind, inputs, results, held=None, **descriptor):
    """Inputs and results are descriptions, or arrays to describe."""
    inputs, results = (
        [x if isinstance(x, schema.TensorInfo) else info(x) for x in xs] for xs in (inputs, results)
    )
    fields, count = dict(held or {}), len(inputs)
    if table := schema.descriptor_of(kind):
        fields["descriptor"] = table(**descriptor)
    layers = [layer("Input", n, (), [x], binding_id=n) for n, x in enumerate(inputs)]
    layers.append(layer(kind, count, [(n, 0) for n in range(count)], results, **fields))
    ends = range(len(results))
    layers += [layer("Output", count + 1 + n, [(count, n)], binding_id=n) for n in ends]
    return network(layers, range(count), ends)


def run(file, *arrays):
    return list(ulna.load(file, backends=["reference"]).run(*arrays).values())
