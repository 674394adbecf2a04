"""Makes each call of torch.distributed on a group of ccl and on one of Gloo, and compares.

The default group is ccl's. Gloo's tensors are on the CPU, and ccl's on the device under test.
"""

import itertools
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import Tensor
from torch.distributed import ReduceOp
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.nn.parallel import DistributedDataParallel

import ccl
from harness import raises

warnings.filterwarnings("ignore", category=FutureWarning)


@dataclass
class Side:
    """One side of a comparison: a group, and a way to make its tensors and calls."""

    group: dist.ProcessGroup
    device: torch.device
    dtype: torch.dtype = torch.float32
    strided: bool = False
    async_op: bool = False

    def __post_init__(self) -> None:
        self.rank, self.size = self.group.rank(), self.group.size()

    def new(self, rows: int, salt: int = 0) -> Tensor:
        """Small whole numbers that differ between ranks, so that any order of sums is exact."""
        numbers = (torch.arange(rows * 2) * (self.rank + 2) + 3 * self.rank + salt) % 7
        if self.dtype.is_complex:
            numbers = numbers + 1j * numbers.flip(0)
        tensor = numbers.view(rows, 2).to(self.dtype).to(self.device)
        return tensor.t().contiguous().t() if self.strided else tensor

    def each(self, rows: Callable[[int], int]) -> list[Tensor]:
        return [self.new(rows(rank), rank + 1) for rank in range(self.size)]

    def call(self, collective: Callable[..., dist.Work], *args: object, **keywords: object) -> None:
        work = collective(*args, **keywords, group=self.group, async_op=self.async_op)
        assert (work is not None) == self.async_op
        if work is not None:
            assert work.wait()


@dataclass
class Groups:
    gloo: dist.ProcessGroup
    device: torch.device

    def sides(self) -> tuple[Side, Side]:
        return Side(dist.group.WORLD, self.device), Side(self.gloo, torch.device("cpu"))

    def compare(self, case: Callable[[Side], object], *dtypes: torch.dtype) -> None:
        """Gloo's plain form is the reference for all forms: it ignores some tensors' strides."""
        for dtype in dtypes or [torch.float32]:
            expected = case(Side(self.gloo, torch.device("cpu"), dtype))
            for form in itertools.product([False, True], repeat=2):
                same(case(Side(dist.group.WORLD, self.device, dtype, *form)), expected)


def same(actual: object, expected: object, tolerance: float = 0) -> None:
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance, check_device=False)


def check_all_reduce(groups: Groups) -> None:
    def case(side: Side) -> list[Tensor]:
        ops = [ReduceOp.SUM, ReduceOp.PRODUCT, ReduceOp.MIN, ReduceOp.MAX]
        tensors = [side.new(5) for _ in ops]
        for tensor, op in zip(tensors[: 1 if side.dtype.is_complex else 4], ops, strict=False):
            side.call(dist.all_reduce, tensor, op)
        return tensors

    floats = [torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64]
    groups.compare(case, *floats, torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool)


def check_all_reduce_averages_and_takes_large_empty_and_trainable_tensors(groups: Groups) -> None:
    def case(side: Side) -> list[Tensor]:
        tensors = [side.new(100_000), side.new(0), side.new(1)[0, 0], side.new(3).requires_grad_()]
        for tensor in tensors:
            side.call(dist.all_reduce, tensor)
        mean = side.new(4) * side.size
        side.call(dist.all_reduce, mean, ReduceOp.AVG)
        return [*tensors, mean.round()]

    groups.compare(case)


def check_reduce_and_broadcast(groups: Groups) -> None:
    def reduce(side: Side) -> Tensor | None:
        side.call(dist.reduce, tensor := side.new(3), 1, ReduceOp.MAX)
        return tensor if side.rank == 1 else None

    def broadcast(side: Side) -> Tensor:
        tensor = side.new(3)
        # Gloo lacks some of these types.
        side.call(
            dist.broadcast, tensor.view(torch.uint8) if side.group is groups.gloo else tensor, 1
        )
        return tensor.contiguous().view(torch.uint8)

    groups.compare(reduce)
    groups.compare(broadcast, torch.float32, torch.int16, torch.complex64, torch.float8_e4m3fn)


