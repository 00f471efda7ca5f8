import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import ulna
from tests.support.tflite_checks import Case, each, fed, load, on_each_backend, weights, x, y
from tests.support.tflite_files import Operator, Subgraph, Tensor, options, write
from ulna.ops.host import HostOp

JOINED = options("Concatenation")


class Layers:
    """Collects a subgraph's operators. Calling it adds one, and gives its result."""

    def __init__(self):
        self.operators = []

    def __call__(self, name, *inputs, table=None, dtype="float32", results=1):
        outputs = (
            [Tensor((), dtype) for _ in range(results)] if isinstance(results, int) else results
        )
        self.operators.append(Operator(name, list(inputs), outputs, table))
        return outputs[0] if len(outputs) == 1 else outputs

    def handle(self, name="total"):
        return self("VAR_HANDLE", table=options("VarHandle", shared_name=name), dtype="resource")


def subgraph(function, *inputs):
    add = Layers()
    outputs = function(add, *inputs)
    return Subgraph(add.operators, list(inputs), outputs)


def like(*tensors):
    return [Tensor(tensor.shape, tensor.dtype) for tensor in tensors]


def branching(name, then, otherwise):
    table = options("If", then_subgraph_index=1, else_subgraph_index=2)

    def main(add, flag, a):
        return [add("NEG", add("IF", flag, a, table=table))]

    branches = [subgraph(branch, x(4)) for branch in (then, otherwise)]
    return Case(name, [subgraph(main, x(1, dtype="bool"), x(4)), *branches], runs=5)


def looping(name, body, *carried, limit=3):
    """`body(add, counter, *carried)` gives the next carried values, `limit` times."""
    ends = [Tensor((), "int32"), *carried]

    def main(add, *given):
        table = options("While", cond_subgraph_index=1, body_subgraph_index=2)
        return add("WHILE", 0, *given, table=table, results=like(*ends))

    def condition(add, counter, *rest):
        return [add("LESS", counter, limit, dtype="bool")]

    def step(add, counter, *rest):
        return [add("ADD", counter, 1, dtype="int32"), *body(add, counter, *rest)]

    bodies = [subgraph(function, *like(*ends)) for function in (condition, step)]
    return Case(name, [subgraph(main, *carried), *bodies], runs=2)


def recurrence(add, counter, hidden, steps, rows):
    """A recurrent layer over a list of tensors, as the converter writes it."""
    joined = options("Concatenation")

    def vector(first, rest):
        return add(
            "CONCATENATION",
            add("RESHAPE", first, [1], dtype="int32"),
            [rest],
            table=joined,
            dtype="int32",
        )

    step = add("GATHER", steps, counter, table=options("Gather"))
    hidden = add("TANH", add("ADD", hidden, step))
    head = add("SLICE", rows, [0, 0], vector(counter, -1))
    tail = add("SLICE", rows, vector(add("ADD", counter, 1, dtype="int32"), 0), [-1, -1])
    return (
        hidden,
        steps,
        add("CONCATENATION", head, add("EXPAND_DIMS", hidden, 0), tail, table=joined),
    )


def accumulate(add, value):
    total = add("ADD", add("READ_VARIABLE", add.handle(), results=[Tensor((4,))]), value)
    add("ASSIGN_VARIABLE", add.handle(), total, results=0)
    return [total]


def remember(add, value):
    """A file marks a variable's shape as dynamic by declaring an empty shape for what is read."""
    longer = add("CONCATENATION", add("READ_VARIABLE", add.handle()), value, table=JOINED)
    add("ASSIGN_VARIABLE", add.handle(), longer, results=0)
    return [longer]


def replace(add, value):
    add("ASSIGN_VARIABLE", add.handle(), value, results=0)
    return [add("READ_VARIABLE", add.handle())]


def remembering_loop():
    case = looping("variable that grows in a loop", lambda add, n, a: remember(add, a), x(1))
    case.runs = 2
    return initialized(case)


def initialized(case):
    def initialize(add):
        add("ASSIGN_VARIABLE", add.handle(), weights(4), results=0)
        return []

    once = options("CallOnce", init_subgraph_index=len(case.subgraphs))
    case.subgraphs[0].operators.insert(0, Operator("CALL_ONCE", [], [], once))
    case.subgraphs.append(subgraph(initialize))
    return case


def composite():
    table = schema.StableHLOCompositeOptionsT(name="test.cube", decompositionSubgraphIndex=1)
    table.compositeAttributes = np.zeros(1, np.uint8)
    main = subgraph(
        lambda add, a: [add("STABLEHLO_COMPOSITE", a, table=table, results=like(a))], x(4)
    )
    cube = subgraph(lambda add, a: [add("MUL", add("SQUARE", a), a, results=like(a))], x(4))
    return Case("composite", [main, cube], reference=False)


def negated(add, a):
    return [add("NEG", a)]


def doubled_in_length(add, *given):
    return [add("CONCATENATION", given[-1], given[-1], table=options("Concatenation"))]


