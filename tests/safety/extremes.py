"""Valid ONNX models that are extreme in one way, each made for a size."""

import numpy as np
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper

node = helper.make_node


def model(nodes, shape, outputs=("y",), **weights):
    graph = helper.make_graph(
        nodes,
        "extreme",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)],
        [ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()],
    )
    opsets = [helper.make_opsetid("", 19)]
    return helper.make_model(graph, opset_imports=opsets).SerializeToString()


def noise(*shape):
    return np.asarray(np.random.default_rng(shape).random(shape, np.float32) - np.float32(0.5))


def branch(layer):
    return helper.make_graph([layer], "branch", [], [ValueInfoProto(name=layer.output[0])])


def block_chain(count, block, shape, **weights):
    """`block(n, operand, result)` gives the nodes of each link."""
    names = ["x", *(f"t{n}" for n in range(1, count)), "y"]
    nodes = [layer for n in range(count) for layer in block(n, names[n], names[n + 1])]
    return model(nodes, shape, **weights)


def chain(count, layer, shape, **weights):
    return block_chain(count, lambda *link: [layer(*link)], shape, **weights)


def elementwise_chain(count):
    def layer(n, x, y):
        return node("Tanh", [x], [y]) if n % 2 else node("Add", [x, "x"], [y])

    return chain(count, layer, [4, 33])


def dense_chain(count, width=16):
    def layer(n, x, y):
        return node("Relu", [x], [y]) if n % 2 else node("MatMul", [x, f"w{n}"], [y])

    weights = {f"w{n}": noise(width, width) + n for n in range(0, count, 2)}
    return chain(count, layer, [1, width], **weights)


def convolution_chain(count):
    def layer(n, x, y):
        return node("Relu", [x], [y]) if n % 2 else node("Conv", [x, f"w{n}"], [y], pads=[1] * 4)

    weights = {f"w{n}": noise(8, 8, 3, 3) + n for n in range(0, count, 2)}
    return chain(count, layer, [1, 8, 16, 16], **weights)


