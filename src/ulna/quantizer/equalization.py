"""Equalization: scaling each channel of a tensor so that all of them use its integer range.

The layers that make the tensor multiply its channels by factors, and the products that read it
divide their weights by them. Between two products this is cross-layer equalization, and costs
nothing. At an entry it is SmoothQuant's smoothing. A function such as swish does not commute with
the factors, so it must run in floats and multiply its result.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ulna.ir.nodes import Node, Value
from ulna.ir.types import FLOAT32, Array
from ulna.ops.activations import LeakyRelu, Prelu
from ulna.ops.elementwise import Binary, Clamp
from ulna.ops.movement import Concat, Pad, Reshape, Slice, Transpose
from ulna.ops.pooling import Pool
from ulna.ops.reduction import Mean
from ulna.ops.resize import Resize
from ulna.quantizer.disjoint_sets import DisjointSets
from ulna.quantizer.ranges import Extremes
from ulna.quantizer.sites import Network, is_activation, is_entry, real_operands

# A channel's factor is (the range / the channel's peak) to this power. A power below 1 leaves
# headroom for inputs that the samples did not show.
_STRENGTH = 0.7
# A channel's peak counts as at least this fraction of the median peak, since a channel that is
# small on the samples may be larger on other inputs.
_MIN_RELATIVE_PEAK = 0.5
# An entry with so few channels is an image, whose pixels already share one scale.
_IMAGE_CHANNELS = 4


@dataclass(frozen=True, eq=False)
class Group:
    """Tensors that are scaled together. `channels` numbers the factors of each one's last axis.

    `activations` are the functions that must run in floats if the group is equalized.
    """

    channels: dict[Value, Array]
    activations: list[Node]


def _carriers(node: Node) -> list[Value]:
    """The operands whose factors pass through `node` to its result. It is empty if none can."""
    operands, y = real_operands(node), node.output
    last = y.rank - 1
    match node.op:
        case Concat():
            return operands if len(operands) == len(node.inputs) else []
        case Slice():
            return operands if isinstance(node.op.starts[last], int) else []
        case Binary("mul"):
            return [x for x in operands if x.shape == y.shape and operands.count(x) == 1][:1]
        case Binary("add" | "sub"):
            passes = len(operands) == 2
        case Clamp(low, high):
            # An upper bound is kept as it is, and limits the factors.
            passes = low == 0 < high
        case Mean(axes) | Resize(axes):
            passes = last not in axes
        case Transpose(order):
            passes = order[last] == last
        case Pad(_, value):
            passes = value == 0
        case _:
            passes = isinstance(node.op, LeakyRelu | Pool | Prelu | Reshape) and len(operands) == 1
    keeps_channels = all(x.shape[-1:] == y.shape[-1:] for x in operands)
    return operands if passes and keeps_channels else []


def find_groups(network: Network) -> list[Group]:
    """The groups that can be equalized: those whose every reader undoes or passes on a factor."""
    values: DisjointSets[Value] = DisjointSets()
    factors: DisjointSets[int] = DisjointSets()
    numbers: dict[Value, list[int]] = {}
    counter, products = itertools.count(), set(network.products)
    has_floats = not network.target.is_integer_only
    fixed, activations = {*network.graph.results}, set()
    passed: set[tuple[Value, Node]] = set()
    for node in network.nodes:
        if (y := node.output) not in network.site_of:
            continue
        if network.shares_quantization(node):
            values.join(y, *real_operands(node))
        if not y.rank or not isinstance(channels := y.shape[-1], int):
            fixed.add(y)
            continue
        carriers = _carriers(node)
        if carriers and all(x in numbers for x in carriers):
            values.join(y, *carriers)
            passed.update((x, node) for x in carriers)
            numbers[y] = _passed_numbers(node, [numbers[x] for x in carriers], factors)
            continue
        numbers[y] = list(itertools.islice(counter, channels))
        if has_floats and is_activation(node):
            activations.add(node)
        elif not (
            node in products or (has_floats and is_entry(node) and channels > _IMAGE_CHANNELS)
        ):
            fixed.add(y)
    for value in network.site_of:
        readers = network.graph.readers.get(value, ())
        if not all(reader in products or (value, reader) in passed for reader in readers):
            fixed.add(value)
    groups = []
    for members in filter(fixed.isdisjoint, values.partition(network.site_of)):
        roots = [[factors.find(n) for n in numbers[value]] for value in members]
        distinct = np.unique(np.concatenate(roots))
        renumbered = (np.searchsorted(distinct, each) for each in roots)
        makers = [value.node for value in members if value.node and value.node in activations]
        groups.append(Group(dict(zip(members, renumbered, strict=True)), makers))
    return groups


def _passed_numbers(node: Node, operands: list[list[int]], factors: DisjointSets[int]) -> list[int]:
    op = node.op
    if isinstance(op, Concat) and op.axis == node.output.rank - 1:
        return list(itertools.chain(*operands))
    if isinstance(op, Slice):
        return operands[0][int(op.starts[-1]) :: op.steps[-1]][: int(op.sizes[-1])]
    if len(operands) > 1:
        for same in zip(*operands, strict=True):
            factors.join(*same)
    return operands[0]


def choose_factors(
    network: Network, group: Group, extremes: Mapping[Value, Extremes]
) -> dict[Value, Array]:
    """The factors of each tensor.

    They are at least 1, and take no channel past the range of its site or the bound of a clamp.
    """
    used = np.zeros(max(numbers.max(initial=0) for numbers in group.channels.values()) + 1)
    for site in dict.fromkeys(network.site_of[value] for value in group.channels):
        room = max(float(extremes[value].peaks.max(initial=0)) for value in site.sources) or 1
        for value in site.sources:
            clamp = value.made_by(Clamp)
            limit = min(room, clamp[0].high if clamp else math.inf)
            np.maximum.at(used, group.channels[value], extremes[value].likely_peaks() / limit)
    used = np.minimum(used, 1)
    factors = (np.maximum(used, _MIN_RELATIVE_PEAK * np.median(used)) ** -_STRENGTH).astype(FLOAT32)
    return {value: factors[numbers] for value, numbers in group.channels.items()}
