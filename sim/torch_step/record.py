"""Records the torch operations of a step as CUDA would run them, with their work and the memory in use."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode

from hwbed.core.errors import InputError
from hwbed.sim.torch_step.as_cuda import choosing_as_cuda, laid_out_as_cudnn
from hwbed.sim.torch_step.blocks import (
    NEVER,
    Block,
    Ledger,
    Row,
    fusion_columns,
    memory_columns,
    reuse_columns,
)
from hwbed.sim.torch_step.operators import (
    Operator,
    dense_parts,
    operator_of,
    signature,
    storage_of,
    tensors_in,
)
from hwbed.sim.torch_step.table import COLUMNS, Parameters, Work
from hwbed.sim.torch_step.values import Values
from hwbed.sim.torch_step.work import Described, describe

Built = TypeVar("Built")
_MOST_REMEMBERED = 20_000


class _Shape(NamedTuple):
    size: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


_remembered: dict[Any, tuple[Described, Callable[[Any], Any] | None]] = {}
"""By an operator and its arguments' signature: its work, and what makes its results on the meta device.
torch works most of those out in Python, which would take most of a recording's time."""


def _result_maker(output: Any, args: Any, inputs: list[Tensor]) -> Callable[[Any], Any] | None:
    """Return a function from the arguments to a like result, unless the result is of an unusual kind."""
    if output is None or (args and output is args[0]):
        return (lambda _: None) if output is None else (lambda args: args[0])
    results, many = tensors_in(output), isinstance(output, list | tuple)
    if not results or not all(
        each.is_meta and each.layout == torch.strided for each in (*results, *inputs[:1])
    ):
        return None
    storages = {storage_of(each) for each in results}
    if len(storages) < len(results) or any(storage_of(dense_parts(each)[0]) in storages for each in inputs):
        return None
    kind = type(output)
    shapes = [
        _Shape(each.shape, each.stride(), each.dtype) if isinstance(each, Tensor) else each
        for each in (output if many else [output])
    ]

    def make(_: Any) -> Any:
        made = [
            torch.empty_strided(each.size, each.stride, dtype=each.dtype, device="meta")
            if isinstance(each, _Shape)
            else each
            for each in shapes
        ]
        return kind(made) if many else made[0]

    return None if any(isinstance(each, list) for each in shapes) else make


def _allows_tf32(family: str) -> bool:
    """By default torch lets cuDNN's convolutions round float32 to TF32, but not cuBLAS's products."""
    backends: Any = torch.backends
    if "convolution" in family:
        return bool(backends.cudnn.conv.fp32_precision == "tf32")
    return "product" in family and backends.cuda.matmul.fp32_precision == "tf32"


def _resident_tensors(holder: Any) -> Iterator[Tensor]:
    if isinstance(holder, Tensor):
        yield holder
    elif isinstance(holder, nn.Module):
        yield from (*holder.parameters(), *holder.buffers())
    elif isinstance(holder, dict | list | tuple):
        for each in holder.values() if isinstance(holder, dict) else holder:
            yield from _resident_tensors(each)
    else:
        raise InputError(f"`resident` takes modules, optimisers and tensors; got {type(holder).__name__}.")


