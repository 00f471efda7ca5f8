"""Seeded random models whose output sizes are formulas of their input sizes.

Each function draws one `Case`. `disagreements` runs it on several input shapes, with the shapes
fixed in the file and with them open, and compares both with ONNX Runtime.

The draws avoid the cases, listed in docs/onnx.md, in which ONNX Runtime contradicts the standard.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import ulna
from tests.support.onnx_operator import session

INT64_MAX = 2**63 - 1
SCALES = (0.1, 0.25, 0.3, 1 / 3, 0.5, 0.6, 2 / 3, 0.7, 0.9, 1, 1.05, 1.1, 1.3, 1.5, 1.7, 2, 2.3, 3)
AUTO_PADS = ("NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
TRANSFORMS = (
    *("asymmetric", "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel"),
    *("tf_half_pixel_for_nn", "align_corners", "tf_crop_and_resize"),
)


class Case:
    """A float32 input `x`, whose axes of size None vary, and the nodes that read it."""

    def __init__(self, shape, opset=19):
        self.shape, self.opset, self.nodes, self.constants = shape, opset, [], []

    def add(self, name, *inputs, outputs=1, **attributes):
        """Append a node. An input is a name, None if it is absent, or a constant's value."""
        results = [f"t{len(self.nodes)}_{n}" for n in range(outputs)]
        self.nodes.append(helper.make_node(name, map(self._name, inputs), results, **attributes))
        return results[0]

    def _name(self, value):
        if value is None or isinstance(value, str):
            return value or ""
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"c{len(self.constants)}"))
        return self.constants[-1].name

    def size(self, axis, keep=True):
        return self.add("Gather", self.add("Shape", "x"), [axis] if keep else axis)

    def model(self, shape=None):
        shape = shape or [size or f"n{axis}" for axis, size in enumerate(self.shape)]
        inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, shape)]
        outputs = map(helper.make_empty_tensor_value_info, self.nodes[-1].output)
        graph = helper.make_graph(self.nodes, "case", inputs, list(outputs), self.constants)
        opsets = [helper.make_opsetid("", self.opset)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def __str__(self):
        arrays = {c.name: numpy_helper.to_array(c) for c in self.constants}
        shown = {name: a.tolist() if a.size < 9 else a.shape for name, a in arrays.items()}
        return f"opset {self.opset}: " + "; ".join(
            f"{node.op_type}{[shown.get(name, name) for name in node.input]} "
            + str({a.name: helper.get_attribute_value(a) for a in node.attribute})
            for node in self.nodes
        )


class Draw(NamedTuple):
    random: np.random.Generator

    def one_of(self, *options):
        return options[self.random.integers(len(options))]

    def integer(self, low, high):
        return int(self.random.integers(low, high + 1))

    def integers(self, low, high, count):
        return [self.integer(low, high) for _ in range(count)]

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)


def resize(draw):
    case = Case((1, 2, None, None))
    mode, transform = draw.one_of("nearest", "linear", "cubic"), draw.one_of(*TRANSFORMS)
    attributes = {"mode": mode, "coordinate_transformation_mode": transform}
    if mode == "nearest":
        roundings = "floor", "ceil", "round_prefer_floor", "round_prefer_ceil"
        attributes["nearest_mode"] = draw.one_of(*roundings)
    else:
        attributes["antialias"] = draw.one_of(0, 0, 1)
    if mode == "cubic":
        attributes["exclude_outside"] = draw.integer(0, 1)
        attributes["cubic_coeff_a"] = draw.one_of(-0.75, -0.5)
    if transform == "tf_half_pixel_for_nn":
        # It is meant for nearest mode. Renormalized filters differ at the far edge.
        attributes |= {"antialias": 0, "exclude_outside": 0}
    region = None
    if transform == "tf_crop_and_resize":
        region = [draw.one_of(0.0, 0.21, -0.13) for _ in "hw"]
        region += [draw.one_of(1.0, 0.83, 1.17) for _ in "hw"]
        attributes["extrapolation_value"] = 7.0
        target = [[draw.one_of(0.3, 0.7, 2.0, 2.3) for _ in "hw"]]
    elif draw.integer(0, 2):
        target = [[float(draw.one_of(*SCALES)) for _ in "hw"]]
    else:
        target = [None, draw.integers(1, 24, 2)]
        policies = "stretch", "not_larger", "not_smaller"
        attributes["keep_aspect_ratio_policy"] = draw.one_of(*policies)
    case.add("Resize", "x", region, *target, axes=[2, 3], **attributes)
    return case


