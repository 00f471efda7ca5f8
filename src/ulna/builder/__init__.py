"""Building a graph in Python, layer by layer."""

from ulna.builder.arithmetic import Arithmetic
from ulna.builder.control import Control
from ulna.builder.images import Images
from ulna.builder.movement import Movement
from ulna.builder.normalization import Normalization
from ulna.builder.recurrent import Recurrent
from ulna.builder.walk import LayerView, walk

__all__ = ["Builder", "LayerView", "walk"]


class Builder(Arithmetic, Images, Normalization, Movement, Recurrent, Control):
    """Builds a `Graph`, one layer for each method call.

        b = ulna.Builder()
        image = b.input("image", ["batch", 28, 28, 1])
        features = b.relu(b.conv(image / 255, weights, bias, padding="same"))
        graph = b.build(scores=b.softmax(b.mean(features, [1, 2])))

    An operand is a `Value`, an array or a number. Every layer also takes a `name`, and the
    `quantization` of its result. Without a quantization, quantized operands give a float32 result,
    except that a layer that only moves or selects elements keeps its input's quantization.
    Invalid shapes, types or parameters raise a `ModelError` as the layer is added.
    """
