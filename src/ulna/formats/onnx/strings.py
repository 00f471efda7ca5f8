"""Replacing a model's strings with integer ids, before its layers are translated.

Ulna's tensors are numeric. Class labels and categories are only moved, compared and looked up,
so a model gives the same answers when each string is replaced by its index in one table, the
vocabulary. Any other integer stands for a string that the model does not mention. A layer that
needs the characters themselves is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np

from ulna.errors import ModelError
from ulna.formats.onnx.declarations import INT64_CODE, STRING_CODE, tensor_info, tensor_type_in
from ulna.formats.onnx.messages import (
    AttributeProto,
    GraphProto,
    NodeProto,
    TensorProto,
    message,
    plain_domain,
)
from ulna.formats.onnx.registry import CLASSICAL
from ulna.formats.onnx.structure import describe, execution_order, names_read

# Operators that only move elements: their outputs are strings if any input is.
_MOVING = {
    *("ArrayFeatureExtractor", "Compress", "Concat", "Expand", "Flatten", "Gather"),
    *("GatherElements", "GatherND", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Tile"),
    *("Transpose", "Unsqueeze", "Where", "Optional", "OptionalGetElement", "ConcatFromSequence"),
    *("SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert", "SplitToSequence"),
}
# Operators that give the same numbers for ids as they would for the strings.
_INSPECTING = {"Equal", "OptionalHasElement", "SequenceLength", "Shape", "Size"}
# By operator: the attribute that lists strings, and the one that lists integers in its place.
_CLASS_LABELS = {
    "LinearClassifier": ("classlabels_strings", "classlabels_ints"),
    "SVMClassifier": ("classlabels_strings", "classlabels_ints"),
    "TreeEnsembleClassifier": ("classlabels_strings", "classlabels_int64s"),
}
_LOOKUP_KEYS = {
    "LabelEncoder": ("keys_strings", "keys_int64s"),
    "OneHotEncoder": ("cats_strings", "cats_int64s"),
    "TfIdfVectorizer": ("pool_strings", "pool_int64s"),
}


class StringEncoder:
    """Rewrites `graph` in place.

    `ids` is the vocabulary. `tensors` names the tensors that hold ids, and `refused` has the
    layers that cannot work on ids.
    """

    def __init__(self, graph: GraphProto) -> None:
        self.ids: dict[str, int] = {}
        self.tensors: set[str] = set()
        self.refused: set[NodeProto] = set()
        self._encode(_vocabulary(graph))
        self.tensors |= {tensor.name for tensor in graph.initializer if self._encode_tensor(tensor)}
        for info in (*graph.input, *graph.output):
            if (declared := tensor_type_in(info.type)) and declared.elem_type == STRING_CODE:
                declared.elem_type = INT64_CODE
                self.tensors.add(info.name)
        # What follows a refused layer has unknown types, and is never translated.
        lost: set[str] = set()
        for position in execution_order(graph.node):
            node = graph.node[position]
            if is_reached := lost.isdisjoint(names_read(node)):
                self._rewrite(node)
            if not is_reached or node in self.refused:
                lost.update(node.output)
        for info in graph.output:
            if info.type is None and info.name in self.tensors:
                info.type = tensor_info(info.name, INT64_CODE).type

    def _rewrite(self, node: NodeProto) -> None:
        """Encode the node's attributes, and record whether it gives strings or must be refused."""
        reads = not self.tensors.isdisjoint(names_read(node))
        operator = node.op_type if plain_domain(node.domain) in ("", CLASSICAL) else None
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if operator == "CategoryMapper" or "classes_strings" in attributes:
            _as_label_encoder(node, attributes, reads)
            operator, attributes = "LabelEncoder", {each.name: each for each in node.attribute}
        gives = reads and operator in _MOVING
        if operator in _LOOKUP_KEYS:
            has_keys = self._encode_list(attributes, *_LOOKUP_KEYS[operator])
            if keys := attributes.get("keys_tensor"):
                has_keys = self._encode_tensor(keys.t)
            if has_keys != reads:
                self.refused.add(node)
            gives = operator == "LabelEncoder" and self._encode_values(node, attributes)
        elif operator in _CLASS_LABELS and not reads:
            if self._encode_list(attributes, *_CLASS_LABELS[operator]):
                self.tensors.update(node.output[:1])
        elif operator == "Optional" and not reads and "type" in attributes:
            declared = tensor_type_in(attributes["type"].tp)
            gives = declared is not None and declared.elem_type == STRING_CODE
        elif operator == "Constant":
            gives = any(map(self._encode_constant, node.attribute))
        elif operator == "Cast" and reads and attributes["to"].i == STRING_CODE:
            attributes["to"].i, gives = INT64_CODE, True
        elif reads and not gives and operator not in _INSPECTING:
            self.refused.add(node)
        if gives:
            self.tensors.update(filter(None, node.output))

    def _encode(self, strings: Iterable[str]) -> list[int]:
        return [self.ids.setdefault(string, len(self.ids)) for string in strings]

    def _encode_tensor(self, tensor: TensorProto | None) -> bool:
        """Like the other `_encode_` methods, it returns whether there were strings to encode."""
        if tensor is None or tensor.data_type != STRING_CODE:
            return False
        ids = np.array(self._encode(tensor.string_data), "<i8")
        tensor.data_type, tensor.raw_data = INT64_CODE, memoryview(ids.tobytes())
        return True

    def _encode_list(self, attributes: dict[str, AttributeProto], old: str, new: str) -> bool:
        """Turn the strings attribute `old` into the integers attribute `new`."""
        if old not in attributes:
            return False
        attribute = attributes[old]
        # An attribute of type 0 is read as whatever type is asked for.
        attribute.name, attribute.type, attribute.ints = new, 0, self._encode(attribute.strings)
        return True

    def _encode_constant(self, attribute: AttributeProto) -> bool:
        if attribute.name == "value_string":
            attribute.name, attribute.type = "value_int", 0
            (attribute.i,) = self._encode([attribute.s])
            return True
        listed = self._encode_list({attribute.name: attribute}, "value_strings", "value_ints")
        return listed or self._encode_tensor(attribute.t)

    def _encode_values(self, node: NodeProto, attributes: dict[str, AttributeProto]) -> bool:
        """The values of a `LabelEncoder`, and its default."""
        tensors = [attributes[n].t for n in ("values_tensor", "default_tensor") if n in attributes]
        encoded = [self._encode_tensor(tensor) for tensor in tensors]
        if not any([*encoded, self._encode_list(attributes, "values_strings", "values_int64s")]):
            return False
        default = attributes["default_string"].s if "default_string" in attributes else "_Unused"
        # Of two attributes with one name, the later counts.
        number = message(AttributeProto, name="default_int64", i=self._encode([default])[0])
        node.attribute = [*node.attribute, number]
        return True