def positive_places(add, counter, a):
    places = add("WHERE", add("GREATER", a, np.float32(0), dtype="bool"), dtype="int64")
    return [add("SUB", add("GATHER_ND", a, places), np.float32(0.3))]


COMPILED_WHOLE = [
    branching("if", negated, lambda add, a: [add("EXP", a)]),
    looping("while", lambda add, n, a, b: [add("MUL", a, b), b], x(4), x(4)),
    looping("never", lambda add, n, a: negated(add, a), x(4), limit=0),
    looping("list", recurrence, x(2), x(3, 2), x(3, 2)),
    composite(),
    initialized(Case("variable", [subgraph(accumulate, x(4))], runs=3)),
    initialized(Case("variable that grows", [subgraph(remember, x(2))], runs=5)),
    initialized(Case("variable that is replaced", [subgraph(replace, x(2))], runs=2)),
    initialized(branching("variable in a branch", negated, accumulate)),
    initialized(looping("variable in a loop", lambda add, n, a: accumulate(add, a), x(4))),
]
RUN_BY_THE_HOST = [
    branching("two sizes", negated, doubled_in_length),
    looping("growing", doubled_in_length, x(3)),
    looping("shrinking", positive_places, x(40)),
    remembering_loop(),
]


@on_each_backend
@each(COMPILED_WHOLE + RUN_BY_THE_HOST)
def test_flow_matches_litert(case, backend):
    case.check(backend)


@each(COMPILED_WHOLE)
def test_flow_that_keeps_its_sizes_needs_no_host(case):
    nodes = ulna.read(write(*case.subgraphs)).nodes
    assert not any(isinstance(node.op, HostOp) for node in nodes)


@on_each_backend
def test_reset_returns_to_what_was_assigned_once(backend):
    case, ones = initialized(Case("", [subgraph(accumulate, x(4))])), np.ones(4, "float32")
    model = load(write(*case.subgraphs), backend)
    model.run(ones)
    model.reset()
    np.testing.assert_array_equal(*model.run(ones).values(), weights(4).data + 1)


@on_each_backend
def test_multinomial_draws_each_class_as_often_as_its_probability(backend):
    chances = np.float32([[0.1, 0.0, 0.6, 0.3], [0.0, 0.5, 0.5, 0.0]])
    layer = Operator("MULTINOMIAL", [x(2, 4), 4000], [y("int64")], options("Random", seed=1))
    model = load(write(Subgraph([layer])), backend)
    with np.errstate(divide="ignore"):
        (first,), (second,) = (model.run(np.log(chances) + 50).values() for _ in range(2))
    shares = (first[..., None] == np.arange(4)).mean(1)
    np.testing.assert_allclose(shares, chances, atol=0.03)
    assert not shares[chances == 0].any() and (first != second).any()


def test_each_load_of_an_unseeded_model_draws_other_numbers(tmp_path):
    data = write(Subgraph([Operator("RANDOM_UNIFORM", [[8]], [y()], options("Random"))]))
    (first,), (second,) = (ulna.load(data, cache_dir=tmp_path).run().values() for _ in range(2))
    assert (first != second).any()


def test_a_subgraph_that_calls_itself_is_refused():
    table = options("If", then_subgraph_index=0, else_subgraph_index=0)
    main = subgraph(lambda add, flag: [add("IF", flag, flag, table=table)], fed(True, "bool"))
    with pytest.raises(ulna.UnsupportedError, match="ULNA_MAX_NESTING"):
        ulna.read(write(main))


def test_a_decoder_step_updates_its_cache_in_place_and_attends_in_one_kernel():
    shape = (1, 2, 256, 32)

    def main(add, new, start, mask):
        old = add("READ_VARIABLE", add.handle(), results=[Tensor(shape)])
        cache = add("DYNAMIC_UPDATE_SLICE", old, new, start)
        add("ASSIGN_VARIABLE", add.handle(), cache, results=0)
        scores = add("BATCH_MATMUL", new, cache, table=options("BatchMatMul", adj_y=True))
        weights = add("SOFTMAX", add("ADD", scores, mask), table=options("Softmax", beta=1))
        return [add("BATCH_MATMUL", weights, cache, table=options("BatchMatMul"))]

    model = load(write(subgraph(main, x(1, 2, 1, 32), x(4, dtype="int32"), x(256))), "cpu")
    tokens = np.random.default_rng(0).normal(0, 0.3, (1, 2, 3, 32)).astype(np.float32)
    (cache,) = model._state.current
    for n in range(3):
        mask = np.where(np.arange(256) <= n, 0, -1e9).astype(np.float32)
        arrays = tokens[:, :, [n]], np.int32([0, 0, n, 0]), mask
        (result,) = model.run(*arrays).values()
    weights = np.exp(tokens[:, :, 2:] @ tokens.swapaxes(2, 3))
    np.testing.assert_allclose(result, weights / weights.sum(3, keepdims=True) @ tokens, atol=1e-6)
    np.testing.assert_array_equal(cache[:, :, :3], tokens)
    assert "Attention rows" in [kernel.name for kernel in model.profile(*arrays)]
