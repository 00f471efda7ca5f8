"""The StableHLO operators that converters leave in."""

import numpy as np

from tests.support.tflite_checks import case, fed, x
from tests.support.tflite_files import Operator, Subgraph, Tensor, options


def stablehlo(name, inputs, shape, body=None, **fields):
    """`body` is the operator of the second subgraph, or "" for one that gives the update."""
    table = options(f"Stablehlo{name.title().replace('_', '')}", **fields)
    made = case(f"STABLEHLO_{name}", inputs, Tensor(shape), table, reference=False)
    if body is not None:
        a, b, c = Tensor(), Tensor(), Tensor()
        layers = [Operator(f"STABLEHLO_{body}", [a, b], [c])] if body else []
        made.subgraphs.append(Subgraph(layers, [a, b], [c if body else b]))
    return made


def windows():
    edges = {"edge_padding_low": [1, -2], "edge_padding_high": [-1, 3], "interior_padding": [0, 2]}
    yield stablehlo("PAD", [x(3, 4), x()], (3, 11), **edges)
    geometry = {"window_dimensions": [2, 3], "window_strides": [1, 2], "padding": [1, 0, -1, 2]}
    geometry |= {"base_dilations": [2, 1], "window_dilations": [1, 2], "body_subgraph_index": 1}
    for body, initial in (("MAXIMUM", -np.inf), ("ADD", 0)):
        yield stablehlo("REDUCE_WINDOW", [x(4, 9), np.float32(initial)], (7, 3), body, **geometry)


def indexed():
    starts = fed([[[0, 0], [1, 0], [2, 1]], [[0, 1], [1, 1], [0, 9]]], "int64")
    window = {"offset_dims": [2, 3], "collapsed_slice_dims": [0], "slice_sizes": [1, 2, 2]}
    window |= {"start_index_map": [1, 0], "index_vector_dim": 2}
    yield stablehlo("GATHER", [x(3, 4, 2), starts], (2, 3, 2, 2), **window)
    window = {"update_window_dims": [2, 3], "inserted_window_dims": [0], "index_vector_dim": 2}
    window |= {"scatter_dims_to_operand_dims": [1, 0], "update_computation_subgraph_index": 1}
    for body in ("", "ADD"):
        yield stablehlo("SCATTER", [x(3, 4, 2), starts, x(2, 3, 2, 2)], (3, 4, 2), body, **window)


CASES = [*windows(), *indexed()]