def _vocabulary(graph: GraphProto) -> Iterator[str]:
    """The strings of a graph, in an order that depends only on the order of the file.

    The last classifier's labels come first, so that a label's id is its column in the scores.
    """
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for attribute in reversed(attributes):
        if attribute.name == "classlabels_strings":
            yield from attribute.strings
    for tensor in (*graph.initializer, *filter(None, (each.t for each in attributes))):
        yield from tensor.string_data
    for attribute in attributes:
        if attribute.name.endswith(("_string", "_strings")):
            yield from attribute.strings if attribute.name.endswith("s") else [attribute.s]


def _as_label_encoder(
    node: NodeProto, attributes: dict[str, AttributeProto], reads_strings: bool
) -> None:
    """Give `CategoryMapper`, or version 1 of `LabelEncoder`, the attributes of later versions.

    Both map strings to integers or the reverse, depending on the type of their input.
    """
    strings = attributes.pop("cats_strings", None) or attributes.pop("classes_strings", None)
    if strings is None:
        raise ModelError(f"{describe(node)} lists no strings")
    positions = message(AttributeProto, ints=list(range(len(strings.strings))))
    numbers = attributes.pop("cats_int64s", positions)
    strings.name = "keys_strings" if reads_strings else "values_strings"
    numbers.name = "values_int64s" if reads_strings else "keys_int64s"
    node.attribute = [*attributes.values(), strings, numbers]