def check_all_gather(groups: Groups) -> None:
    def case(side: Side) -> object:
        parts, whole = side.each(lambda _: 3), side.new(3 * side.size)
        side.call(dist.all_gather, parts, side.new(3))
        side.call(dist.all_gather_into_tensor, whole, side.new(3, 1))
        in_place = side.new(3 * side.size)
        side.call(dist.all_gather_into_tensor, in_place, in_place.chunk(side.size)[side.rank])
        return parts, whole, in_place

    groups.compare(case, torch.float32, torch.int64)


def check_reduce_scatter(groups: Groups) -> None:
    def case(side: Side) -> object:
        from_list, from_tensor = side.new(3), side.new(3)
        side.call(dist.reduce_scatter, from_list, side.each(lambda _: 3))
        side.call(dist.reduce_scatter_tensor, from_tensor, side.new(3 * side.size), ReduceOp.MIN)
        return from_list, from_tensor

    groups.compare(case, torch.float32, torch.int32)


def check_gather_and_scatter(groups: Groups) -> None:
    def case(side: Side) -> object:
        parts, own = side.each(lambda _: 2) if side.rank == 1 else None, side.new(2)
        side.call(dist.gather, side.new(2, 4), parts, 1)
        side.call(dist.scatter, own, side.each(lambda _: 2) if side.rank == 0 else None, 0)
        return parts, own

    groups.compare(case)


def check_all_to_all(groups: Groups) -> None:
    def case(side: Side) -> object:
        even, uneven = side.new(2 * side.size), side.new(side.rank * side.size)
        side.call(dist.all_to_all_single, even, side.new(2 * side.size, 1))
        sends, recvs = list(range(side.size)), [side.rank] * side.size
        side.call(dist.all_to_all_single, uneven, side.new(sum(sends)), recvs, sends)
        parts = side.each(lambda _: side.rank)
        if side.group is groups.gloo:
            # Gloo has no list form for parts of different sizes.
            whole, inputs = torch.cat(parts), torch.cat(side.each(lambda rank: rank))
            side.call(dist.all_to_all_single, whole, inputs, recvs, sends)
            parts = list(whole.split(recvs))
        else:
            side.call(dist.all_to_all, parts, side.each(lambda rank: rank))
        return even, uneven, parts

    groups.compare(case)


def check_lists_may_be_uneven_which_gloo_refuses(groups: Groups) -> None:
    ours, gloo = groups.sides()
    expected, parts = [None] * ours.size, ours.each(lambda rank: rank)
    dist.all_gather_object(expected, gloo.new(gloo.rank), groups.gloo)
    dist.all_gather(parts, ours.new(ours.rank))
    same(parts, expected)
    dist.all_gather_object(expected, gloo.each(lambda rank: rank), groups.gloo)
    dist.reduce_scatter(own := ours.new(ours.rank), ours.each(lambda rank: rank))
    same(own, sum(inputs[ours.rank] for inputs in expected))


def check_coalesced_calls(groups: Groups) -> None:
    def case(side: Side) -> object:
        sums, lists = (
            [side.new(2), side.new(3)],
            [[side.new(2), side.new(1)] for _ in side.each(int)],
        )
        side.call(dist.all_reduce_coalesced, sums)
        side.call(dist.all_gather_coalesced, lists, [side.new(2, 1), side.new(1, 2)])
        wholes, copies = [side.new(side.size), side.new(2 * side.size)], [side.new(2), side.new(3)]
        with dist._coalescing_manager(side.group, async_ops=True) as manager:
            for rows, whole in enumerate(wholes, 1):
                dist.all_gather_into_tensor(whole, side.new(rows), side.group)
        manager.wait()
        with dist._coalescing_manager(
            side.group, None if side.group is groups.gloo else side.device
        ):
            for root, copy in enumerate(copies):
                dist.broadcast(copy, root, side.group)
        return sums, lists, wholes, copies

    groups.compare(case)


