"""Small `.tflite` files, written with LiteRT's own schema and run in LiteRT.

x, w = Tensor([1, 4], "int8", scale=0.5), Tensor(data=weights, scale=[0.1, 0.2])
y = Tensor(dtype="int8", scale=0.25, zero_point=3)
data = one_operator("FULLY_CONNECTED", [x, w, None], [y], options("FullyConnected"))
(expected,) = run_litert(data, [array], reference=True)
"""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_ENUMS = {
    "padding": schema.Padding,
    "fused_activation_function": schema.ActivationFunctionType,
    "mode": schema.MirrorPadMode,
    "combiner": schema.CombinerType,
    "kernel_type": schema.LSTMKernelType,
    "type": schema.LSHProjectionType,
    "reduce_function": schema.ReduceWindowFunction,
}


@dataclass(eq=False)
class Tensor:
    """A constant if it has `data`. LiteRT works out a result's shape, so that may be left out."""

    shape: tuple | None = None
    dtype: str | None = None
    data: np.ndarray | None = None
    scale: float | list | None = None
    zero_point: int | list = 0
    axis: int = 0
    signature: list | None = None
    variable: bool = False
    name: str | None = None
    sparsity: object = None
    details: object = None

    def __post_init__(self):
        if self.data is not None:
            self.data = np.asarray(self.data)
        found = np.empty((), "float32") if self.data is None else self.data
        self.shape = tuple(found.shape if self.shape is None else self.shape)
        self.dtype = str(found.dtype if self.dtype is None else self.dtype)


@dataclass
class Operator:
    """An input may be a `Tensor`, None, an array, or Python integers, which become int32."""

    name: str
    inputs: list
    outputs: list
    options: object = None
    intermediates: list = field(default_factory=list)
    version: int = 1

    def __post_init__(self):
        self.version = max(self.version, 2 if self.name == "BROADCAST_TO" else 1)
        self.inputs = [_as_tensor(x) for x in self.inputs]


@dataclass
class Subgraph:
    """By default the inputs are all that nothing writes, and the outputs the last operator's."""

    operators: list
    inputs: list | None = None
    outputs: list | None = None

    def __post_init__(self):
        written = {x for operator in self.operators for x in operator.outputs}
        read = dict.fromkeys(x for operator in self.operators for x in operator.inputs if x)
        if self.inputs is None:
            self.inputs = [x for x in read if x.data is None and not (x.variable or x in written)]
        if self.outputs is None:
            self.outputs = self.operators[-1].outputs


def _as_tensor(x):
    if x is None or isinstance(x, Tensor):
        return x
    return Tensor(data=x if isinstance(x, np.ndarray | np.generic) else np.array(x, np.int32))


def options(kind, **fields):
    """The table `<kind>Options`. Fields are in snake case, and enums may be given by name."""
    table = getattr(schema, f"{kind}OptionsT")()
    for name, value in fields.items():
        first, *rest = name.split("_")
        attribute = first + "".join(word.title() for word in rest)
        assert hasattr(table, attribute), f"{kind}Options has no field {name}"
        named = name in _ENUMS and isinstance(value, str)
        setattr(table, attribute, getattr(_ENUMS[name], value) if named else value)
    return table


def _tensor_table(tensor, index, model, position):
    table = schema.TensorT()
    table.name, table.shape = tensor.name or f"t{index}", list(tensor.shape)
    table.type = getattr(schema.TensorType, tensor.dtype.upper())
    table.shapeSignature, table.isVariable = tensor.signature, tensor.variable
    table.sparsity, table.hasRank = tensor.sparsity, True
    if tensor.data is not None:
        table.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT(np.frombuffer(tensor.data.tobytes(), np.uint8)))
    if tensor.scale is not None:
        scale = np.array(tensor.scale, np.float32).ravel()
        zero_point = np.broadcast_to(np.array(tensor.zero_point, np.int64), scale.shape)
        table.quantization = schema.QuantizationParametersT(
            scale=scale, zeroPoint=zero_point.copy(), quantizedDimension=tensor.axis
        )
    if tensor.details is not None:
        scales, block = tensor.details
        table.quantization = schema.QuantizationParametersT(
            detailsType=schema.QuantizationDetails.BlockwiseQuantization,
            details=schema.BlockwiseQuantizationT(position(scales), -1, block),
        )
    return table


