"""The main function of a compiled graph, which launches its kernels in turn."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ulna.backends.codegen.buffers import Buffer, BufferView
from ulna.backends.codegen.statements import Branch, ForLoop, Fusion, Statement, WhileLoop
from ulna.backends.cpu.irbuilder.function import Function
from ulna.backends.cpu.irbuilder.instructions import Address
from ulna.backends.cpu.irbuilder.memory import Pointer, stack_memory
from ulna.backends.cpu.irbuilder.module import Module
from ulna.backends.cpu.irbuilder.vector import Vector
from ulna.backends.cpu.kernel import Job, Launch, Parameter, Special
from ulna.backends.cpu.launcher import interrupts, threads
from ulna.backends.cpu.launcher.clock import clock_function
from ulna.backends.cpu.native.layout import Context, Status
from ulna.backends.cpu.schedule.chains import Chain
from ulna.backends.cpu.schedule.threads import ThreadSplit
from ulna.backends.cpu.storage import Storage
from ulna.ir.dims import Dim, Symbol, as_atom, bounds
from ulna.ir.types import INT64, UINT8


class MainFunction(Function):
    """`run(context, addresses)`. `splits` has each launch's thread split, in the same order."""

    def __init__(
        self,
        module: Module,
        storage: Storage,
        launches: dict[Statement | Chain, Launch],
        splits: Sequence[ThreadSplit | None],
        is_threaded: bool,
    ) -> None:
        super().__init__(module.isa, "pp", returns=True)
        self.module, self.storage, self.launches = module, storage, launches
        self.context, self.slots = (Pointer(self, address, INT64) for address in self.parameters)
        self.symbols: list[Symbol] = []
        # Copies into a result, each with the argument that it copies. The two may be one array.
        self.skipped_if_same: dict[Fusion, BufferView] = {}
        self._numbers = {statement: n for n, statement in enumerate(launches)}
        self._share = threads.share_function(module) if is_threaded else None
        self._splits = splits
        self.poller = interrupts.InterruptPoller(self, self.context)
        self._clock = None if module.standalone else clock_function(module)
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
        return self.context.invariant(Context.SIZES + len(self.symbols) - 1)

    def status(self) -> Vector:
        return self.context.vector(Context.STATUS)

    def emit(self, statements: Sequence[Statement | Chain]) -> None:
        for statement in statements:
            if isinstance(statement, ForLoop | WhileLoop):
                self.poller.count()
            if isinstance(statement, Branch):
                flag = self._flag(statement.flag)
                for condition, body in ((flag, statement.then), (~flag, statement.otherwise)):
                    with self.when(condition):
                        self.emit(body)
            elif isinstance(statement, ForLoop):
                counter = as_atom(statement.counter)
                assert isinstance(counter, Symbol)
                for position in self.between(0, statement.length, statement.length):
                    self.bind(counter, self.integer(position))
                    self._emit_turn(statement.body)
            elif isinstance(statement, WhileLoop):
                with self.repeat() as again:
                    self.emit(statement.test)
                    again.append(self._flag(statement.flag))
                    with self.when(again[0]):
                        self._emit_turn(statement.body)
            elif isinstance(statement, Fusion) and statement in self.skipped_if_same:
                views = statement.view, self.skipped_if_same[statement]
                target, source = (self.slots.vector(view.buffer.slot or 0) for view in views)
                with self.when(target.differs(source)):
                    self._launch(
                        self.launches[statement], self._numbers[statement], is_counted=False
                    )
            else:
                self._launch(self.launches[statement], self._numbers[statement])

    def _emit_turn(self, body: Sequence[Statement | Chain]) -> None:
        self.emit(body)
        self.poller.end_turn()

    def _flag(self, view: BufferView) -> Vector:
        return self._origin(view).vector(0)

    def _origin(self, view: BufferView) -> Pointer:
        return Pointer(self, self._address(view.buffer), view.buffer.type.dtype) + view.origin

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

    def _launch(self, launch: Launch, number: int, is_counted: bool = True) -> None:
        job, kernel, needs = launch
        items, split = job.schedule.work_items, self._splits[number]
        for slot, need in enumerate(needs):
            self._pass(slot, need)
        with self._if_any(items):
            if self._share and split:
                shares = threads.threads_and_parts(self, job.schedule, split)
                self.call(
                    self._share, self.context.address, kernel, self._block.address, items, *shares
                )
            else:
                self.call(kernel, self._block.address, 0, items, self._scratch)
        if self._clock:
            with self.when(self._is_timed):
                self.call(self._clock, self.context.address, number, self._threads_used(job, split))
        if Special.CONTEXT in needs:
            status = self.status()
            self.context.put(Context.FAILED_KERNEL, self.constant(number))
            self.leave_if(status.differs(Status.DONE), status)
        if is_counted:
            self.poller.add(job.schedule.cycles)

    def _pass(self, slot: int, need: Parameter) -> None:
        """Fill one word of the block of parameters."""
        if isinstance(need, Special):
            self._block.put_address(slot, self.context.address)
        elif not isinstance(need, BufferView):
            self._block.put(slot, self.integer(need))
        elif need.buffer.ring:
            self._block.put(slot, self.integer(self.storage.offsets[need.buffer]))
        else:
            self._block.put_address(slot, self._origin(need).address)

    def _threads_used(self, job: Job, split: ThreadSplit | None) -> Vector:
        if not split:
            return self.constant(1)
        has_workers = self.context.vector(Context.HELD_POOL).differs(0)
        count, _ = threads.threads_and_parts(self, job.schedule, split)
        return count.at_least(1).where(has_workers, 1)

    @contextmanager
    def _if_any(self, count: Dim) -> Iterator[None]:
        if bounds(count)[0] > 0:
            yield
        else:
            with self.when(self.integer(count) > 0):
                yield
