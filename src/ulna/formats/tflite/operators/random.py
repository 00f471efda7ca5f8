"""Random operators. Each has its own generator, whose state is one of the model's variables."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ulna.formats.tflite import options as tables
from ulna.formats.tflite.context import OperatorContext
from ulna.formats.tflite.operators.common import sizes
from ulna.formats.tflite.registry import builtin
from ulna.ir.nodes import Value
from ulna.ops.elementwise import cast
from ulna.ops.random import GENERATOR, Random, seeded


@contextmanager
def _generator(context: OperatorContext) -> Iterator[Random]:
    options, variables = context.options(tables.RandomOptions), context.scope.variables
    seed, stream = options.seed, options.seed2
    name = f"generator of {context.scope.variable_name(context.output())}"
    context.scope.file.cacheable &= bool(seed or stream)
    start = seeded(seed if seed or stream else None, stream)
    random = Random(variables.get(name, lambda: (GENERATOR, start)))
    yield random
    variables.current[name] = random.generator


@builtin("RANDOM_UNIFORM")
def random_uniform(context: OperatorContext, shape: Value) -> Value:
    with _generator(context) as random:
        return random.uniform(sizes(shape))


@builtin("RANDOM_STANDARD_NORMAL")
def random_standard_normal(context: OperatorContext, shape: Value) -> Value:
    with _generator(context) as random:
        return random.normal(sizes(shape))


@builtin("MULTINOMIAL")
def multinomial(context: OperatorContext, logits: Value, count: Value) -> Value:
    with _generator(context) as random:
        return cast(random.multinomial(logits, sizes(count, 1)[0]), context.dtype)