def _operator_table(operator, model, position):
    code = getattr(schema.BuiltinOperator, operator.name, schema.BuiltinOperator.CUSTOM)
    custom = operator.name if code == schema.BuiltinOperator.CUSTOM else None
    table = schema.OperatorT(opcodeIndex=len(model.operatorCodes))
    model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), custom, operator.version, code))
    table.inputs, table.outputs, table.intermediates = (
        [position(x) for x in tensors]
        for tensors in (operator.inputs, operator.outputs, operator.intermediates)
    )
    kind = type(operator.options).__name__.removesuffix("T")
    if isinstance(operator.options, bytes | bytearray):
        table.customOptions = np.frombuffer(operator.options, np.uint8)
    elif hasattr(schema.BuiltinOptions, kind):
        table.builtinOptionsType = getattr(schema.BuiltinOptions, kind)
        table.builtinOptions = operator.options
    elif operator.options is not None:
        table.builtinOptions2Type = getattr(schema.BuiltinOptions2, kind)
        table.builtinOptions2 = operator.options
    return table


def _subgraph_table(subgraph, model):
    tensors, positions = [], {None: -1}

    def position(tensor):
        if tensor not in positions:
            positions[tensor] = len(tensors)
            tensors.append(tensor)
        return positions[tensor]

    table = schema.SubGraphT(inputs=[position(x) for x in subgraph.inputs])
    table.operators = [_operator_table(op, model, position) for op in subgraph.operators]
    table.outputs = [position(x) for x in subgraph.outputs]
    table.tensors = [_tensor_table(x, n, model, position) for n, x in enumerate(tensors)]
    return table


def model_table(*subgraphs):
    """The model as LiteRT's objects, for a test to change before `pack`."""
    model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()])
    model.subgraphs = [_subgraph_table(subgraph, model) for subgraph in subgraphs]
    return model


def pack(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def write(*subgraphs):
    return pack(model_table(*subgraphs))


def one_operator(name, inputs, outputs, options=None, intermediates=()):
    """`options` come from `options(...)`, or are the bytes of a custom operator's."""
    return write(Subgraph([Operator(name, inputs, outputs, options, list(intermediates))]))


def with_signatures(**operators):
    """A subgraph of each operator, under a signature of that name."""
    table = model_table(*(Subgraph([operator]) for operator in operators.values()))
    table.signatureDefs = [
        schema.SignatureDefT(signatureKey=name, subgraphIndex=n) for n, name in enumerate(operators)
    ]
    return pack(table)


class LiteRT:
    """A model in LiteRT: on its default kernels, or on its reference ones. It keeps its state."""

    def __init__(self, data, reference=False):
        resolver = OpResolverType.BUILTIN_REF if reference else OpResolverType.AUTO
        self.interpreter = Interpreter(model_content=data, experimental_op_resolver_type=resolver)

    def run(self, *arrays):
        interpreter = self.interpreter
        inputs = list(zip(interpreter.get_input_details(), arrays, strict=True))
        for details, array in inputs:
            if tuple(details["shape"]) != array.shape:
                interpreter.resize_tensor_input(details["index"], array.shape)
        interpreter.allocate_tensors()
        for details, array in inputs:
            interpreter.set_tensor(details["index"], array)
        interpreter.invoke()
        return [
            interpreter.get_tensor(x["index"])
            if x["shape"].all()
            else np.empty(x["shape"], x["dtype"])
            for x in interpreter.get_output_details()
        ]


def run_litert(data, arrays, reference=False):
    """The outputs, as a list, of one run."""
    return LiteRT(data, reference).run(*arrays)