def legacy_resize(draw):
    case = Case((1, 2, None, None), draw.one_of(7, 9, 10))
    allowed = [scale for scale in SCALES if scale >= 1 or case.opset == 10]
    scales = [1.0, 1.0, *(float(draw.one_of(*allowed)) for _ in "hw")]
    mode = draw.one_of("nearest", "linear")
    if case.opset == 7:
        case.add("Upsample", "x", mode=mode, scales=scales)
    else:
        case.add("Upsample" if case.opset == 9 else "Resize", "x", scales, mode=mode)
    return case


def _window(draw, rank, kernel, dilates=True):
    attributes = {"strides": draw.integers(1, 4, rank), "auto_pad": draw.one_of(*AUTO_PADS)}
    if attributes["auto_pad"].startswith("SAME"):
        attributes["strides"] = [draw.integer(1, taps) for taps in kernel]
    elif dilates and draw.integer(0, 1):
        attributes["dilations"] = draw.integers(1, 3, rank)
    if attributes["auto_pad"] == "NOTSET":
        attributes["pads"] = [draw.integer(0, taps - 1) for taps in kernel * 2]
    return attributes


def pool(draw):
    name, rank = draw.one_of("MaxPool", "AveragePool", "LpPool"), draw.integer(1, 2)
    case, kernel = Case((1, 2, *[None] * rank), draw.one_of(18, 19, 22)), draw.integers(1, 4, rank)
    attributes = _window(draw, rank, kernel, name != "AveragePool" or case.opset > 18)
    ceil_mode = draw.integer(0, 1)
    if name == "AveragePool":
        attributes["count_include_pad"] = draw.integer(0, 1)
        ceil_mode *= not (attributes["count_include_pad"] and "dilations" in attributes)
    if name == "MaxPool" and draw.integer(0, 1):
        attributes |= {"outputs": 2, "storage_order": draw.integer(0, 1)}
    case.add(name, "x", kernel_shape=kernel, ceil_mode=ceil_mode, **attributes)
    return case


def conv(draw):
    rank = draw.integer(1, 2)
    case, kernel = Case((1, 2, *[None] * rank)), draw.integers(1, 4, rank)
    case.add("Conv", "x", draw.normal(3, 2, *kernel), **_window(draw, rank, kernel))
    return case


def conv_transpose(draw):
    rank = draw.integer(1, 2)
    case, kernel = Case((1, 2, *[None] * rank)), draw.integers(1, 4, rank)
    attributes = _window(draw, rank, kernel)
    if draw.integer(0, 1):
        attributes["output_padding"] = [draw.integer(0, s - 1) for s in attributes["strides"]]
    if not draw.integer(0, 2):
        attributes["output_shape"] = draw.integers(4, 24, rank)
    case.add("ConvTranspose", "x", draw.normal(2, 3, *kernel), draw.normal(3), **attributes)
    return case


def slice_(draw):
    case = Case((2, None))

    def bound():
        if draw.integer(0, 3):
            extremes = INT64_MAX, -INT64_MAX, -INT64_MAX - 1, 2**31 - 1, -(2**31)
            return [draw.one_of(*draw.integers(-12, 12, 10), *extremes)]
        return case.add("Sub", case.add("Div", case.size(1), [2]), [draw.integer(0, 9)])

    case.add("Slice", "x", bound(), bound(), [1], [draw.one_of(1, 1, 2, 3, -1, -1, -2, -5)])
    return case


def range_(draw):
    case = Case((None,))
    size = case.size(0, keep=False)
    if draw.integer(0, 1):
        ends, step = [draw.integer(-5, 9), size], draw.one_of(1, 2, 3, 7)
    else:
        size = case.add("Cast", size, to=TensorProto.FLOAT)
        size = case.add("Mul", size, draw.one_of(0.1, 0.3)) if draw.integer(0, 1) else size
        ends, step = [draw.one_of(0.0, 0.5, -1.0), size], draw.one_of(1.0, 2.0, 0.1, 0.3, 0.5)
    case.add("Range", *((*ends, step) if draw.integer(0, 1) else (*ends[::-1], -step)))
    return case


def split(draw):
    case, count = Case((2, None), draw.one_of(13, 18)), draw.integer(1, 5)
    attributes = {"num_outputs": count} if case.opset == 18 else {}
    case.add("Split", "x", outputs=count, axis=1, **attributes)
    return case


def pad(draw):
    case, mode = Case((None, None)), draw.one_of("constant", "reflect", "edge", "wrap")
    case.add("Pad", "x", draw.integers(-3, 6, 4), 1.5, mode=mode)
    return case


def stft(draw):
    case, length = Case((1, None, 1)), draw.integer(1, 9)
    window = draw.normal(length) if draw.integer(0, 1) else None
    case.add("STFT", "x", draw.integer(1, 5), window, length, onesided=draw.integer(0, 1))
    return case


