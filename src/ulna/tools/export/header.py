"""The C header of an exported model. Names from the model appear only in escaped strings."""

from __future__ import annotations

import string
from collections.abc import Iterable, Iterator

import numpy as np

from ulna.backends.cpu.export import BoundedSizes, Exported, Request
from ulna.ir.graph import Graph
from ulna.ir.types import DType, TensorType

_FLOATS = {"float32": "float", "float64": "double"}
_PLAIN = set((string.ascii_letters + string.digits + " _-.:;,/()[]").encode())

FIRST_WORDS = "/* Made by Ulna"
_HEADER = """\
{first_words} for {target}. The CPU must have the instruction set {least_isa}.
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
{tensors}{sections}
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
_SIZES = """
/* The dynamic sizes, which each run is given. SHAPE, COUNT and BYTES above are the greatest that a
 * tensor can have. A smaller tensor is stored without gaps.
 */
{ranges}
/* Writes the RANK sizes that an output has in such a run. Returns what a run would for a bad size,
 * and 1 if there is no such output.
 */
int64_t {name}_output_shape(int64_t output, int64_t *shape{sizes});
"""
_RUN = """
/* One inference, on the calling thread. No two of the buffers may overlap. Runs with different
 * arenas may be concurrent. Returns 0; 1 if an index in the data was out of range; or 2 if a size
 * is out of range, or one that the model cannot take.
 */
int64_t {name}_run(
    {parameters});

/* The instruction sets that the object has code for, and the position of the one that it uses. */
#define {macro}_ISAS {{{isas}}}
int64_t {name}_isa(void);
"""
_FRAME = """
/* The model preprocesses camera frames. This maps count points, each x and then y, from pixels of
 * the network's own input to pixels of the frame. A box is two points. It returns as a run does.
 */
#define {macro}_NETWORK_HEIGHT {network_size[0]}
#define {macro}_NETWORK_WIDTH {network_size[1]}
int64_t {name}_to_frame(float *points, int64_t count{sizes});
"""
_THREADS = """
/* The runs below use up to so many threads, and give the same bits as {name}_run. */
#define {macro}_MAX_THREADS {threads}

/* The caller's parallel-for. It calls task(argument, n) once for each n below count, in any order
 * and on any threads, and returns when all have returned. count is at most MAX_THREADS.
 */
typedef void (*{name}_task)(void *argument, int64_t n);
typedef void (*{name}_parallel_for)(void *context, {name}_task task, void *argument, int64_t count);
int64_t {name}_run_parallel(
    {name}_parallel_for parallel_for,
    void *context,
    {parameters});

/* The built-in pool (-pthread) lives in POOL_BYTES at any address, which must stay put until it is
 * stopped. threads counts the caller's own, and pool_start returns how many there are. A run that
 * finds the pool in use has only its own thread.
 */
#define {macro}_POOL_BYTES {pool_bytes}
int64_t {name}_pool_start(void *pool, int64_t threads);
void {name}_pool_stop(void *pool);
int64_t {name}_run_pooled(
    void *pool,
    {parameters});
"""


def header(graph: Graph, exported: Exported, request: Request) -> str:
    parameters = ["void *arena", *(["void *state"] if graph.states else [])]
    blocks, macro, bounded = [], request.prefix.upper(), request.sizes
    for side, qualifier, ends in (("input", "const ", graph.inputs), ("output", "", graph.outputs)):
        for position, (tensor, value) in enumerate(ends.items()):
            parameters.append(f"{qualifier}{_c_type(value.dtype)} *{side}_{position}")
            facts = _facts(tensor, value.type, bounded)
            blocks.append(_macros(f"{macro}_{side.upper()}_{position}", facts))
    ranges = [
        _macros(f"{macro}_SIZE_{n}", [f"NAME {_c_string(s.name)}", f"MIN {r[0]}", f"MAX {r[-1]}"])
        for n, (s, r) in enumerate(bounded.ranges.items())
    ]
    sizes = [f"int64_t size_{n}" for n in range(len(ranges))]
    fields = {
        **exported._asdict(),
        "first_words": FIRST_WORDS,
        "name": request.prefix,
        "macro": macro,
        "target": request.target.name,
        "least_isa": exported.isas[0],
        "isas": ", ".join(map(_c_string, exported.isas)),
        "threads": request.threads,
        "network_size": graph.metadata.get("preprocess", {}).get("size"),
        "tensors": "\n".join(blocks),
        "ranges": "".join(ranges),
        "sizes": "".join(f", {size}" for size in sizes),
        "parameters": ",\n    ".join(parameters + sizes),
    }
    sections = [
        (_STATE, graph.states),
        (_SIZES, sizes),
        (_RUN, True),
        (_FRAME, request.frame),
        (_THREADS, request.threads > 1),
    ]
    text = "".join(section.format(**fields) for section, is_needed in sections if is_needed)
    return _HEADER.format(**fields, sections=text)


def _macros(start: str, facts: Iterable[str]) -> str:
    return "".join(f"#define {start}_{fact}\n" for fact in facts)


def _facts(name: str, type: TensorType, sizes: BoundedSizes) -> Iterator[str]:
    shape = [sizes.greatest(dim) for dim in type.shape]
    yield f"NAME {_c_string(name)}"
    yield f"DTYPE {_c_string(type.dtype.name)}"
    yield f"RANK {len(shape)}"
    if shape:
        yield f"SHAPE {{{', '.join(map(str, shape))}}}"
    yield f"COUNT {sizes.greatest(type.size)}"
    yield f"BYTES {sizes.greatest(type.nbytes)}"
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