def check_objects(groups: Groups) -> None:
    def case(side: Side) -> object:
        own, group = {"rank": "x" * side.rank}, side.group
        everyone, copies, part, message = [None] * side.size, [own, side.rank], [None], [None]
        at_root = [None] * side.size if side.rank == 1 else None
        dist.all_gather_object(everyone, own, group)
        dist.broadcast_object_list(copies, 1, group)
        dist.gather_object(own, at_root, 1, group)
        dist.scatter_object_list(part, everyone[::-1], 0, group)
        if side.rank == 0:
            dist.send_object_list([own], 1, group)
        elif side.rank == 1:
            dist.recv_object_list(message, 0, group)
        side.call(dist.barrier)
        return everyone, copies, at_root, part, message

    ours, gloo = groups.sides()
    assert case(ours) == case(gloo)


def check_send_and_recv(groups: Groups) -> None:
    def case(side: Side) -> object:
        first, second = side.new(3), side.new(4)
        if side.rank == 0:
            dist.send(first, 1, side.group)
            dist.irecv(second, 1, side.group, tag=3).wait()
        elif side.rank == 1:
            assert dist.recv(first, 0, side.group) == 0
            dist.isend(second, 0, side.group, tag=3).wait()
        return first, second

    groups.compare(case)


def check_a_ring_of_large_messages_in_batch_isend_irecv(groups: Groups) -> None:
    def case(side: Side) -> Tensor:
        after, before = (side.rank + 1) % side.size, (side.rank - 1) % side.size
        send = dist.P2POp(dist.isend, side.new(100_000), after, side.group)
        recv = dist.P2POp(dist.irecv, theirs := side.new(100_000, 1), before, side.group)
        for work in dist.batch_isend_irecv([send, recv]):
            work.wait()
        return theirs

    groups.compare(case)
    # Only calls that are issued together can go from a rank to itself.
    ours, _ = groups.sides()
    ends = [(dist.isend, ours.new(3, 1)), (dist.irecv, ours.new(3))]
    with torch.device(ours.device):
        works = dist.batch_isend_irecv([dist.P2POp(*end, ours.rank) for end in ends])
    works[0].wait()
    same(ends[1][1], ends[0][1])


def check_works_give_futures(groups: Groups) -> None:
    def case(side: Side) -> object:
        work = dist.all_reduce(side.new(3), group=side.group, async_op=True)
        doubled = work.get_future().then(lambda future: future.value()[0] * 2).wait()
        return doubled, work.get_future().wait()

    groups.compare(case)


def check_asynchronous_calls_feed_each_other_and_a_barrier_ends_them(groups: Groups) -> None:
    def case(side: Side) -> object:
        inputs, own, parts = side.each(lambda _: 20_000), side.new(20_000), side.each(lambda _: 2)
        keywords = {"group": side.group, "async_op": side.async_op}
        dist.all_reduce(inputs[0], **keywords)
        dist.all_reduce(inputs[0], **keywords)
        dist.reduce_scatter(own, inputs, **keywords)
        dist.all_gather(parts, side.new(2), **keywords)
        dist.barrier(side.group)
        return own, parts

    groups.compare(case)


def check_functional_collectives(groups: Groups) -> None:
    def case(side: Side) -> object:
        x, group = side.new(2 * side.size).contiguous(), side.group
        results = [
            functional.all_reduce(x, "sum", group),
            functional.broadcast(x, 1, group),
            functional.all_gather_tensor(x, 0, group),
            functional.reduce_scatter_tensor(x, "max", 0, group),
            functional.all_to_all_single(x, None, None, group),
            *functional.all_reduce_coalesced([x, x + 1], "sum", group),
        ]
        dist.all_reduce(results[0][1:], group=group)
        return [result + 0 for result in results]

    groups.compare(case)


