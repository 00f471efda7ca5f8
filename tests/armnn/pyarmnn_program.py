"""One PyArmNN program, which runs on Debian's library and on Ulna's: `program.py FOLDER MODEL`.

It builds a network round each of Arm NN's layers, runs it, and leaves the results in the folder.
"""

import json
import sys
from pathlib import Path

import numpy as np

IMAGE = (2, 4, 6, 8)
PADS = {"PadLeft": 1, "PadRight": 2, "PadTop": 0, "PadBottom": 1, "StrideX": 2, "StrideY": 1}


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


class Program:
    def __init__(self, ann, folder, save=None):
        self.ann, self.folder, self.save = ann, Path(folder), save
        self.runtime = ann.IRuntime(ann.CreationOptions())
        self.random = np.random.default_rng(0)

    def describe(self, kind, **members):
        descriptor = getattr(self.ann, f"{kind}Descriptor")()
        for name, value in members.items():
            value = getattr(self.ann, value) if isinstance(value, str) else value
            setattr(descriptor, f"m_{name}", value)
        return descriptor

    def info(self, shape, data_type="Float32", *steps):
        shape = self.ann.TensorShape(tuple(shape))
        return self.ann.TensorInfo(shape, getattr(self.ann, f"DataType_{data_type}"), *steps)

    def tensor(self, array, *held):
        """`array` is an array, or the shape of some noise."""
        if isinstance(array, tuple):
            array = self.random.normal(size=array).astype(np.float32)
        return self.ann.ConstTensor(self.info(array.shape, *held), array)

    def stored(self, shape, dtype, *held):
        low, high = max(np.iinfo(dtype).min, -2000), min(np.iinfo(dtype).max, 2000)
        return self.tensor(self.random.integers(low, high, shape).astype(dtype), *held)

    def optimized(self, network):
        backends = [self.ann.BackendId("CpuAcc"), self.ann.BackendId("CpuRef")]
        spec, options = self.runtime.GetDeviceSpec(), self.ann.OptimizerOptions()
        return self.runtime.LoadNetwork(self.ann.Optimize(network, backends, spec, options)[0])[0]

    def layer(self, label, kind, arguments, inputs, *outputs):
        """Inputs are tensors or shapes; outputs are infos or shapes, or None if not wanted."""
        ann, network = self.ann, self.ann.INetwork()
        layer = getattr(network, f"Add{kind}Layer")(*arguments, label)
        inputs = [self.tensor(x) if isinstance(x, tuple | np.ndarray) else x for x in inputs]
        for n, tensor in enumerate(inputs):
            slot = network.AddInputLayer(10 + n, f"x{n}").GetOutputSlot(0)
            slot.SetTensorInfo(tensor.GetInfo())
            slot.Connect(layer.GetInputSlot(n))
        bindings = []
        for n, info in enumerate(outputs):
            info = self.info(info) if isinstance(info, tuple) else info
            layer.GetOutputSlot(n).SetTensorInfo(info)
            layer.GetOutputSlot(n).Connect(network.AddOutputLayer(n, f"y{n}").GetInputSlot(0))
            bindings.append((n, info))
        if self.save:
            self.save(network, self.folder / f"{label}.armnn")
        number, results = self.optimized(network), ann.make_output_tensors(bindings)
        self.runtime.EnqueueWorkload(number, list(enumerate(inputs, 10)), results)
        self.runtime.UnloadNetwork(number)
        named = {f"x{n}": tensor.get_memory_area() for n, tensor in enumerate(inputs)}
        named |= {f"y{n}": x for n, x in enumerate(ann.workload_tensors_to_ndarray(results))}
        np.savez(self.folder / f"{label}.npz", **named)

    def simple(self, label, kind, inputs, *outputs, **members):
        self.layer(label, kind, [self.describe(kind, **members)], inputs, *outputs)

    def elementwise(self):
        positive = np.abs(noise(3, 5)) + 0.1
        for name in (
            "Sigmoid",
            "TanH",
            "Linear",
            "ReLu",
            "BoundedReLu",
            "SoftReLu",
            "LeakyReLu",
            "Abs",
            "Sqrt",
            "Square",
        ):
            x, function = positive if name == "Sqrt" else (3, 5), f"ActivationFunction_{name}"
            self.simple(name, "Activation", [x], (3, 5), Function=function, A=0.7, B=-0.3)
        for name in ("Abs", "Exp", "Sqrt", "Rsqrt", "Neg"):
            operation = f"UnaryOperation_{name}"
            self.simple(
                f"unary {name}", "ElementwiseUnary", [positive], (3, 5), Operation=operation
            )
        for kind in ("Addition", "Subtraction", "Multiplication", "Division", "Maximum", "Minimum"):
            self.layer(kind, kind, [], [(2, 1, 5), (2, 3, 1)], (2, 3, 5))
        self.layer("Prelu", "Prelu", [], [IMAGE, (1, 1, 1, 8)], IMAGE)
        self.layer("Floor", "Floor", [], [(3, 5)], (3, 5))
        byte = ("QAsymmU8", 0.02, 100)
        self.layer("Quantize", "Quantize", [], [(3, 5)], self.info((3, 5), *byte))
        self.layer("Dequantize", "Dequantize", [], [self.stored((3, 5), np.uint8, *byte)], (3, 5))
        self.simple("Softmax", "Softmax", [(3, 5)], (3, 5), Beta=2.0)
        descriptor = self.describe("Softmax", Beta=0.5, Axis=1)
        self.layer("LogSoftmax", "LogSoftmax", [descriptor], [IMAGE], IMAGE)
        self.simple("Mean", "Mean", [IMAGE], (2, 1, 6, 1), Axis=[1, 3], KeepDims=True)
        self.simple("Mean of all", "Mean", [IMAGE], (1,))
        found, function = self.info((2, 6, 8), "Signed32"), "ArgMinMaxFunction_Max"
        self.simple("ArgMax", "ArgMinMax", [IMAGE], found, Function=function, Axis=1)
        for label, transposed, shape in (("", False, (24, 3)), (" transposed", True, (3, 24))):
            descriptor = self.describe(
                "FullyConnected", BiasEnabled=True, TransposeWeightMatrix=transposed
            )
            arguments = descriptor, self.tensor(shape), self.tensor((3,))
            self.layer(
                f"FullyConnected{label}", "FullyConnected", arguments, [(2, 2, 3, 4)], (2, 3)
            )

    def movement(self):
        ann, byte = self.ann, ("QAsymmU8", 0.02, 100)
        order = ann.PermutationVector((1, 3, 0, 2))
        self.simple("Permute", "Permute", [IMAGE], (6, 2, 8, 4), DimMappings=order)
        self.simple("Reshape", "Reshape", [IMAGE], (8, 48), TargetShape=ann.TensorShape((8, 48)))
        self.simple("Slice", "Slice", [(4, 6)], (2, 3), Begin=[1, 2], Size=[2, 3])
        ranges = {"Begin": [1, 3, -1, 1], "End": [2, 3, 0, 2], "Stride": [1, 1, -2, 3]}
        masks = {"BeginMask": 2, "EndMask": 8, "ShrinkAxisMask": 1}
        self.simple("StridedSlice", "StridedSlice", [IMAGE], (3, 3, 3), **ranges, **masks)
        pads = {"PadList": [(1, 0), (2, 3)], "PadValue": 7.0}
        self.simple("Pad", "Pad", [(2, 3)], (3, 8), **pads)
        self.simple(
            "Pad bytes",
            "Pad",
            [self.stored((2, 3), np.uint8, *byte)],
            self.info((3, 8), *byte),
            **pads,
        )
        each = ann.TensorShape((2, 4))
        self.simple("Stack", "Stack", [(2, 4)] * 3, (2, 3, 4), Axis=1, NumInputs=3, InputShape=each)
        shapes = [(2, 1, 3), (2, 4, 3)]
        descriptor = ann.CreateDescriptorForConcatenation([ann.TensorShape(s) for s in shapes], 1)
        self.layer("Concat", "Concat", [descriptor], shapes, (2, 5, 3))
        views = ann.SplitterDescriptor(2, 2)
        for view, box in enumerate((((0, 2), (0, 3)), ((2, 2), (1, 5)))):
            for axis, (origin, size) in enumerate(box):
                views.SetViewOriginCoord(view, axis, origin)
                views.SetViewSize(view, axis, size)
        self.layer("Splitter", "Splitter", [views], [(4, 6)], (2, 3), (2, 5))
        indices = self.tensor(np.int32([[3, 0], [1, 1]]), "Signed32")
        self.simple("Gather", "Gather", [(4, 6), indices], (2, 2, 6))
        self.simple("Fill", "Fill", [self.tensor(np.int32([2, 3]), "Signed32")], (2, 3), Value=1.5)
        self.layer("Constant", "Constant", [self.tensor((2, 3))], [], (2, 3))

    def images(self, layout):
        def laid(*shape):
            return shape if layout == "NHWC" else (shape[0], shape[3], *shape[1:3])

        def layer(label, kind, held, shape, result, **members):
            descriptor = self.describe(kind, DataLayout=f"DataLayout_{layout}", **members)
            self.layer(
                f"{label} {layout}", kind, [descriptor, *held], [laid(*shape)], laid(*result)
            )

        biased = {"BiasEnabled": True, **PADS}
        held = self.tensor(laid(5, 2, 3, 8)), self.tensor((5,))
        layer("Convolution", "Convolution2d", held, IMAGE, (2, 3, 4, 5), DilationY=2, **biased)
        layer("Transposed", "TransposeConvolution2d", held, (1, 4, 6, 8), (1, 4, 10, 5), **biased)
        held = self.tensor((2, 8, 2, 3)), self.tensor((16,))
        layer(
            "Depthwise", "DepthwiseConvolution2d", held, IMAGE, (2, 4, 3, 16), DilationX=2, **biased
        )
        for name, method in (("Max", "Exclude"), ("Average", "Exclude"), ("L2", "IgnoreValue")):
            options = {
                "PoolType": f"PoolingAlgorithm_{name}",
                "PaddingMethod": f"PaddingMethod_{method}",
            }
            options |= {
                "PoolWidth": 4,
                "PoolHeight": 2,
                "OutputShapeRounding": "OutputShapeRounding_Ceiling",
            }
            layer(f"Pool {name}", "Pooling2d", (), IMAGE, (2, 4, 4, 8), **options, **PADS)
        window = {"PoolWidth": 2, "PoolHeight": 2, "StrideX": 2, "StrideY": 2}
        layer("Pool over padding", "Pooling2d", (), IMAGE, (2, 4, 3, 8), PadTop=4, **window)
        layer("Pool global", "Pooling2d", (), IMAGE, (2, 1, 1, 8), PoolWidth=6, PoolHeight=4)
        for method in ("Bilinear", "NearestNeighbor"):
            for flag in ({}, {"AlignCorners": True}, {"HalfPixelCenters": True}):
                options = {
                    "TargetHeight": 7,
                    "TargetWidth": 5,
                    "Method": f"ResizeMethod_{method}",
                    **flag,
                }
                layer(
                    f"Resize {method} {''.join(flag)}", "Resize", (), IMAGE, (2, 7, 5, 8), **options
                )
        held = [self.tensor(x) for x in (noise(8), noise(8, seed=1) ** 2, (8,), (8,))]
        layer("BatchNorm", "BatchNormalization", held, IMAGE, IMAGE, Eps=0.1)
        layer(
            "InstanceNorm", "InstanceNormalization", (), IMAGE, IMAGE, Gamma=2.0, Beta=-1.0, Eps=0.1
        )
        layer("L2Norm", "L2Normalization", (), IMAGE, IMAGE, Eps=5.0)
        # Arm NN normalizes within channels as if every tensor were NCHW.
        for channel in ("Across", "Within")[: 1 + (layout == "NCHW")]:
            options = {"NormSize": 3, "Alpha": 0.3, "Beta": 0.6, "K": 2.0}
            options["NormChannelType"] = f"NormalizationAlgorithmChannel_{channel}"
            layer(f"Norm {channel}", "Normalization", (), IMAGE, IMAGE, **options)
        layer("DepthToSpace", "DepthToSpace", (), IMAGE, (2, 8, 12, 2), BlockSize=2)
        layer("SpaceToDepth", "SpaceToDepth", (), IMAGE, (2, 2, 3, 32), BlockSize=2)
        margins = [(1, 1), (0, 3)]
        layer(
            "SpaceToBatch",
            "SpaceToBatchNd",
            (),
            IMAGE,
            (12, 3, 3, 8),
            BlockShape=[2, 3],
            PadList=margins,
        )
        layer(
            "BatchToSpace",
            "BatchToSpaceNd",
            (),
            (12, 3, 3, 8),
            IMAGE,
            BlockShape=[2, 3],
            Crops=margins,
        )

    def quantized(self):
        x = self.stored(IMAGE, np.uint8, "QAsymmU8", 0.02, 120)
        held = (
            self.stored((5, 2, 3, 8), np.uint8, "QAsymmU8", 0.01, 130),
            self.stored((5,), np.int32, "Signed32", 0.0002, 0),
        )
        descriptor = self.describe(
            "Convolution2d", BiasEnabled=True, DataLayout="DataLayout_NHWC", **PADS
        )
        result = self.info((2, 4, 4, 5), "QAsymmU8", 0.2, 128)
        self.layer("Convolution bytes", "Convolution2d", [descriptor, *held], [x], result)
        other, result = (
            self.stored(IMAGE, np.uint8, "QAsymmU8", 0.03, 9),
            self.info(IMAGE, "QAsymmU8", 0.05, 50),
        )
        self.layer("Addition bytes", "Addition", [], [x, other], result)

    def detection(self):
        anchors = self.tensor(self.random.uniform(0.2, 0.8, (30, 4)).astype(np.float32))
        options = {
            "MaxDetections": 4,
            "NumClasses": 3,
            "NmsIouThreshold": 0.4,
            "NmsScoreThreshold": 0.1,
        }
        options |= {
            "ScaleX": 9.0,
            "ScaleY": 10.0,
            "ScaleW": 4.0,
            "ScaleH": 5.0,
            "DetectionsPerClass": 2,
        }
        for regular in (False, True):
            arguments = (
                self.describe("DetectionPostProcess", UseRegularNms=regular, **options),
                anchors,
            )
            shapes = (1, 4, 4), (1, 4), (1, 4), (1,)
            self.layer(
                f"Detection {regular}",
                "DetectionPostProcess",
                arguments,
                [(1, 30, 4), (1, 30, 4)],
                *shapes,
            )

    def lstm(self, label, coupled):
        parameters, tensors = (
            self.ann.LstmInputParams(),
            {"ProjectionWeights": (2, 5), "ProjectionBias": (2,)},
        )
        for gate in ("Input", "Forget", "Cell", "Output")[coupled:]:
            tensors |= {f"InputTo{gate}Weights": (5, 3), f"RecurrentTo{gate}Weights": (5, 2)}
            tensors[f"{gate}LayerNormWeights"] = (5,)
            vectors = (
                ["CellBias"] if gate == "Cell" else [f"{gate}GateBias", f"CellTo{gate}Weights"]
            )
            tensors |= dict.fromkeys(vectors, (5,))
        tensors = {name: self.tensor(shape) for name, shape in tensors.items()}
        for name, tensor in tensors.items():
            setattr(parameters, f"m_{name}", tensor)
        flags = dict.fromkeys(("PeepholeEnabled", "ProjectionEnabled", "LayerNormEnabled"), True)
        clips = {"ClippingThresCell": 0.8, "ClippingThresProj": 1.1}
        descriptor = self.describe("Lstm", ActivationFunc=4, CifgEnabled=coupled, **flags, **clips)
        states = (2, 2), (2, 5)
        self.layer(
            label,
            "Lstm",
            [descriptor, parameters],
            [(2, 3), *states],
            (2, 20 - 5 * coupled),
            *states,
            (2, 2),
        )

    def parsed(self, model):
        ann, parser = self.ann, self.ann.ITfLiteParser()
        network, graph = (
            parser.CreateNetworkFromBinaryFile(str(model)),
            parser.GetSubgraphCount() - 1,
        )
        names = (
            parser.GetSubgraphInputTensorNames(graph),
            parser.GetSubgraphOutputTensorNames(graph),
        )
        given = parser.GetNetworkInputBindingInfo(graph, names[0][0])
        wanted = parser.GetNetworkOutputBindingInfo(graph, names[1][0])
        number = self.optimized(network)
        profiler = self.runtime.GetProfiler(number)
        profiler.EnableProfiling(True)
        x = self.random.integers(-128, 127, list(given[1].GetShape())).astype(np.int8)
        results = ann.make_output_tensors([wanted])
        for _ in range(2):
            self.runtime.EnqueueWorkload(number, ann.make_input_tensors([given], [x]), results)
        np.savez(self.folder / "parsed.npz", y0=ann.workload_tensors_to_ndarray(results)[0])
        info = self.runtime.GetOutputTensorInfo(number, wanted[0])
        clock = json.loads(profiler.as_json())["ArmNN"]["inference_measurements_#1"][
            "Wall clock time_#1"
        ]
        return {
            "names": names,
            "ids": [given[0], wanted[0]],
            "output": [str(info.GetShape()), info.GetNumBytes(), info.IsQuantized()],
            "steps": [info.GetQuantizationScale(), info.GetQuantizationOffset()],
            "clock": [clock["type"], clock["unit"], len(clock["raw"])],
        }

    def defaults(self):
        """Each member of each descriptor that is a plain number."""
        descriptors = (name for name in dir(self.ann) if name.endswith("Descriptor"))
        made = {name: getattr(self.ann, name)() for name in descriptors}
        members = (
            (f"{name}.{m}", getattr(made[name], m))
            for name in made
            for m in dir(made[name])
            if m[:2] == "m_"
        )
        return {name: float(np.float32(x)) for name, x in members if isinstance(x, int | float)}

    def main(self, model):
        ann = self.ann
        self.elementwise()
        self.movement()
        self.images("NHWC")
        self.images("NCHW")
        self.quantized()
        self.detection()
        self.lstm("Lstm", coupled=False)
        self.lstm("Lstm coupled", coupled=True)
        facts = {
            "parsed": self.parsed(model),
            "quantize": [ann.quantize(x, 0.5, 3, "int8") for x in (1.25, -1.25, 0.7, 900.0)],
            "dequantize": ann.dequantize(200, 0.1, 7, "uint8"),
            "defaults": self.defaults(),
            "enums": {n: getattr(ann, n) for n in dir(ann) if isinstance(getattr(ann, n), int)},
            "classes": [name for name in dir(ann) if isinstance(getattr(ann, name), type)],
        }
        (self.folder / "facts.json").write_text(json.dumps(facts))


if __name__ == "__main__":
    import pyarmnn
    from real_armnn import save

    Program(pyarmnn, sys.argv[1], save).main(sys.argv[2])
