"""The C header of an exported model. Names from the model appear only in escaped strings."""

from __future__ import annotations

import string
from collections.abc import Iterator

import numpy as np

from ulna.backends.cpu.export import Exported, Target
from ulna.ir.dims import static
from ulna.ir.graph import Graph
from ulna.ir.types import DType, TensorType

_FLOATS = {"float32": "float", "float64": "double"}
_PLAIN = set((string.ascii_letters + string.digits + " _-.:;,/()[]").encode())

FIRST_WORDS = "/* Made by Ulna"
_HEADER = """\
{first_words} for {target}, with the instruction set {isa}, which the CPU must have.
 *
 * Link {name}.o, which holds the code and the weights. It needs only the C library, of which
 * libm is a part (-lm), and the helpers that the compiler always links.
 */
#ifndef ULNA_{name}_H
#define ULNA_{name}_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {{
#endif

/* Working memory for one run, at any address. It keeps nothing between runs. */
#define {macro}_ARENA_BYTES {arena_bytes}

/* Tensors are in row-major order. A quantized number stands for SCALE * (stored - ZERO_POINT). */
{tensors}{state}
/* One inference, on the calling thread. No two of the buffers may overlap. RunPlan with different
 * arenas may be concurrent. Returns 0, or 1 if an index in the data was out of range.
 */
int64_t {name}_run(
    {parameters});

#ifdef __cplusplus
}}
#endif

#endif
"""
_STATE = """
/* What the model keeps between runs. Reset it before the first run, and do not move it. */
#define {macro}_STATE_BYTES {state_bytes}
void {name}_reset(void *state);
"""


def header(graph: Graph, exported: Exported, target: Target, name: str) -> str:
    parameters = ["void *arena", *(["void *state"] if graph.states else [])]
    blocks, macro = [], name.upper()
    for side, qualifier, ends in (("input", "const ", graph.inputs), ("output", "", graph.outputs)):
        for position, (tensor, value) in enumerate(ends.items()):
            parameters.append(f"{qualifier}{_c_type(value.dtype)} *{side}_{position}")
            start = f"#define {macro}_{side.upper()}_{position}"
            blocks.append("".join(f"{start}_{fact}\n" for fact in _facts(tensor, value.type)))
    state = _STATE.format(name=name, macro=macro, state_bytes=exported.state_bytes)
    return _HEADER.format(
        first_words=FIRST_WORDS,
        name=name,
        macro=macro,
        target=target.name,
        isa=target.isa.name,
        arena_bytes=exported.arena_bytes,
        tensors="\n".join(blocks),
        state=state if graph.states else "",
        parameters=",\n    ".join(parameters),
    )


def _facts(name: str, type: TensorType) -> Iterator[str]:
    shape = static(type.shape)
    yield f"NAME {_c_string(name)}"
    yield f"DTYPE {_c_string(type.dtype.name)}"
    yield f"RANK {len(shape)}"
    if shape:
        yield f"SHAPE {{{', '.join(map(str, shape))}}}"
    yield f"COUNT {type.size}"
    yield f"BYTES {type.nbytes}"
    if type.quantization:
        scales, zero_points = map(np.ravel, type.quantization.arrays(type.rank))
        for fact, numbers in (
            ("SCALE", [f"{scale:.9e}f" for scale in scales]),
            ("ZERO_POINT", [f"({zero_point})" for zero_point in zero_points]),
        ):
            listed = ", ".join(numbers)
            yield f"{fact} {listed}" if len(numbers) == 1 else f"{fact}S {{{listed}}}"


def _c_type(dtype: DType) -> str:
    """The C type of an element. A dtype that C lacks becomes an unsigned integer of its size."""
    sign = "" if dtype.kind == "i" else "u"
    return _FLOATS.get(dtype.name, f"{sign}int{8 * dtype.itemsize}_t")


def _c_string(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(n) if n in _PLAIN else f"\\{n:03o}" for n in data) + '"'
