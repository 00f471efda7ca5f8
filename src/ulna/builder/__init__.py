"""Building a graph in Python, layer by layer."""

from ulna.builder.arithmetic import Arithmetic
from ulna.builder.control import Control
from ulna.builder.images import Images
from ulna.builder.movement import Movement
from ulna.builder.normalization import Normalization
from ulna.builder.recurrent import Recurrent
from ulna.builder.walk import Step, walk

__all__ = ["Builder", "Step", "walk"]


class Builder(Arithmetic, Images, Normalization, Movement, Recurrent, Control):
    """Makes a `Graph`.

        b = ulna.Builder()
        image = b.input("image", ["batch", 28, 28, 1])
        features = b.relu(b.conv(image / 255, weights, bias, padding="same"))
        graph = b.build(scores=b.softmax(b.mean(features, [1, 2])))

    An operand is a value, an array or a number. Every layer also takes a `name`, and the
    `quantization` of its result. Without one, a result is real, unless the layer only moves or
    selects elements. A layer that breaks a rule raises a `ModelError` at once.
    """
