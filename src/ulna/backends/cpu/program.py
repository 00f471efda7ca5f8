"""A graph as one native function, which launches its kernels in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from ulna.backends.codegen.buffers import Buffer, BufferView
from ulna.backends.codegen.fusion import fuse
from ulna.backends.codegen.statements import Branch, ForLoop, Statement, WhileLoop
from ulna.backends.cpu import interrupts, threads
from ulna.backends.cpu.irbuilder.function import Address, Function
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.module import Module, once_per_module
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Job, Launch, Special
from ulna.backends.cpu.kernels.library import Library, job_for
from ulna.backends.cpu.lowering import prepare
from ulna.backends.cpu.lowering.tiled import typical_size
from ulna.backends.cpu.machine import Machine
from ulna.backends.cpu.native.layout import Context, Pool, Status, Tally
from ulna.backends.cpu.schedule.chains import Chain, find_chains
from ulna.backends.cpu.storage import Storage
from ulna.ir.dims import Dim, Expr, Symbol, as_atom, bounds
from ulna.ir.graph import Graph
from ulna.ir.types import INT64, UINT8

# A whole run shorter than this does not repay waking the workers.
_WORTH_WAKING = 600_000


@dataclass
class Program:
    """`run(context, addresses)` does one inference.

    For Python the module exports `call(context, tuple of arrays)`, unless it is standalone.
    """

    module: Module
    run: Address
    storage: Storage
    symbols: list[Symbol]
    jobs: dict[Statement | Chain, Job]
    is_threaded: bool


def build_program(graph: Graph, machine: Machine, standalone: bool = False) -> Program:
    graph = prepare(graph, machine)
    ends = [Buffer(v.type, slot).view for slot, v in enumerate(graph.arguments + graph.results)]
    tasks = fuse(graph, ends[: len(graph.arguments)], ends[len(graph.arguments) :])
    steps = find_chains(tasks, machine, lambda fusion, rows: job_for(fusion, machine, rows).cycles)
    module = Module(machine.isa, standalone)
    library = Library(module, machine)
    launches: dict[Statement | Chain, Launch] = {}
    uses: list[list[Buffer]] = []
    loops: list[range] = []

    def build(steps: Sequence[Statement | Chain]) -> None:
        for step in steps:
            first = len(uses)
            if isinstance(step, Branch):
                uses.append([step.flag.buffer])
                build(step.then + step.otherwise)
            elif isinstance(step, ForLoop | WhileLoop):
                if isinstance(step, WhileLoop):
                    build(step.test)
                    uses.append([step.flag.buffer])
                build(step.body)
                loops.append(range(first, len(uses)))
            else:
                launch = launches[step] = library.launch(step)
                uses.append([need.buffer for need in launch.needs if isinstance(need, BufferView)])

    build(steps)
    jobs = [launch.job for launch in launches.values()]
    shared = sum(typical_size(job.cycles) for job in jobs if _may_share(job))
    varies = bool(loops) or any(isinstance(job.cycles, Expr) for job in jobs)
    is_threaded = machine.threads > 1 and shared >= (1 if varies else _WORTH_WAKING)
    storage = Storage(uses, loops, machine.threads if is_threaded else 1, one_block=standalone)
    main = _Main(module, storage, launches, machine.threads if is_threaded else 1)
    main.emit(steps)
    run = module.add("run", main, main.status(), exported=not standalone, runs_once=not loops)
    if not standalone:
        _add_call(module, run, len(ends), is_threaded, main.poller.is_used)
    if is_threaded:
        threads.add_worker(module)
    return Program(
        module, run, storage, main.symbols, {s: x.job for s, x in launches.items()}, is_threaded
    )


def _may_share(job: Job) -> bool:
    return job.units != 1 and bounds(job.cycles)[1] >= 2 * threads.LEAST_SHARE


class _Main(Function):
    def __init__(
        self,
        module: Module,
        storage: Storage,
        launches: dict[Statement | Chain, Launch],
        thread_count: int,
    ) -> None:
        super().__init__(module.isa, "pp", returns=True)
        self.module, self.storage, self.launches = module, storage, launches
        self.context, self.slots = (Pointer(self, address, INT64) for address in self.parameters)
        self.symbols: list[Symbol] = []
        self._numbers = {step: n for n, step in enumerate(launches)}
        self._share = threads.share_function(module) if thread_count > 1 else None
        self._threads = thread_count
        self.poller = interrupts.InterruptPoller(self, self.context)
        self._clock = None if module.standalone else _clock_function(module)
        self._block = stack_memory(
            self, INT64, max((len(x.needs) for x in launches.values()), default=0)
        )
        self._arena, self._weights = (
            Pointer(self, self.context.address_at(n), UINT8)
            for n in (Context.ARENA, Context.WEIGHTS)
        )
        self._scratch = self._arena.at(storage.scratch_start)
        self.context.put_address(Context.SCRATCH, self._scratch)
        self.context.put(Context.SCRATCH_STRIDE, self.integer(storage.scratch_bytes))
        self.context.put(Context.STATUS, self.constant(Status.DONE))
        self._is_timed = self.context.vector(Context.TIMES).differs(0)

    def unbound(self, symbol: Symbol) -> Vector:
        self.symbols.append(symbol)
        word = self.context.at(Context.SIZES + len(self.symbols) - 1)
        return Vector(self, self.named(f"load i64, {word}", 0), INT64, 1, 0)

    def status(self) -> Vector:
        return self.context.vector(Context.STATUS)

    def emit(self, steps: Sequence[Statement | Chain]) -> None:
        for step in steps:
            if isinstance(step, ForLoop | WhileLoop):
                self.poller.count()
            if isinstance(step, Branch):
                flag = self._flag(step.flag)
                for condition, body in ((flag, step.then), (~flag, step.otherwise)):
                    with self.when(condition):
                        self.emit(body)
            elif isinstance(step, ForLoop):
                counter = as_atom(step.counter)
                assert isinstance(counter, Symbol)
                for position in self.between(0, step.length, step.length):
                    self.bind(counter, self.integer(position))
                    self._emit_turn(step.body)
            elif isinstance(step, WhileLoop):
                with self.repeat() as again:
                    self.emit(step.test)
                    again.append(self._flag(step.flag))
                    with self.when(again[0]):
                        self._emit_turn(step.body)
            else:
                self._launch(self.launches[step], self._numbers[step])

    def _emit_turn(self, body: Sequence[Statement | Chain]) -> None:
        self.emit(body)
        self.poller.end_turn()

    def _flag(self, place: BufferView) -> Vector:
        return self._origin(place).vector(0)

    def _origin(self, place: BufferView) -> Pointer:
        return Pointer(self, self._address(place.buffer), place.buffer.type.dtype) + place.origin

    def _address(self, buffer: Buffer) -> Address:
        if buffer.within:
            parent, offset = buffer.within
            return Pointer(self, self._address(parent), buffer.type.dtype).at(offset)
        if buffer.slot is not None:
            return self.slots.address_at(buffer.slot)
        space = self._arena if buffer.data is None else self._weights
        if buffer.data is not None and not self.module.standalone:
            block = self._weights.as_type(INT64).address_at(self.storage.blocks[buffer])
            space = Pointer(self, block, UINT8)
        return space.at(self.storage.offsets[buffer])

    def _launch(self, launch: Launch, number: int) -> None:
        job, kernel, needs = launch
        for slot, need in enumerate(needs):
            if isinstance(need, Special):
                self._block.put_address(slot, self.context.address)
            elif isinstance(need, BufferView) and not need.buffer.ring:
                self._block.put_address(slot, self._origin(need).address)
            else:
                self._block.put(
                    slot,
                    self.integer(
                        self.storage.offsets[need.buffer] if isinstance(need, BufferView) else need
                    ),
                )
        with self._if_any(job.units):
            if self._share and _may_share(job):
                shares = threads.sharing(self, job, self._threads)
                self.call(
                    self._share,
                    self.context.address,
                    kernel,
                    self._block.address,
                    job.units,
                    *shares,
                )
            else:
                self.call(kernel, self._block.address, 0, job.units, self._scratch)
        if self._clock:
            with self.when(self._is_timed):
                self.call(self._clock, self.context.address, number, self._threads_used(job))
        if Special.CONTEXT in needs:
            status = self.status()
            self.context.put(Context.FAILED_KERNEL, self.constant(number))
            self.leave_if(status.differs(Status.DONE), status)
        self.poller.add(job.cycles)

    def _threads_used(self, job: Job) -> Vector:
        if not (self._share and _may_share(job)):
            return self.constant(1)
        has_workers = self.context.vector(Context.HELD_POOL).differs(0)
        return threads.sharing(self, job, self._threads)[0].at_least(1).where(has_workers, 1)

    @contextmanager
    def _if_any(self, count: Dim) -> Iterator[None]:
        if bounds(count)[0] > 0:
            yield
        else:
            with self.when(self.integer(count) > 0):
                yield


@once_per_module
def _clock_function(module: Module) -> Address:
    """`clock(context, n, threads)` adds a launch, and the time since its last call, to a tally.

    The tallies are numbered from -1, which holds the latest reading of the clock.
    """
    k = Function(module.isa, "pii")
    times = Pointer(k, Pointer(k, k.parameters[0], INT64).address_at(Context.TIMES), INT64)
    now = interrupts.nanoseconds(k)
    tally = times + (k.index(k.parameters[1], low=-1) + 1) * len(Tally)
    tally.put(Tally.NANOSECONDS, tally.vector(Tally.NANOSECONDS) + now - times.vector(0))
    tally.put(Tally.LAUNCHES, tally.vector(Tally.LAUNCHES) + 1)
    tally.put(Tally.THREADS, k.integer(k.index(k.parameters[2])))
    times.put(0, now)
    return module.add("clock", k, runs_once=True)


def _add_call(module: Module, run: Address, count: int, is_threaded: bool, is_long: bool) -> None:
    """Python's way in, as a built-in function of one argument: a tuple of arrays.

    Its `self` is a tuple that starts with the context. This takes a microsecond less for each
    array than passing addresses through ctypes.
    """
    k = Function(module.isa, "pp", returns=True)
    held, items = (
        (Pointer(k, each, UINT8) + tuple.__basicsize__).as_type(INT64) for each in k.parameters
    )

    def data_of(array: Address) -> Address:
        return Pointer(k, array, UINT8).address_at(object.__basicsize__)

    def python(name: str, *operands: Vector) -> Vector:
        return k.result(k.call_text(name, "i64", operands), INT64)

    context = Pointer(k, data_of(held.address_at(0)), INT64)
    addresses = stack_memory(k, INT64, count)
    for n in k.loop(count):
        addresses.put_address(n, data_of(items.address_at(n)))
    thread = python("PyEval_SaveThread")
    if is_long:
        context.put_address(Context.CHECK_SIGNALS, interrupts.signal_check_function(module))
        context.put(Context.SIGNALS_CHECKED_AT, k.constant(0))
        context.put(Context.PYTHON_THREAD, thread)
    if is_threaded:
        pool = Pointer(k, context.address_at(Context.POOL), INT64)
        is_held = pool.compare_exchange(Pool.TAKEN, k.constant(0), k.constant(1))
        context.put(Context.HELD_POOL, context.vector(Context.POOL).where(is_held, 0))
    with k.when(context.vector(Context.TIMES).differs(0)):
        k.call(_clock_function(module), context.address, -1, 0)
    status = k.result(k.call_text(run, "i64", [context.address, addresses.address]), INT64)
    if is_threaded:
        with k.when(is_held):
            pool.store_release(Pool.TAKEN, k.constant(0))
    k.call("PyEval_RestoreThread", thread)
    if is_long:
        k.leave_if(status.equals(Status.INTERRUPTED), k.constant(0))
    with k.when(status.differs(Status.DONE)):
        # The context's words say where the run failed, and the next run will overwrite them.
        operands = [context.address, k.constant(8 * Context.SIZES)]
        report = k.result(k.call_text("PyBytes_FromStringAndSize", "i64", operands), INT64)
        k.leave_if(report.differs(0), report)
    module.add("call", k, python("PyLong_FromLongLong", status), exported=True, runs_once=True)