def check_a_new_group_numbers_its_ranks_anew(groups: Groups) -> None:
    members, results = [0, dist.get_world_size() - 1], []
    for backend, device in ((None, groups.device), ("gloo", torch.device("cpu"))):
        group = dist.new_group(members, backend=backend)
        if dist.get_rank() in members:
            side = Side(group, device)
            side.call(dist.broadcast, x := side.new(2), members[1])
            side.call(dist.all_gather, parts := side.each(lambda _: 1), side.new(1))
            results.append((side.rank, x, parts))
            assert group.name() == (backend or "ccl") and dist.get_backend(group).endswith(
                group.name()
            )
            dist.destroy_process_group(group)
    same(results[:1], results[1:])


def check_device_mesh_and_dtensor(groups: Groups) -> None:
    def case(side: Side, mesh: DeviceMesh) -> object:
        rows = distribute_tensor(side.new(7), mesh, [Shard(0)])
        columns = distribute_tensor(side.new(7).t().contiguous(), mesh, [Shard(1)])
        partial = DTensor.from_local(side.new(2 * side.size), mesh, [Partial()])
        square = distribute_tensor(side.new(side.size**2).view(2 * side.size, -1), mesh, [Shard(0)])
        return [
            rows.redistribute(placements=[Replicate()]).to_local() + 0,
            (columns @ rows).full_tensor() + 0,
            partial.redistribute(placements=[Shard(0)]).to_local() + 0,
            square.redistribute(placements=[Shard(1)]).to_local() + 0,
        ]

    ours, gloo = groups.sides()
    mesh = init_device_mesh(ours.device.type, (1, ours.size), mesh_dim_names=("dp", "tp"))
    assert isinstance(mesh.get_group("tp"), ccl.torch.ProcessGroup)
    same(case(ours, mesh["tp"]), case(gloo, DeviceMesh.from_group(groups.gloo, "cpu")))


def check_ddp_gives_the_same_losses(groups: Groups) -> None:
    def train(group: dist.ProcessGroup) -> list[float]:
        torch.manual_seed(dist.get_rank())
        layers = [torch.nn.Linear(8, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 1)]
        module = torch.nn.Sequential(*layers).to(groups.device)
        model = DistributedDataParallel(module, process_group=group, bucket_cap_mb=0.001)
        losses, x = [], torch.randn(16, 8).to(groups.device)
        for _ in range(6):
            loss = (model(x) - x.sum(1, keepdim=True)).square().mean()
            loss.backward()
            for parameter in model.parameters():
                parameter.data -= 0.02 * parameter.grad
            model.zero_grad()
            losses.append(loss.item())
        return losses

    # Sums of more than two terms depend on their order.
    losses, expected = train(dist.group.WORLD), train(groups.gloo)
    same(losses, expected, 0 if dist.get_world_size() == 2 else 1e-5)
    assert losses[-1] < losses[0]


def check_what_is_missing_is_refused(groups: Groups) -> None:
    ours, _ = groups.sides()
    with raises(ccl.InvalidArgument, "not defined"):
        dist.all_reduce(ours.new(1), ReduceOp.BXOR)
    if ours.device.type != "cpu":
        with raises(ccl.Unsupported, "any source"):
            dist.recv(ours.new(1))
    with raises(ccl.Unsupported, "only SUM"):
        dist.all_reduce(ours.new(1).to_sparse(), ReduceOp.MAX)
    with raises(ccl.Unsupported, "dense"):
        dist.broadcast(ours.new(1).to_sparse(), 0)
    with raises(ccl.InvalidArgument, "one dtype"):
        mixed = [ours.new(1), ours.new(1).int()]
        dist.group.WORLD.allgather_coalesced([mixed] * ours.size, mixed)
    with raises(ccl.InvalidArgument, "1 tensors for"):
        dist.all_gather([ours.new(1)], ours.new(1))
