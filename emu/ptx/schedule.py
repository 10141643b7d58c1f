"""Which threads run next, and who waits for whom.

Threads at the same instruction run together, and those furthest behind go first, so that branches
rejoin. At a barrier or a warp's exchange, threads wait until their partners have come or exited.
"""

import numpy as np

from hwbed.emu.cuda.device import KernelFault
from hwbed.emu.ptx import warps
from hwbed.emu.ptx.opcodes import Lanes
from hwbed.emu.ptx.syntax import Instruction, Label
from hwbed.emu.ptx.threads import Threads

_DIVERGENT, _SYNCWARP = "divergent barrier", "bar.warp.sync"


def _joined(some: Lanes | None, others: Lanes) -> Lanes:
    return others if some is None else np.sort(np.concatenate([some, others]), kind="stable")


class Schedule:
    def __init__(self, threads: Threads, instructions: list[Instruction]) -> None:
        self._threads, self._instructions = threads, instructions
        self.ready: dict[int, Lanes] = {0: np.flatnonzero(threads.live)}
        self.waiting: dict[int, Lanes] = {}
        self._resting: dict[int, Lanes] = {}
        self._changed = False
        self._live = len(self.ready[0])
        self._synced = np.zeros(threads.count, np.bool)
        """Those that wait at a __syncwarp, and whose partners have since met them at another."""
        self.last_access = np.full(threads.count, -1)
        """The instruction of each thread's latest memory access."""

    def take(self) -> tuple[int, Lanes] | None:
        """Return the next instruction's index and its threads, or None when all have exited."""
        if not self.ready and self._changed:
            self.ready, self.waiting, self._changed = self.waiting, {}, False
        if not self.ready:
            self.ready, self._resting = self._resting, {}
        if self.ready:
            index = min(self.ready)
            return index, _joined(self.waiting.pop(index, None), self.ready.pop(index))
        if self.waiting:
            raise self._deadlock()
        return None

    def send(self, lanes: Lanes, index: int, *, last: bool = False) -> None:
        """With `last`, they go on only when no others can."""
        if len(lanes):
            queue = self._resting if last else self.ready
            queue[index] = _joined(queue.get(index), lanes)

    def exit(self, lanes: Lanes) -> None:
        self._threads.live[lanes] = False
        self._live -= len(lanes)
        self.wake()

    def wake(self) -> None:
        """Let the threads that wait try again, once no others can run."""
        self._changed = True

    def are_all(self, lanes: Lanes) -> bool:
        """Whether no other threads are left."""
        return len(lanes) == self._live

    def meet_in_blocks(self, lanes: Lanes, index: int) -> Lanes:
        """Return the threads that may pass a barrier.

        As on a GPU, a thread that returned early is not waited for. One that went on to use memory
        beyond the barrier has gone around it, which is a fault.
        """
        threads = self._threads
        if len(lanes) == threads.count:
            return lanes
        blocks, live = lanes // threads.per_block, threads.live.reshape(-1, threads.per_block)
        whole = np.bincount(blocks, minlength=len(live)) == live.sum(axis=1)
        passing = self.hold_back(lanes, whole[blocks], index)
        around = ~live & (self.last_access.reshape(live.shape) > index)
        around[np.setdiff1d(np.arange(len(live)), passing // threads.per_block)] = False
        if around.any():
            around &= np.isin(self.last_access, self._reachable(index)).reshape(live.shape)
        if around.any():
            thread = int(around.argmax())
            later = self._instructions[self.last_access[thread]].place
            raise KernelFault(_DIVERGENT, f"goes on to {later}, while others of its block wait here", thread)
        self.last_access.reshape(live.shape)[whole] = -1
        return passing

    def meet_in_warps(self, lanes: Lanes, members: Lanes | None, index: int) -> Lanes:
        """Return the threads whose `members` are all here. None means all 32, even those that exited."""
        threads = self._threads
        if members is not None and not (named := members >> lanes % 32 & 1).all():
            raise KernelFault(_DIVERGENT, "is not in the mask that it gives", lanes[named.argmin()])
        if len(lanes) == threads.count or not len(lanes):
            return lanes
        # Lanes may meet at different __syncwarp calls, as in the two arms of a branch.
        code = self._instructions
        others = [at for at in self.waiting if code[at].opcode == code[index].opcode == _SYNCWARP]
        present = warps.masks(threads, np.concatenate([lanes, *(self.waiting[at] for at in others)]))
        absent = ~present[lanes // 32]
        if members is not None:
            absent &= members & warps.masks(threads, threads.live)[lanes // 32]
        meets = (absent == 0) & ~self._synced[lanes]
        passes, self._synced[lanes] = meets | self._synced[lanes], False
        if others and members is not None and meets.any():
            self._release(others, lanes[meets], np.broadcast_to(members, lanes.shape)[meets])
        return self.hold_back(lanes, passes, index)

    def _release(self, calls: list[int], lanes: Lanes, members: Lanes) -> None:
        met = np.zeros(self._threads.count // 32, np.uint32)
        np.bitwise_or.at(met, lanes // 32, members)
        for index in calls:
            waiting = self.waiting.pop(index)
            self._synced[waiting] |= warps.as_flags(met).ravel()[waiting]
            self.send(waiting, index)

    def _reachable(self, start: int) -> list[int]:
        found, open_ends = set(), [start]
        while open_ends:
            if (index := open_ends.pop()) not in found:
                found.add(index)
                opcode, operands, guard, _ = self._instructions[index]
                labels = [each for each in operands if isinstance(each, Label)]
                open_ends += [target.index for label in labels for target in label.targets or [label]]
                if guard is not None or not (labels or opcode == "exit"):
                    open_ends.append(index + 1)
        return list(found)

    def hold_back(self, lanes: Lanes, passes: Lanes, index: int) -> Lanes:
        """Return the threads that pass. The others wait at this instruction."""
        if not passes.all():
            self.waiting[index] = _joined(self.waiting.get(index), lanes[~passes])
        return np.asarray(lanes[passes])

    def _deadlock(self) -> KernelFault:
        index, per_block = min(self.waiting), self._threads.per_block
        thread = self.waiting[index][0]
        elsewhere = [
            self._instructions[other].place
            for other, lanes in self.waiting.items()
            if other != index and (lanes // per_block == thread // per_block).any()
        ]
        others = f"wait at {elsewhere[0]}" if elsewhere else "have exited, or are not in the block"
        fault = KernelFault(_DIVERGENT, f"waits for threads that {others}", thread)
        fault.place = self._instructions[index].place
        return fault
