"""Write the tables of cores that we cannot time, from LLVM's scheduling models of them.

The probes of `ulna calibrate` are given to llvm-mca in place of a real core.
"""

import argparse
import re
import subprocess
from dataclasses import replace
from functools import partial
from pathlib import Path

from ulna.backends.cpu import calibration
from ulna.backends.cpu.calibration.probes import Probe, table_from
from ulna.backends.cpu.calibration.table import Table
from ulna.backends.cpu.isa.registry import instruction_set

# LLVM's name for each core, and the best instruction sets that CPUs with that core have.
CORES = {
    "haswell": ["avx2"],
    "skylake": ["avx2"],
    "cascadelake": ["avx512", "avx512-vnni"],
    "icelake-client": ["avx512-vnni"],
    "alderlake": ["avx2-vnni"],
    "znver2": ["avx2"],
    "znver3": ["avx2"],
    "znver4": ["avx512-vnni"],
    "cortex-a53": ["neon"],
    "cortex-a55": ["neon-dot"],
    "cortex-a72": ["neon"],
    "neoverse-n1": ["neon-dot"],
    "neoverse-n2": ["neon-i8mm"],
    "neoverse-v1": ["neon-i8mm"],
    "neoverse-v2": ["neon-i8mm"],
}
_ITERATIONS = 200
_HEADER = '''"""Tables from LLVM's scheduling models, by the core and the instruction set.

`python -m devtools.derive_cores` writes this file. Corrections belong in `known.py`.
"""

from ulna.backends.cpu.calibration.table import Table

DERIVED = {
'''


def inner_loop(assembly: str) -> str:
    """The body of the only loop that has no other inside it, less its branch."""
    (body,) = (
        found[2]
        for found in re.finditer(
            r"(?ms)^(\.LBB\w+):((?:(?!^\.LBB).)*?)^\s*(?:j\w+|b\.\w+|cbnz)\s[^\n]*\1\b", assembly
        )
    )
    return body


def modelled_cycles(probe: Probe, core: str, program: str) -> float:
    triple = probe.module.isa.architecture.triple
    command = [program, f"-mtriple={triple}", f"-mcpu={core}", f"-iterations={_ITERATIONS}"]
    loop = inner_loop(probe.module.assembly())
    report = subprocess.run(command, input=loop, stdout=subprocess.PIPE, text=True, check=True)
    total = int(re.findall(r"Total Cycles:\s*(\d+)", report.stdout)[0])
    return total / _ITERATIONS / probe.operations


def derive(core: str, isa: str, program: str) -> Table:
    cycles = partial(modelled_cycles, core=core, program=program)
    return table_from(instruction_set(isa, "x86_64"), cycles)


def _entry(core: str, isa: str, table: Table) -> str:
    default = replace(Table(), add_cycles=0, loads_per_cycle=0)
    own = (f"{key}={x!r}," for key, x in vars(table).items() if x != getattr(default, key))
    lines = [f'("{core}", "{isa}"): Table(', *(f"    {line}" for line in own), "),"]
    return "".join(f"    {line}\n" for line in lines).replace("'", '"')


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llvm-mca", default="llvm-mca-22", metavar="PROGRAM")
    program = parser.parse_args().llvm_mca
    entries = [
        _entry(core, isa, derive(core, isa, program)) for core in CORES for isa in CORES[core]
    ]
    path = Path(calibration.__file__).with_name("derived.py")
    path.write_text(_HEADER + "".join(entries) + "}\n", encoding="utf-8")


if __name__ == "__main__":
    main()
