"""ONNX functions: those that a model defines, and those that define standard operators."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ulna.errors import UnsupportedError
from ulna.formats.onnx.messages import (
    AttributeProto,
    FunctionProto,
    NodeProto,
    plain_domain,
)
from ulna.formats.onnx.node import Item, OnnxNode, TensorList
from ulna.formats.onnx.operators import translations
from ulna.formats.onnx.structure import nested
from ulna.formats.onnx.tensors import code_of
from ulna.limits import LAYERS, NESTING, OPERANDS


class Functions:
    """The functions that a model defines for itself."""

    def __init__(self, local: Sequence[FunctionProto]) -> None:
        self._local = {(plain_domain(f.domain), f.name, f.overload): f for f in local}
        self._sizes: dict[FunctionProto, int] = {}

    def local(self, node: NodeProto) -> FunctionProto | None:
        return self._local.get((plain_domain(node.domain), node.op_type, node.overload))

    def check_size(self, nodes: Iterable[NodeProto], depth: int = 0) -> int:
        """Count the nodes that inlining every call would give, and enforce the limits."""
        NESTING.check(depth, "functions call each other to")
        total = 0
        for node in (inner for outer in nodes for inner in nested(outer)):
            OPERANDS.check(max(len(node.input), len(node.output)), "a layer has")
            function = self.local(node)
            if function and function not in self._sizes:
                self._sizes[function] = self.check_size(function.node, depth + 1)
            total += 1 + (self._sizes[function] if function else 0)
        LAYERS.check(total, "the model has")
        return total

    def unknown_within(self, outer: NodeProto, opsets: Mapping[str, int]) -> list[NodeProto]:
        """The nodes that Ulna cannot run, in `outer`, its subgraphs and its callees."""
        unknown = []
        for node in nested(outer):
            is_translated = (plain_domain(node.domain), node.op_type) in translations()
            if function := self.local(node):
                unknown += [
                    n for inner in function.node for n in self.unknown_within(inner, opsets)
                ]
            elif not (is_translated or _function_schema(node, opsets)):
                unknown.append(node)
        return unknown


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """The `onnx` package's schema for an operator, or None if it has none."""
    import onnx

    domain = plain_domain(node.domain)
    version = opsets.get(domain, 1)
    if not (0 < version < 2**31 and onnx.defs.has(node.op_type, version, domain)):
        return None
    return onnx.defs.get_schema(node.op_type, version, domain)


def _function_schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    """The operator's schema if the standard defines the operator as a function, or else None."""
    schema = _schema(node, opsets)
    is_function = schema and (schema.has_function or schema.has_context_dependent_function)
    return schema if is_function else None


def is_default(node: OnnxNode, name: str) -> bool:
    """Whether an attribute only states the standard's default, as saved optimized models do."""
    import onnx

    schema = _schema(node.proto, node.scope.opsets)
    if schema is None or name not in schema.attributes:
        return False
    default = schema.attributes[name].default_value
    given = onnx.AttributeProto.FromString(bytes(node.attributes[name].encoded))
    value = onnx.helper.get_attribute_value
    return bool(default.type and given.type == default.type and value(given) == value(default))


def standard_function(node: OnnxNode) -> tuple[FunctionProto, list[AttributeProto]]:
    """The standard's function body for `node`, and the defaults of its attributes."""
    schema = _function_schema(node.proto, node.scope.opsets)
    if schema is None:
        raise UnsupportedError("Ulna has no such operator")
    node.ignore(*schema.attributes)
    fixed = schema.function_opset_versions
    versions = fixed or schema.context_dependent_function_opset_versions
    version = max((v for v in versions if v <= node.opset), default=min(versions))
    if fixed:
        body = schema.get_function_with_opset_version(version)
    else:
        types = [_encoded_type(item) for item in node.items]
        body = schema.get_context_dependent_function_with_opset_version(
            version, _encoded_call(node), types
        )
    if not body:
        raise UnsupportedError("the standard's function does not cover these operands")
    stated = [attribute.default_value for attribute in schema.attributes.values()]
    defaults = [AttributeProto.parse(a.SerializeToString()) for a in stated if a.name]
    return FunctionProto.parse(body), defaults


def _encoded_call(node: OnnxNode) -> bytes:
    """The node as a serialized NodeProto, with its attribute references resolved."""
    import onnx

    call = onnx.helper.make_node(node.operator, node.proto.input, node.proto.output)
    for name, attribute in node.attributes.items():
        call.attribute.append(onnx.AttributeProto.FromString(bytes(attribute.encoded)))
        call.attribute[-1].name = name
    return bytes(call.SerializeToString())


def _encoded_type(item: Item) -> bytes:
    import onnx

    if item is None:
        return b""
    if isinstance(item, TensorList):
        raise UnsupportedError("it cannot take a sequence")
    shape = [size if isinstance(size, int) else str(size) for size in item.shape]
    return bytes(onnx.helper.make_tensor_type_proto(code_of(item.dtype), shape).SerializeToString())