class _Recorder(TorchDispatchMode):
    def __init__(self, values: Values) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.ledger, self.values = Ledger(), values
        self.hooks = ExitStack()
        self._optimizing = 0
        self._gradients: dict[Block, int] = {}
        """The size of each trained weight's gradient."""
        self._first_writes: set[int] = set()
        """The rows that made an optimiser's state. Later steps do not have them."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise each operation goes through a wrapper of torch.compile's.

    @property
    def _phase(self) -> str:
        if torch._C._current_graph_task_id() >= 0:
            return "backward"
        # An optimiser turns gradients off, but for its closure.
        return "optimizer" if self._optimizing and not torch.is_grad_enabled() else "forward"

    def hold(self, tensor: Tensor) -> Block:
        """Return the block of a tensor that is in memory, and note whether it is a weight."""
        block = self.ledger.block_of(dense_parts(tensor)[-1])
        if block.born < 0 and block.kind == "activations":
            base = tensor if tensor._base is None else tensor._base
            if isinstance(base, nn.Parameter):
                self._hold_weight(base, block)
        return block

    def _hold_weight(self, weight: Any, block: Block) -> None:
        block.kind = "weights"
        if weight.requires_grad and not weight.is_inference():
            self.hooks.callback(weight.register_post_accumulate_grad_hook(self._hold_gradient).remove)
        if weight.grad is not None:
            self.ledger.block_of(dense_parts(weight.grad)[-1]).kind = "gradients"

    def _hold_gradient(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self.ledger.block_of(dense_parts(weight.grad)[-1]).kind = "gradients"
        self._gradients[self.ledger.block_of(weight)] = weight.numel() * weight.itemsize

    def before_optimizer(self, *_: Any) -> None:
        self._optimizing += 1

    def after_optimizer(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        self._optimizing -= 1
        self.hold_state(optimizer)
        for group in optimizer.param_groups:
            for weight in group["params"]:  # It need not be an nn.Parameter.
                if weight.grad is not None:
                    self.ledger.block_of(weight).kind = "weights"
                    self._hold_gradient(weight)

    def hold_state(self, optimizer: torch.optim.Optimizer) -> None:
        """State that this step has made is there from the start of every later one."""
        for state in optimizer.state.values():
            for tensor in tensors_in(list(state.values())):
                block = self.ledger.block_of(dense_parts(tensor)[-1])
                if block.born >= 0 and self.ledger.rows[block.born].work.operation == "zeros_like":
                    self._first_writes.add(block.born)
                block.kind, block.born = "optimizer", -1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = operator_of(func), kwargs or {}
        if operator.is_composite:  # In inference mode, `linear` and its like arrive whole.
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        if operator.is_view:
            if args and isinstance(args[0], nn.Parameter):
                self.hold(args[0])
            self.ledger.rows.append(Row(Work(operator.name), self._phase))
            return func(*args, **kwargs)
        given = dict(zip(operator.arguments, args, strict=False)) | kwargs
        inputs = tensors_in(list(given.values()))
        read = [] if operator.name == "lift_fresh" else [self.hold(each) for each in inputs]
        output, written, described = self._run(func, operator, given, (args, kwargs), inputs)
        made = [self.ledger.block_of(dense_parts(each)[-1], is_new=True) for each in written]
        self._add(described, inputs + written, read, made)
        return output

    def _run(
        self,
        func: Any,
        operator: Operator,
        given: dict[str, Any],
        call: tuple[Any, Any],
        inputs: list[Tensor],
    ) -> tuple[Any, list[Tensor], Described]:
        args, kwargs = call
        on_meta = any(each.is_meta for each in inputs) or str(kwargs.get("device")) == "meta"
        output = self.values.read(func, operator, args, kwargs) if on_meta else NotImplemented
        was_read = output is not NotImplemented
        key = None
        if not was_read and not (operator.reads_values and not on_meta) and "out" not in kwargs:
            shapes = signature([args, list(kwargs.items())])
            key = func, shapes, len(set(map(id, inputs))), torch.get_default_dtype()
        described, make = _remembered.get(key, (None, None))
        if make is not None:
            output = make(args)
        elif on_meta and operator.changes and not func._schema.returns:  # foreach, and fused optimisers
            output = None
        elif not was_read:
            output = func(*args, **kwargs)
            output = laid_out_as_cudnn(operator.name, given, output) if on_meta else output
        results = tensors_in([output, [given.get(name) for name in operator.changes]])
        written = list({id(each): each for each in results}.values())
        if described is None:
            described = describe(func, operator, given, call, output, written)
            if len(_remembered) > _MOST_REMEMBERED:
                _remembered.clear()
            if key is not None:
                _remembered[key] = described, _result_maker(output, args, inputs) if on_meta else None
        if on_meta and not was_read and written:
            self.values.follow(func, operator, call, inputs, written)
        return output, written, described

    def _add(self, described: Described, tensors: list[Tensor], read: list[Block], made: list[Block]) -> None:
        work, phase, on_cpu = described.work, self._phase, all(each.is_cpu for each in tensors)
        if on_cpu and not any(each.ndim for each in tensors) and not any(each.computed for each in read):
            work = Work(work.operation)
        if work.dtype == "float32" and work.tiles and _allows_tf32(work.family):
            work = work._replace(dtype="tfloat32")
        for block in made:
            block.computed = work.kernel
            if phase == "optimizer" and block.born == len(self.ledger.rows):
                block.kind = "optimizer"
        if work.operation == "_to_copy" and read[0].kind == "weights" and made[0].bytes < read[0].bytes:
            made[0].kind, read[0].copy_bytes = "weight_copies", made[0].bytes
        reads = list(zip(read, described.reads, strict=False))
        writes = list(zip(made, described.writes, strict=True))
        self.ledger.rows.append(Row(work, phase, on_cpu, reads, writes))
        if described.then:
            self.ledger.rows.append(Row(described.then, phase, on_cpu, writes[:1], writes[:1]))

    def table(self) -> pd.DataFrame:
        rows, blocks = self.ledger.rows, self.ledger.blocks
        # Beside tensors on a device, those on the CPU are the host's.
        has_device = any(not block.on_cpu and block.bytes > 8 for block in blocks)
        if has_device:
            blocks = [block for block in blocks if not block.on_cpu]
        rows = [
            Row(Work(row.work.operation), row.phase)
            if (has_device and row.on_cpu) or index in self._first_writes
            else row
            for index, row in enumerate(rows)
        ]
        table = pd.DataFrame([row.work for row in rows], columns=list(Work._fields)).assign(
            phase=[row.phase for row in rows],
            on_weights=[_is_on_weights(row) for row in rows],
            **reuse_columns(rows),
            **fusion_columns(rows),
            **memory_columns(blocks, len(rows)),
        )
        table = table[list(COLUMNS)].astype(COLUMNS)
        weights = [block for block in blocks if block.kind == "weights" and block.died == NEVER]
        mixed = any(block.copy_bytes for block in weights)  # FSDP then sends all in 16 bits.
        gathered = [block.bytes // (2 if mixed and block.dtype == torch.float32 else 1) for block in weights]
        gradients = list(self._gradients.values())
        held = Parameters(
            sum(block.bytes for block in weights),
            sum(gathered),
            max(gathered, default=0),
            sum(gradients),
            max(gradients, default=0),
        )
        table.attrs.update(held._asdict().items())
        return table[~np.isin(np.arange(len(table)), list(self._first_writes))].reset_index(drop=True)


def _is_on_weights(row: Row) -> bool:
    """Whether an operation touches only weights, gradients and state, so that sharding divides its work."""
    if row.phase == "optimizer":
        return True
    kinds = [block.kind for block, size in (*row.reads, *row.writes) if size > 8]
    return row.work.tiles == 0 and bool(kinds) and "activations" not in kinds


@contextmanager
def _recording(values: Values, as_cuda: bool) -> Iterator[_Recorder]:
    recorder = _Recorder(values)
    with recorder.hooks as stack:
        stack.callback(recorder.ledger.close)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(
            False
        )  # It would hide a whole encoder layer in one operation.
        stack.callback(register_optimizer_step_pre_hook(recorder.before_optimizer).remove)
        stack.callback(register_optimizer_step_post_hook(recorder.after_optimizer).remove)
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if as_cuda:
            stack.enter_context(choosing_as_cuda())
        yield recorder


def record_operations(
    step: Callable[[], object], *, warm_up: bool = False, resident: Iterable[Any] = (), as_cuda: bool = True
) -> pd.DataFrame:
    """Call `step` once, and return a row for each torch operation that it ran, backward passes included.

    With tensors on the meta device, the step needs no memory and no weights. The main columns are
    `operation`, `phase`, `kernel` (false for views and the host's work), `waits` (Python needs its result),
    `dtype`, `flops`, `bytes` and `live_bytes`. Work outside torch is not seen.

    `warm_up` calls the step once before that, to fill its caches. An optimiser's state needs none.
    `resident` lists modules, optimisers and tensors that take memory although the step does not touch them.
    Without `as_cuda`, torch chooses its kernels as usual, which suits an estimate for a CPU.
    """
    if not callable(step):
        raise InputError(f"expected a function that runs one step; got {type(step).__name__}.")
    values = Values()
    if warm_up:
        with _recording(values, as_cuda) as recorder, recorder:
            step()
    with _recording(values, as_cuda) as recorder:
        for holder in (
            [resident] if isinstance(resident, nn.Module | Tensor | torch.optim.Optimizer) else resident
        ):
            if isinstance(holder, torch.optim.Optimizer):
                recorder.hold_state(holder)
            else:
                for tensor in _resident_tensors(holder):
                    recorder.hold(tensor)
        with recorder:
            step()
    return recorder.table()


def weightless(build: Callable[[], Built]) -> Built:
    """Call `build` with the meta device as the default, and return its result: a model without weights.

    Unlike under `torch.device("meta")` alone, it may read a tensor's value as it goes.
    """
    with _recording(Values(), as_cuda=False) as recorder, torch.device("meta"), recorder:
        return build()