def quantized_chain(count):
    """Convolutions between Dequantize and Quantize, in blocks of four layers."""

    def block(n, x, y):
        return [
            node("QuantizeLinear", [x, f"s{n}"], [f"q{n}"]),
            node("DequantizeLinear", [f"q{n}", f"s{n}"], [f"x{n}"]),
            node("DequantizeLinear", [f"w{n}", "step"], [f"real{n}"]),
            node("Conv", [f"x{n}", f"real{n}"], [y]),
        ]

    weights = {f"w{n}": np.roll(np.int8(200 * noise(16, 16, 1, 1)), n) for n in range(count // 4)}
    weights |= {f"s{n}": np.float32(0.05 + n / 1e6) for n in range(count // 4)}
    return block_chain(count // 4, block, [1, 16, 16, 16], step=np.float32(0.01), **weights)


def forked_chain(count):
    """Blocks of five layers, as in Inception: two ways that join, and one round both."""

    def block(n, x, y):
        return [
            node("Conv", [x, f"w{n}"], [f"left{n}"]),
            node("MaxPool", [x], [f"right{n}"], kernel_shape=[3, 3], pads=[1] * 4),
            node("Concat", [f"left{n}", f"right{n}"], [f"both{n}"], axis=1),
            node("Conv", [f"both{n}", f"v{n}"], [f"mixed{n}"]),
            node("Add", [f"mixed{n}", x], [y]),
        ]

    weights = {f"w{n}": noise(8, 8, 1, 1) + n for n in range(count // 5)}
    weights |= {f"v{n}": noise(8, 16, 1, 1) + n for n in range(count // 5)}
    return block_chain(count // 5, block, [1, 8, 16, 16], **weights)


def conditional_chain(count):
    """Blocks of five layers, of which two are in the branches of an `If`."""

    def block(n, x, y):
        then, otherwise = (branch(node(name, [x], [f"{name}{n}"])) for name in ("Neg", "Tanh"))
        return [
            node("ReduceSum", [x], [f"sum{n}"], keepdims=0),
            node("Less", [f"sum{n}", "zero"], [f"flag{n}"]),
            node("If", [f"flag{n}"], [y], then_branch=then, else_branch=otherwise),
        ]

    return block_chain(count // 5, block, [4, 33], zero=np.float32(0))


def movement_chain(count):
    """Each link makes the formula for an element's place longer."""

    def layer(n, x, y):
        return node("Transpose", [x], [y]) if n % 2 else node("Reshape", [x, "to"], [y])

    return chain(count, layer, [6, 35], to=np.int64([14, 15]))


def pool_chain(count):
    def layer(n, x, y):
        return node("MaxPool", [x], [y], kernel_shape=[2], pads=[0, 1])

    return chain(count, layer, [1, 4, 32])


def growing_chain(count):
    return chain(count, lambda n, x, y: node("Concat", [x, "x"], [y], axis=1), [2, 3])


def many_parts(count):
    parts = [node("Add", ["x", f"w{n}"], [f"p{n}"]) for n in range(count)]
    joined = node("Concat", [f"p{n}" for n in range(count)], ["y"], axis=1)
    return model([*parts, joined], [2, 3], **{f"w{n}": np.float32(n) for n in range(count)})


def repeated_part(count):
    nodes = [node("Concat", ["x"] * count, ["joined"], axis=1), node("Tanh", ["joined"], ["y"])]
    return model(nodes, [2, 3])


def many_terms(count):
    parts = [node("Softmax", [f"p{n - 1}" if n else "x"], [f"p{n}"]) for n in range(count)]
    return model([*parts, node("Sum", [f"p{n}" for n in range(count)], ["y"])], [2, 3])


def many_outputs(count):
    names = [f"y{n}" for n in range(count)]
    return model([node("Split", ["x"], names, num_outputs=count, axis=1)], [2, count], names)


def wide_pool(size):
    layer = node("AveragePool", ["x"], ["y"], kernel_shape=[size] * 2, pads=[size // 2] * 4)
    return model([layer], [1, 3, 4, 4])


def wide_convolution(size, groups=1):
    layer = node("Conv", ["x", "w"], ["y"], group=groups, pads=[size // 2] * 4)
    return model([layer], [1, 2, 4, 4], w=noise(2, 2 // groups, size, size))


def wide_depthwise(size):
    return wide_convolution(size, groups=2)


def long_depthwise(size):
    layer = node("Conv", ["x", "w"], ["y"], group=2)
    return model([layer], [1, 2, size + 8], w=noise(2, 1, size))


def long_stride(size):
    layer = node("ConvTranspose", ["x", "w"], ["y"], strides=[size] * 2)
    return model([layer], [1, 2, 2, 2], w=noise(2, 2, size, size))


def many_groups(count):
    layer = node("Conv", ["x", "w"], ["y"], group=count)
    return model([layer], [1, 2 * count, 4, 4], w=noise(3 * count, 2, 3, 3))


def wide_resize(size):
    layer = node("Resize", ["x", "", "", "to"], ["y"], mode="cubic", antialias=1)
    return model([layer], [1, 1, size, size], to=np.int64([1, 1, 2, 2]))


def deep_volume(size):
    return model(
        [node("Conv", ["x", "w"], ["y"])], [1, 2, size + 1, 2, 2], w=noise(2, 2, size, 1, 1)
    )


def deep_branches(depth):
    inner = node("Neg", ["x"], ["innermost"])
    for n in range(depth):
        other = branch(node("Abs", ["x"], [f"other{n}"]))
        inner = node("If", ["flag"], [f"y{n}"], then_branch=branch(inner), else_branch=other)
    return model([node("IsNaN", ["x"], ["flag"]), inner], [], inner.output)


def deep_loops(depth):
    inner = node("Neg", ["v0"], ["w0"])
    for n in range(depth):
        arguments = [ValueInfoProto(name=f"{name}{n}") for name in "igv"]
        body = helper.make_graph(
            [inner], "body", arguments, [arguments[1], ValueInfoProto(name=f"w{n}")]
        )
        inner = node(
            "Loop", ["one", "", f"v{n + 1}" if n + 1 < depth else "x"], [f"w{n + 1}"], body=body
        )
    return model([inner], [3], inner.output, one=np.int64(1))
