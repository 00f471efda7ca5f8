import itertools

import numpy as np

from tests.support.tflite_checks import case, fed, numbers, weights, x, y
from tests.support.tflite_files import Tensor, options


def gathers():
    for kind, axis, batches in [
        ("float32", 0, 0),
        ("qint8", -1, 0),
        ("int64", 1, 1),
        ("bool", 2, 1),
    ]:
        inputs = [x(3, 4, 5, dtype=kind), x(3, 2, dtype="int32", low=0, high=2)]
        yield case("GATHER", inputs, None, options("Gather", axis=axis, batch_dims=batches))
    yield case("GATHER", [x(3, 4), fed(2, "int64")], None, options("Gather"))
    for kind in ("float32", "qint8"):
        yield case("GATHER_ND", [x(3, 4, 5, dtype=kind), x(2, 3, 2, dtype="int32", low=0, high=2)])
    ids, stored = fed([3, 0, 3]), numbers((4, 6), "int8", -127, 127)
    yield case("EMBEDDING_LOOKUP", [ids, weights(4, 2, 3)], y())
    yield case("EMBEDDING_LOOKUP", [ids, Tensor(data=stored, scale=0.1)], y())
    yield case("EMBEDDING_LOOKUP", [ids, Tensor(data=stored, scale=[0.1, 0.2, 0.3, 0.4])], y())
    for combiner in ("SUM", "MEAN", "SQRTN"):
        inputs = [ids, fed([[0, 0], [2, 0], [2, 1]]), [3, 2], x(3, low=1, high=2), weights(4, 2)]
        table = options("EmbeddingLookupSparse", combiner=combiner)
        yield case("EMBEDDING_LOOKUP_SPARSE", inputs, y(), table)
    yield case("HASHTABLE_LOOKUP", [fed([7, 5, -1]), [-1, 2, 7], weights(3, 2)], [y(), y("uint8")])
    for kind, width in itertools.product(("DENSE", "SPARSE"), (1, 3, 4, 7)):
        inputs = [weights(3, 4), x(5, width, dtype="int32"), x(5)][: 2 + width % 2]
        yield case("LSH_PROJECTION", inputs, y("int32"), options("LSHProjection", type=kind))
    for width in (8, 15, 16, 31, 38):
        inputs = [weights(3, 8), x(1, width, dtype="int32")]
        yield case("LSH_PROJECTION", inputs, y("int32"), options("LSHProjection", type="DENSE"))
    for time, batch in ((1, 0), (0, 2)):
        table = options("ReverseSequence", seq_dim=time, batch_dim=batch)
        yield case("REVERSE_SEQUENCE", [x(3, 4, 3, 2), fed([3, 0, 2])], None, table)


def scatters():
    for kind in ("float32", "int32", "bool"):
        yield case("SCATTER_ND", [fed([[1], [3], [1]]), x(3, 2, dtype=kind), [4, 2]], y(kind))
    yield case(
        "SPARSE_TO_DENSE", [fed([[0, 1], [2, 0]]), [3, 2], x(2), x()], y(), options("SparseToDense")
    )
    yield case("SPARSE_TO_DENSE", [fed([1, 3]), fed([5]), x(), x()], y(), options("SparseToDense"))
    for starts in ([1, 0, 2], [9, 4, -1]):
        yield case("DYNAMIC_UPDATE_SLICE", [x(4, 3, 5), x(2, 3, 2), fed(starts)])
    for axis in (-1, 0, 1):
        yield case(
            "ONE_HOT", [fed([[0, 3], [-1, 2]]), 3, x(), x()], y(), options("OneHot", axis=axis)
        )
    yield case("SEGMENT_SUM", [x(4, 2), fed([0, 0, 1, 2])])
    for name, kind in itertools.product(("SUM", "PROD", "MAX", "MIN"), ("float32", "int32")):
        yield case(
            f"UNSORTED_SEGMENT_{name}", [x(4, 2, dtype=kind), fed([2, -1, 0, 2]), 4], error=1e-45
        )
    yield case("MATRIX_DIAG", [x(2, 3)])
    yield case("MATRIX_SET_DIAG", [x(2, 3, 4), x(2, 3)])
    yield case("MATRIX_SET_DIAG", [x(4, 2, dtype="int32"), x(2, dtype="int32")])


def selections():
    yield case("WHERE", [x(3, 4, dtype="bool")], y("int64"))
    yield case("WHERE", [fed([0, 0], "float32")], y("int64"))
    for kind, index, code in (("int32", "int32", 2), ("float32", "int64", 4)):
        table = options("Unique", idx_out_type=code)
        yield case("UNIQUE", [fed([5, 1, 5, 9, 1, 0], kind)], [y(kind), y(index)], table)
    for kind in ("float32", "qint8", "int32"):
        yield case("TOPK_V2", [x(3, 30, dtype=kind), 7], [y(kind), y("int32")])
        yield case(
            "ARG_MAX", [x(3, 30, dtype=kind), -1], y("int64"), options("ArgMax", output_type=4)
        )
        yield case(
            "ARG_MIN", [x(30, 3, dtype=kind), 0], y("int32"), options("ArgMin", output_type=2)
        )
    yield case("TOPK_V2", [x(3, 9), fed(2)], [y(), y("int32")])


def reductions():
    for name in ("MEAN", "SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"):
        for kind, axes, keeps in (
            ("float32", [0, -1, 0], False),
            ("int32", [1], True),
            ("qint8", [1], False),
        ):
            table = options("Reducer", keep_dims=keeps)
            yield case(name, [x(2, 3, 4, dtype=kind), axes], None, table, steps=kind == "qint8")
    for name in ("REDUCE_ANY", "REDUCE_ALL"):
        yield case(name, [x(9, 2, dtype="bool"), [1]], None, options("Reducer"))
    yield case("SUM", [x(2, 3), np.zeros(0, "int32")], None, options("Reducer"))
    yield case("SUM", [x(2, 3), fed([1])], y(rank=1), options("Reducer"))
    for exclusive, reverse in itertools.product((False, True), repeat=2):
        table = options("Cumsum", exclusive=exclusive, reverse=reverse)
        yield case("CUMSUM", [x(2, 5, 3), 1], None, table)
    for function in ("ADD", "MAXIMUM"):
        geometry = np.int64([[2, 3], [2, 1], [1, 2]])
        table = options("ReduceWindow", reduce_function=function)
        yield case("REDUCE_WINDOW", [x(5, 7), x(), *geometry], None, table)
    for kind in ("float32", "int32"):
        table = options("Bucketize", boundaries=[-1.0, 0.5, 3.0])
        yield case("BUCKETIZE", [fed([[-2, -1], [1, 3]], kind)], y("int32"), table)


CASES = [*gathers(), *scatters(), *selections(), *reductions()]
