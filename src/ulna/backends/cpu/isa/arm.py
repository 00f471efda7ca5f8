"""AArch64: its linking, and Neon with and without the dot-product extensions."""

from __future__ import annotations

from collections.abc import Callable
from typing import ClassVar

from ulna.backends.cpu.irbuilder.float16_arithmetic import multiply_add
from ulna.backends.cpu.irbuilder.target import Architecture, Dot, Isa, plain_dot
from ulna.backends.cpu.irbuilder.vector import Emitter, Vector, as_float_type, concat
from ulna.ir.types import FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, as_dtype


def _page(word: int, target: int, patch_address: int) -> int:
    pages = (target >> 12) - (patch_address >> 12)
    return word | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5


def _within_page(scale: int) -> Callable[[int, int, int], int]:
    return lambda word, target, patch_address: word | (target & 0xFFF) >> scale << 10


def _branch(word: int, target: int, patch_address: int) -> int:
    return word | (target - patch_address) >> 2 & 0x3FFFFFF


AARCH64 = Architecture(
    "aarch64",
    "aarch64-unknown-linux-gnu",
    relocations={
        261: lambda word, target, patch_address: target - patch_address,  # PREL32
        275: _page,  # ADR_PREL_PG_HI21
        277: _within_page(0),  # ADD_ABS_LO12_NC
        **{kind: _within_page(n) for n, kind in enumerate((278, 284, 285, 286, 299))},  # LDSTn
        282: _branch,  # JUMP26
        283: _branch,  # CALL26
    },
    stub=bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
    baseline="neon",
)


def _signed_dot(total: Vector, inputs: Vector, weights: Vector) -> Vector:
    name = "llvm.aarch64.neon.sdot.v4i32.v16i8"
    return total.k.intrinsic(name, INT32, 4, total, weights, inputs)


def _by_blocks(multiply: Callable[[Vector, Vector, Vector], Vector]) -> Callable[..., Vector]:
    def add(total: Vector, inputs: Vector, weights: Vector) -> Vector:
        blocks = zip(total.split(4), weights.split(inputs.lanes), strict=True)
        return concat([multiply(block, inputs, columns) for block, columns in blocks])

    return add


def _multiply_bytes(total: Vector, inputs: Vector, weights: Vector) -> Vector:
    name = "llvm.aarch64.neon.smmla.v4i32.v16i8"
    return total.k.intrinsic(name, INT32, 4, total, inputs, weights)


def _multiply_bfloat16(total: Vector, inputs: Vector, weights: Vector) -> Vector:
    pairs = (as_float_type(x, "bfloat") for x in (inputs, weights))
    return total.k.intrinsic("llvm.aarch64.neon.bfmmla", FLOAT32, 4, total, *pairs)


class Armv8(Isa):
    """The AArch64 baseline, using only LLVM's target-independent operations."""

    name = "generic"
    architecture = AARCH64
    llvm_cpu = "generic"
    # Atomics would otherwise call helpers in the compiler's own library. Apple, Android and
    # Windows keep x18 for themselves.
    llvm_features = "+neon,-outline-atomics,+reserve-x18"
    registers = 32
    register_class = "w"

    def pause(self, k: Emitter) -> None:
        k.effect(k.call_text("llvm.aarch64.isb", "void", [k.constant(15, INT32)]))


class Neon(Armv8):
    name = "neon"
    requires = frozenset({"asimd"})
    multiplies_by_lane = multiplies_signed_bytes = True
    integer_dots: ClassVar[tuple[Dot, ...]] = (Dot(INT16, INT16, INT32, 1, plain_dot(INT16).add),)

    def float_bound(self, x: Vector, bound: Vector, greater: bool) -> Vector:
        return self.float_extreme(x, bound, greater)

    def float_extreme(self, a: Vector, b: Vector, greater: bool) -> Vector:
        return a.apply("maximum" if greater else "minimum", b)

    def round_to_int32(self, x: Vector) -> Vector:
        name = "llvm.aarch64.neon.fcvtns.v4i32.v4f32"
        return concat([x.k.intrinsic(name, INT32, 4, part) for part in x.split(4)]).first(x.lanes)

    def multiply_high(self, a: Vector, b: Vector, rounding: bool, shift: int) -> Vector:
        name = f"llvm.aarch64.neon.sq{'r' if rounding else ''}dmulh.v4i32"
        pairs = zip(a.split(4), b.splat(a.lanes).split(4), strict=True)
        doubled = concat([a.k.intrinsic(name, INT32, 4, x, y) for x, y in pairs]).first(a.lanes)
        return doubled if shift == 31 else doubled >> 1

    def lookup(self, table: Callable[[int, int], Vector], index: Vector) -> Vector | None:
        def look_up(part: Vector) -> Vector:
            found = part.like(0)
            for start in range(0, 256, 64):
                rows = [table(start + n, 16) for n in range(0, 64, 16)]
                name = "llvm.aarch64.neon.tbx4.v16i8"
                found = part.k.intrinsic(name, UINT8, 16, found, *rows, part ^ start)
            return found

        return concat([look_up(part) for part in index.split(16)]).first(index.lanes)

    def shuffle_bytes(self, sixteen: Vector, order: Vector) -> Vector:
        return order.k.intrinsic("llvm.aarch64.neon.tbl1.v16i8", UINT8, 16, sixteen, order)

    def multiply_byte_pairs(self, weights: Vector, inputs: Vector) -> Vector:
        halves = (weights.bits_as(INT8).to(INT16) * inputs.to(INT16)).split(8)
        return inputs.k.intrinsic("llvm.aarch64.neon.addp.v8i16", INT16, 8, *halves)

    def multiply_pairs(self, a: Vector, b: Vector) -> Vector:
        halves = (a.to(INT32) * b.to(INT32)).split(4)
        return a.k.intrinsic("llvm.aarch64.neon.addp.v4i32", INT32, 4, *halves)


class NeonDot(Neon):
    """Armv8.2 as the Cortex-A55 and later cores have it: with dot products and float16."""

    name = "neon-dot"
    requires = Neon.requires | {"asimddp", "asimdhp"}
    llvm_features = Neon.llvm_features + ",+dotprod,+fullfp16"
    float16_dot = Dot(FLOAT16, FLOAT16, FLOAT16, 1, multiply_add)
    integer_dots = (Dot(INT8, INT8, INT32, 4, _signed_dot), *Neon.integer_dots)


class NeonI8mm(NeonDot):
    name = "neon-i8mm"
    requires = NeonDot.requires | {"i8mm"}
    llvm_features = NeonDot.llvm_features + ",+i8mm"
    matrix_dot = Dot(INT8, INT8, INT32, 8, _by_blocks(_multiply_bytes), temporaries=1, rows=2)


class NeonBfloat16(NeonI8mm):
    requires = NeonI8mm.requires | {"bf16"}
    llvm_features = NeonI8mm.llvm_features + ",+bf16"

    def bfloat16_dot(self) -> Dot:
        half = as_dtype("bfloat16")
        return Dot(half, half, FLOAT32, 4, _by_blocks(_multiply_bfloat16), temporaries=1, rows=2)
