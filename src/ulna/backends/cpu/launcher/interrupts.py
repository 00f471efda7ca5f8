"""Letting Ctrl-C stop a long run.

A run holds no GIL, and Python runs signal handlers only when it is asked to. So a long run takes
the GIL now and then, and asks. The handlers are the program's own: one that returns lets the run go
on, and one that raises ends it with that exception. A short run has no code for any of this.
"""

from __future__ import annotations

from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.launcher.system_calls import nanoseconds
from ulna.backends.cpu.native.layout import Context, Status
from ulna.ir.dims import Dim, Expr
from ulna.ir.types import INT32, INT64

# Work is counted in estimated cycles, and the clock is read only after this many.
_CYCLES_BETWEEN_READINGS = 20_000_000
_NANOSECONDS_BETWEEN_CHECKS = 200_000_000
_CYCLES_OF_A_TURN = 20
# Work that depends on sizes is added up at run time, for this many launches at once.
_LAUNCHES_BETWEEN_COUNTS = 8


class InterruptPoller:
    """Counts the work that the function `k` launches, and leaves it if a handler has raised."""

    def __init__(self, k: Function, context: Pointer) -> None:
        self._k, self._context = k, context
        self._uncounted: Dim = 0
        self._launches = 0
        self.is_used = False

    def add(self, cycles: Dim) -> None:
        self._uncounted = total = self._uncounted + cycles
        self._launches += 1
        if isinstance(total, Expr):
            is_due = self._launches >= _LAUNCHES_BETWEEN_COUNTS
        else:
            is_due = total >= _CYCLES_BETWEEN_READINGS
        if is_due:
            self.count()

    def end_turn(self) -> None:
        self._uncounted += _CYCLES_OF_A_TURN
        self.count()

    def count(self) -> None:
        """Emit the code that counts what was added. A loop must not inherit any of that."""
        k, context = self._k, self._context
        cycles, self._uncounted, self._launches = self._uncounted, 0, 0
        if not isinstance(cycles, Expr):
            cycles = min(cycles, _CYCLES_BETWEEN_READINGS)
        if cycles == 0:
            return
        self.is_used = True
        spent = context.vector(Context.CYCLES) + k.integer(cycles)
        context.put(Context.CYCLES, spent)
        with k.when(spent >= _CYCLES_BETWEEN_READINGS):
            context.put(Context.CYCLES, k.constant(0))
            with k.when(context.vector(Context.CHECK_SIGNALS).differs(0)):
                check = context.address_at(Context.CHECK_SIGNALS)
                raised = k.call_for(INT64, check, context.address)
                k.leave_if(raised.differs(0), k.constant(Status.INTERRUPTED))


def signal_check_function(module: Module) -> Address:
    """`check_signals(context)` runs pending signal handlers. It gives non-zero if one raised."""
    k = Function(module.isa, "p", returns=True)
    context, now = Pointer(k, k.parameters[0], INT64), nanoseconds(k, module.abi)
    last = context.vector(Context.SIGNALS_CHECKED_AT)
    with k.when(last.equals(0)):
        context.put(Context.SIGNALS_CHECKED_AT, now)
    k.leave_if(last.equals(0) | (now - last < _NANOSECONDS_BETWEEN_CHECKS), k.constant(0))
    context.put(Context.SIGNALS_CHECKED_AT, now)
    k.call("PyEval_RestoreThread", context.vector(Context.PYTHON_THREAD))
    raised = k.call_for(INT32, "PyErr_CheckSignals").to(INT64)
    k.call_for(INT64, "PyEval_SaveThread")
    return module.add("check_signals", k, raised, runs_once=True)