def dft(draw):
    case, inverse = Case((1, None, draw.integer(1, 2)), 17), draw.integer(0, 1)
    length = draw.one_of(None, draw.integer(1, 12))
    case.add("DFT", "x", length, inverse=inverse, onesided=0 if inverse else draw.integer(0, 1))
    return case


def col2im(draw):
    """The columns come from a convolution with the same window, so that their number fits."""
    case, kernel = Case((1, 1, None, None)), draw.integers(1, 3, 2)
    window = {"strides": draw.integers(1, 3, 2), "dilations": draw.integers(1, 2, 2)}
    window["pads"] = draw.integers(0, 2, 4)
    patches = case.add("Conv", "x", draw.normal(2 * kernel[0] * kernel[1], 1, *kernel), **window)
    columns = case.add("Reshape", patches, [0, 0, -1])
    case.add("Col2Im", columns, case.add("Shape", "x", start=2), kernel, **window)
    return case


def center_crop_pad(draw):
    case = Case((None, 2, None))
    case.add("CenterCropPad", "x", draw.integers(1, 20, 2), axes=draw.one_of([0, 2], [-1, 0]))
    return case


def _as_length(case, number):
    """End with `number` as a tensor's length and as its elements."""
    length = case.add("Add", case.add("Abs", number), [1])
    case.add("Expand", number, length)
    return case


def float_arithmetic(draw):
    case = Case((None,))
    dtype = draw.one_of(TensorProto.FLOAT, TensorProto.FLOAT, TensorProto.DOUBLE)
    size = case.add("Cast", case.add("Sub", case.size(0), [draw.one_of(0, 0, 11)]), to=dtype)
    factor = case.add("Cast", [float(draw.one_of(*SCALES))], to=dtype)
    size = case.add(draw.one_of("Mul", "Div"), size, factor)
    if rounding := draw.one_of("Floor", "Ceil", "Round", None):
        size = case.add(rounding, size)
    return _as_length(case, case.add("Cast", size, to=TensorProto.INT64))


def integer_arithmetic(draw):
    case = Case((None, None))
    number = case.add("Sub", case.size(0), [draw.integer(0, 15)])
    for _ in range(draw.integer(1, 3)):
        other = [draw.one_of(-7, -3, -2, -1, 2, 3, 8)]
        if not draw.integer(0, 3):
            other = case.add("Mul", case.add("Add", case.size(1), [1]), other)
        name = draw.one_of("Div", "Div", "Mod", "Mod", "Mul", "Sub", "Min", "Max")
        attributes = {"fmod": draw.integer(0, 1)} if name == "Mod" else {}
        number = case.add(name, number, other, **attributes)
    return _as_length(case, case.add("Mod", number, [97], fmod=1))


FAMILIES = (
    *(resize, legacy_resize, pool, conv, conv_transpose, slice_, range_, split, pad, stft, dft),
    *(col2im, center_crop_pad, float_arithmetic, integer_arithmetic),
)


def _difference(model, x, expected):
    try:
        results = model().run(x).values()
    except ulna.UlnaError as error:
        return repr(error)
    for actual, wanted in zip(results, expected, strict=True):
        if actual.shape != wanted.shape:
            return f"shape {actual.shape}, not {wanted.shape}"
        if not np.allclose(actual, wanted, 1e-3, 1e-3, equal_nan=True):
            return f"values {actual.ravel()[:8]}, not {wanted.ravel()[:8]}"
    return None


def disagreements(family, seed, backend, runs=6, static_runs=2):
    """How many runs ONNX Runtime accepted, and a description of each that Ulna got wrong."""
    draw = Draw(np.random.default_rng(seed))
    case, compared, found, loaded = family(draw), 0, [], {}

    def load(shape=None):
        if shape not in loaded:
            options = {"backends": [backend], "threads": 1, "cache_dir": False}
            loaded[shape] = ulna.load(case.model(shape), **options)
        return loaded[shape]

    peer = None
    for _ in range(runs):
        lengths = (draw.one_of(*draw.integers(1, 16, 3), draw.integer(2, 9) * 10) for _ in range(9))
        x = draw.normal(*(size or next(lengths) for size in case.shape))
        try:
            peer = peer or session(case.model())
            expected = peer.run(None, {"x": x})
        except Exception:  # ONNX Runtime's errors have no base class of their own.
            continue
        # Ulna refuses a window that is far larger than its input, and pads a maximum with -inf.
        if family is pool and (not expected[0].size or expected[0].min() < -1e38):
            continue
        compared += 1
        models = {"dynamic": load}
        if compared <= static_runs:
            models["static"] = lambda shape=x.shape: load(shape)
        for kind, model in models.items():
            if difference := _difference(model, x, expected):
                found.append(f"{kind} {x.shape}: {difference}; seed {seed}, {case}")
    return compared, found
