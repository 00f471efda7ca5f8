"""Tables from LLVM's scheduling models, by the core and the instruction set.

`python -m devtools.derive_cores` writes this file. Corrections belong in `known.py`.
"""

from ulna.backends.cpu.calibration.table import Table

DERIVED = {
    ("haswell", "avx2"): Table(
        dots={"float32": (0.5, 5), "int16": (1.0, 1), "maddubs": (2.0, 2)},
        add_cycles=1.0,
        loads_per_cycle=2.0,
    ),
    ("skylake", "avx2"): Table(
        dots={"float32": (0.5, 4), "int16": (0.67, 1), "maddubs": (1.0, 1)},
        add_cycles=0.5,
        loads_per_cycle=2.0,
    ),
    ("cascadelake", "avx512"): Table(
        dots={"float32": (0.5, 4), "int16": (0.67, 1), "maddubs": (1.0, 1)},
        add_cycles=0.5,
        loads_per_cycle=2.0,
    ),
    ("cascadelake", "avx512-vnni"): Table(
        dots={"float32": (0.5, 4), "int8": (0.5, 5), "int16": (0.5, 5)},
        add_cycles=0.5,
        loads_per_cycle=2.0,
    ),
    ("icelake-client", "avx512-vnni"): Table(
        dots={"float32": (1.0, 4), "int8": (0.5, 5), "int16": (0.5, 5)},
        add_cycles=1.0,
        loads_per_cycle=2.0,
    ),
    ("alderlake", "avx2-vnni"): Table(
        dots={"float32": (0.5, 4), "int8": (0.5, 5), "int16": (0.5, 5)},
        add_cycles=0.5,
        loads_per_cycle=3.0,
    ),
    ("znver2", "avx2"): Table(
        dots={"float32": (0.5, 5), "int16": (1.0, 1), "maddubs": (2.0, 2)},
        add_cycles=0.5,
        loads_per_cycle=3.0,
    ),
    ("znver3", "avx2"): Table(
        dots={"float32": (0.5, 4), "int16": (0.5, 1), "maddubs": (1.0, 1)},
        add_cycles=0.5,
        loads_per_cycle=2.0,
        has_separate_adders=True,
    ),
    ("znver4", "avx512-vnni"): Table(
        dots={"float32": (1.0, 4), "int8": (2.0, 4), "int16": (2.0, 4)},
        add_cycles=1.0,
        loads_per_cycle=2.0,
        has_separate_adders=True,
    ),
    ("cortex-a53", "neon"): Table(
        dots={"float32": (1.25, 10), "int16": (1.08, 6)},
        add_cycles=1.08,
        loads_per_cycle=0.9,
    ),
    ("cortex-a55", "neon-dot"): Table(
        dots={"float32": (0.5, 4), "float16": (0.5, 4), "int8": (1.08, 4), "int16": (1.08, 4)},
        add_cycles=1.08,
        loads_per_cycle=0.9,
    ),
    ("cortex-a72", "neon"): Table(
        dots={"float32": (1.0, 4), "int16": (1.0, 1)},
        add_cycles=1.0,
        loads_per_cycle=1.0,
    ),
    ("neoverse-n1", "neon-dot"): Table(
        dots={"float32": (0.5, 4), "float16": (0.5, 4), "int8": (0.5, 2), "int16": (1.0, 4)},
        add_cycles=0.5,
        loads_per_cycle=1.0,
    ),
    ("neoverse-n2", "neon-i8mm"): Table(
        dots={
            "float32": (0.5, 4),
            "float16": (0.5, 4),
            "int8": (0.5, 3),
            "int16": (1.0, 4),
            "mmla": (0.5, 3),
        },
        add_cycles=0.5,
        loads_per_cycle=3.0,
    ),
    ("neoverse-v1", "neon-i8mm"): Table(
        dots={
            "float32": (0.25, 2),
            "float16": (0.25, 2),
            "int8": (0.25, 1),
            "int16": (0.5, 1),
            "mmla": (0.25, 1),
        },
        add_cycles=0.25,
        loads_per_cycle=3.0,
    ),
    ("neoverse-v2", "neon-i8mm"): Table(
        dots={
            "float32": (0.25, 2),
            "float16": (0.25, 2),
            "int8": (0.25, 1),
            "int16": (0.5, 1),
            "mmla": (0.25, 1),
        },
        add_cycles=0.25,
        loads_per_cycle=3.0,
    ),
}
