"""Random operators. Each has a generator of its own, which is kept as a variable."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ulna.formats.tflite import options as tables
from ulna.formats.tflite.call import Call, builtin
from ulna.formats.tflite.operators.common import sizes
from ulna.ir.nodes import Value
from ulna.ops.elementwise import cast
from ulna.ops.random import GENERATOR, Random, seeded


@contextmanager
def _drawing(call: Call) -> Iterator[Random]:
    options, variables = call.options(tables.RandomOptions), call.scope.variables
    seed, stream = options.seed, options.seed2
    name = f"generator of {call.scope.variable_name(call.output())}"
    call.scope.file.cacheable &= bool(seed or stream)
    start = seeded(seed if seed or stream else None, stream)
    random = Random(variables.get(name, lambda: (GENERATOR, start)))
    yield random
    variables.now[name] = random.generator


@builtin("RANDOM_UNIFORM")
def random_uniform(call: Call, shape: Value) -> Value:
    with _drawing(call) as random:
        return random.uniform(sizes(shape))


@builtin("RANDOM_STANDARD_NORMAL")
def random_standard_normal(call: Call, shape: Value) -> Value:
    with _drawing(call) as random:
        return random.normal(sizes(shape))


@builtin("MULTINOMIAL")
def multinomial(call: Call, logits: Value, count: Value) -> Value:
    with _drawing(call) as random:
        return cast(random.multinomial(logits, sizes(count, 1)[0]), call.dtype)
