"""A process group's communicators, and the streams that its calls go to."""

from __future__ import annotations

import warnings
from collections import deque
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TypeAlias

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _allow_inflight_collective_as_graph_input

from .._communicator import Communicator, check_all_on, connect
from .._errors import Error, InvalidArgument, Timeout, Unsupported
from .._native import Stream, foreign_stream
from ._work import DONE, Plan, Work, copy, poll

AnyDevice: TypeAlias = "torch.device | str | int | None"
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Options:
    """The `pg_options` of a group. Without any, a new group has those of the default group."""

    is_high_priority_stream: bool = False
    """Whether the communication stream has high priority, and carries every call."""
    reproducible: bool = False
    """Whether reductions on GPUs are deterministic, with the same bits as on the CPU."""


class Backend:
    """The object that `group._get_backend(device)` returns. One serves all devices of a group.

    On a GPU, point-to-point calls and calls with `async_op=True` go to the communication stream,
    after the work on the current stream. Other calls go to the current stream, until a
    communication stream is set or given high priority; then they go there too, and the current
    stream waits for them.
    """

    supports_coalescing = True
    supports_splitting = True
    """PyTorch tells a backend the `device_id` only if it says this."""

    def __init__(
        self,
        store: dist.Store,
        name: str,
        rank: int,
        world_size: int,
        timeout: timedelta,
        options: Options,
    ) -> None:
        self.options = options
        self.bound_device_id: torch.device | None = None
        self._store, self._timeout = store, timeout
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._chosen: set[torch.device] = set()
        self._stream_owners: list[object] = []
        """The owners of the streams that were set, which old works may still use long
        afterwards."""
        self._copying: deque[Work] = deque()
        """Collectives on the CPU whose outputs may have yet to be copied."""
        self._receiving: list[Work] = []
        """Receives on the CPU whose outputs may have yet to be copied. They end in any order."""
        self._cpu_streams: dict[tuple[str, int], Stream] = {}
        self._cpu = connect(
            store, rank=rank, world_size=world_size, device=CPU, name=name, timeout=timeout
        )
        self._communicators = {CPU: self._cpu}

    def get_stream(self, device: AnyDevice = None) -> torch.cuda.Stream:
        """Returns the communication stream of a GPU, by default the current GPU."""
        device = _indexed(device)
        if device not in self._streams:
            priority = -1 if self.options.is_high_priority_stream else 0
            self._streams[device] = torch.cuda.Stream(device, priority)
        return self._streams[device]

    def set_stream(self, stream: object, device: AnyDevice = None) -> None:
        """Makes `stream` the communication stream of its GPU. It may be PyTorch's or CuPy's, have
        `__cuda_stream__`, or be an integer. A stream that names no device is on `device`, by
        default the current GPU. Earlier calls keep their order with later ones."""
        if isinstance(stream, torch.cuda.Stream):
            own = stream
        else:
            handle, ordinal = foreign_stream(stream)
            gpu = _indexed(device if ordinal is None else ordinal)
            own = (
                torch.cuda.ExternalStream(handle, gpu) if handle else torch.cuda.default_stream(gpu)
            )
            self._stream_owners.append(stream)
        self._streams[own.device] = own
        self._chosen.add(own.device)

    def use_high_priority_stream(self, device: AnyDevice = None) -> None:
        """Sets a new communication stream, whose work the GPU starts before other streams'."""
        self.set_stream(torch.cuda.Stream(_indexed(device), priority=-1))

    @property
    def streams(self) -> dict[torch.device, torch.cuda.Stream]:
        """The communication stream of each GPU that the group has used, or has one for."""
        return dict(self._streams)

    def communicator(self, device: AnyDevice = None) -> Communicator:
        """Returns the group's communicator on a device, by default the current GPU. For a GPU that
        the group has not used yet, every rank must call this."""
        key = _indexed(device)
        if key not in self._communicators:
            if key.type != "cuda":
                raise Unsupported(f"ccl takes tensors on cpu and cuda, not on {key}")
            self._communicators[key] = connect(
                self._store,
                rank=self._cpu.rank,
                world_size=self._cpu.world_size,
                device=f"{'rocm' if torch.version.hip else 'cuda'}:{key.index}",
                name=f"{self._cpu.name}/gpu{len(self._communicators) - 1}",
                timeout=self._timeout,
                reproducible=self.options.reproducible,
            )
            self.get_stream(key)
        return self._communicators[key]

    def name(self) -> str:
        return "ccl"

    def eager_connect_single_device(self, device: torch.device) -> None:
        self.bound_device_id = device
        self.communicator(device)

    def supports_tensor_alloc(self, device: torch.device) -> bool:
        return False

    def abort(self) -> None:
        for comm in self._communicators.values():
            comm.abort("the process group was aborted")
        for comm in self._communicators.values():
            with suppress(Error):
                comm.close()

    def shutdown(self) -> None:
        """Raises the error of a call that has failed unnoticed, whose output may have been used."""
        with ExitStack() as each:
            each.callback(self._finish_last_copies)
            for comm in self._communicators.values():
                each.callback(comm.close)

    def _set_default_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout
        for comm in self._communicators.values():
            comm.timeout = timeout

    def _drain(self) -> None:
        """Waits for the earlier calls and the current streams, which a barrier must also cover."""
        self._finish_copies(wait=True)
        self._finish_receives()
        for device, comm in self._communicators.items():
            if device == CPU:
                continue
            for stream in (torch.cuda.current_stream(device), self._streams[device]):
                if not poll(partial(_is_idle, stream, comm.device), comm.timeout):
                    comm.synchronize()
                    raise Timeout(f"a stream of {device} was busy for {self._timeout}")
            comm.synchronize()

    def _run(self, plan: Plan, in_background: bool) -> Work:
        device, calls = plan.device or CPU, plan.calls
        comm = (self._communicators.get(device) or self._connect_for(device, plan))._native
        is_p2p = bool(calls) and calls[0][0] in ("send", "recv")
        stream = side = None
        if device.type == "cpu":
            if self._copying and not is_p2p:
                self._finish_copies(wait=not in_background or self._needs_copies(plan))
            if in_background:
                side = self._cpu_stream(calls[0][0], calls[0][4]) if is_p2p else self._cpu_stream()
        elif in_background or device in self._chosen or self.options.is_high_priority_stream:
            stream = side = self._streams[device]
        if plan.copies_in:
            # The source of a copy may be the output of a call that is still under way.
            if stream is not None:
                stream.wait_stream(torch.cuda.current_stream(device))
            elif side is not None and not is_p2p and (earlier := comm.batch([], None, side)):
                earlier.join()
            copy(plan.copies_in, stream)
        single = len(calls) == 1
        pending = comm.issue(calls[0], None, side) if single else comm.batch(calls, None, side)
        if side is None:
            if plan.copies_out:
                copy(plan.copies_out)
            return DONE
        work = plan.handle()
        work.follow(pending, stream, plan)
        if not in_background:
            work.wait()
            return work
        if _allow_inflight_collective_as_graph_input():
            work.register()
        if stream is None and plan.copies_out:
            if is_p2p:
                self._finish_receives()
            (self._receiving if is_p2p else self._copying).append(work)
        return work

    def _connect_for(self, device: torch.device, plan: Plan) -> Communicator:
        if self._cpu.world_size > 2 and plan.calls[0][0] in ("send", "recv"):
            advice = "pass device_id to init_process_group"
            warnings.warn(f"a first call on a GPU waits for all ranks; {advice}", stacklevel=6)
        return self.communicator(device)

    def _needs_copies(self, plan: Plan) -> bool:
        """Returns whether a call may use an earlier output that is yet to be copied."""
        arrays = [it for call in plan.calls for it in call[1:3] if isinstance(it, torch.Tensor)]
        return bool(plan.copies_in) or any(it.copies_to(arrays) for it in list(self._copying))

    def _finish_receives(self) -> None:
        for work in list(self._receiving):
            # Another thread may have removed it.
            with suppress(ValueError):
                if work.is_completed():
                    self._receiving.remove(work)

    def _finish_last_copies(self) -> None:
        # Closing has waited for the calls, and has raised any error that the program had not seen.
        for work in [*self._copying, *self._receiving]:
            with suppress(Error):
                work.wait()
        self._copying.clear()
        self._receiving.clear()

    def _finish_copies(self, *, wait: bool) -> None:
        with suppress(IndexError):
            while wait or self._copying[0].is_completed():
                self._copying.popleft().wait()

    def _cpu_stream(self, operation: str = "collectives", peer: int = 0) -> Stream:
        """Returns a background stream of the CPU. The collectives have one, and so do the sends to
        each peer and the receives from each, so that they all make progress independently."""
        key = (operation, peer)
        if key not in self._cpu_streams:
            if not 0 <= peer < self._cpu.world_size:
                raise InvalidArgument(f"peer {peer} is not one of {self._cpu.world_size} ranks")
            self._cpu_streams[key] = self._cpu.new_stream()
        return self._cpu_streams[key]


def _indexed(name: AnyDevice) -> torch.device:
    device = torch.device("cuda" if name is None else name)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return CPU if device.type == "cpu" else device


def _is_idle(stream: torch.cuda.Stream, device: str) -> bool:
    """Polls `stream`. A failed call of any group holds it until the error has been raised."""
    if stream.query():
        return True
    check_all_on(device)
    return False
