"""Checks of the rarer operators, tensors and signatures of a group, on the CPU and on a GPU."""

import functools
import operator
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

import ccl
from against_gloo import Groups, Side, same
from harness import PATIENCE, raises


def check_bitwise_operators(groups: Groups) -> None:
    def case(side: Side) -> list[Tensor]:
        ops = [ReduceOp.BAND, ReduceOp.BOR, ReduceOp.BXOR]
        tensors = [side.new(5) for _ in ops]
        for tensor, op in zip(tensors, ops, strict=True):
            side.call(dist.all_reduce, tensor, op)
        side.call(dist.reduce_scatter_tensor, part := side.new(2), side.new(2 * side.size), ops[2])
        return [*tensors, part]

    groups.compare(case, torch.uint8, torch.int32, torch.int64, torch.bool)


def check_fp8_sums_are_rounded_once(groups: Groups) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        terms = [(torch.arange(-20.0, 20) * (it + 1) / 8).to(dtype) for it in range(size)]
        dist.all_reduce(x := terms[rank].clone().to(groups.device))
        total = functools.reduce(operator.add, [term.float() for term in terms])
        same(x.float(), total.to(dtype).float())


def check_premultiplied_sums_use_each_ranks_factor(groups: Groups) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    ramp, own = torch.arange(2.0 * size), (rank + 1) / 2
    expected = sum((ramp + it) * (it + 1) / 2 for it in range(size))
    for factor in (own, torch.tensor([own], device=groups.device)):
        for async_op in (False, True):
            side = Side(dist.group.WORLD, groups.device, async_op=async_op)
            op = dist._make_nccl_premul_sum(factor)
            x, y, z, short = ((ramp + rank).to(groups.device) for _ in range(4))
            side.call(dist.all_reduce, x, op)
            side.call(dist.reduce_scatter_tensor, part := y.new_empty(2), y, op)
            side.call(dist.reduce, z, 0, op)
            side.group.allreduce(short, op).wait()
            same([x, part, short], [expected, expected.chunk(size)[rank], expected])
            if rank == 0:
                same(z, expected)


def check_sparse_tensors_are_summed(groups: Groups) -> None:
    def case(side: Side) -> list[Tensor]:
        # Rank 0 has no entries in the second, and the first has an index twice.
        indices = torch.tensor([[side.rank, 5, 5]], device=side.device)
        rows = torch.sparse_coo_tensor(indices, side.new(3), (7, 2), check_invariants=True)
        tensors = [rows, (side.new(4) * side.rank).to_sparse()]
        for tensor in tensors:
            side.call(dist.all_reduce, tensor)
        assert all(tensor.is_sparse for tensor in tensors)
        return [tensor.to_dense() for tensor in tensors]

    groups.compare(case, torch.float32, torch.int64)


def check_sparse_tensors_of_different_shapes_are_a_mismatch(groups: Groups) -> None:
    for async_op in (False, True):
        side = Side(dist.new_group(), groups.device, async_op=async_op)
        # One rank's abort may reach another before that has seen the mismatch.
        with raises(ccl.Error, "differ in shape"):
            side.call(dist.all_reduce, side.new(2 + side.rank).to_sparse())
        dist.barrier()
        dist.distributed_c10d._abort_process_group(side.group)


def check_only_some_ranks_spell_out_the_splits_of_an_all_to_all(groups: Groups) -> None:
    def case(side: Side) -> object:
        splits = [2] * side.size if side.rank == 0 else None
        even, x = side.new(2 * side.size), side.new(2 * side.size, 1)
        side.call(dist.all_to_all_single, even, x, splits, splits)
        # Only the last rank's parts are uneven, by what it keeps.
        splits = [1] * side.rank + [3] if side.rank == side.size - 1 else None
        rows = sum(splits or [side.size])
        side.call(
            dist.all_to_all_single, mixed := side.new(rows), side.new(rows, 1), splits, splits
        )
        side.call(dist.all_to_all_single, x, x.clone() if side.group is groups.gloo else x)
        return even, mixed, x

    groups.compare(case)


def check_the_short_forms_of_a_groups_methods(groups: Groups) -> None:
    def case(side: Side) -> object:
        group, limit = side.group, timedelta(seconds=PATIENCE)
        x = [side.new(2, salt) for salt in range(9)]
        lists, whole = [side.each(lambda _: 2) for _ in range(2)], side.new(2 * side.size)
        is_root = side.rank == 1
        works = [
            group.allreduce(x[0]),
            group.allreduce(x[1], ReduceOp.MAX, limit),
            group.allreduce([x[2]], op=ReduceOp.MIN),
            group.allreduce(tensors=[x[3]], opts=dist.AllreduceOptions()),
            group.broadcast(x[4], 1),
            group.reduce(x[5], root=1, op=ReduceOp.MAX),
            group.allgather(lists[0], side.new(2)),
            group.gather(lists[1] if is_root else [], side.new(2), 1),
            group.scatter(x[6], side.each(lambda _: 2) if is_root else [], 1),
            group.reduce_scatter(x[7], side.each(lambda _: 2)),
            group.alltoall_base(whole, side.new(2 * side.size, 1), [], [], limit),
            group.reduce_scatter_tensor_coalesced([x[8]], [side.new(2 * side.size)]),
            group.barrier(limit),
        ]
        assert all(work.wait() for work in works)
        return x[:5], x[5] if is_root else None, x[6:], lists, whole

    groups.compare(case)
    work = dist.group.WORLD.allreduce(x := torch.ones(1, device=groups.device))
    assert work.result()[0] is x and work.is_success()
    with raises(TypeError):
        dist.group.WORLD.allreduce(x, "sum")


def check_functional_collectives_write_into_an_output(groups: Groups) -> None:
    def case(side: Side) -> Tensor:
        ops, whole = torch.ops._c10d_functional, side.new(2 * side.size).contiguous()
        x, name = side.new(2, 1).contiguous(), side.group.group_name
        return ops.wait_tensor(ops.all_gather_into_tensor_out(x, side.size, name, out=whole))

    groups.compare(case)


def check_a_sparse_sum_reads_the_output_of_the_one_before(groups: Groups) -> None:
    size = dist.get_world_size()
    for async_op in (False, True):
        x = torch.eye(2, device=groups.device).to_sparse()
        # The delay keeps rank 0's first sum unfinished while it issues the second.
        time.sleep(0.2 * (dist.get_rank() > 0))
        first = dist.all_reduce(x, async_op=True)
        Side(dist.group.WORLD, groups.device, async_op=async_op).call(dist.all_reduce, x)
        first.wait()
        same(x.to_dense(), torch.eye(2) * size * size)


def check_parts_that_would_be_cut_in_the_wrong_places_are_refused(groups: Groups) -> None:
    ours, _ = groups.sides()
    inputs = [ours.new(1), ours.new(2)]
    by_tensor = [[torch.empty_like(x) for _ in range(ours.size)] for x in inputs]
    swapped = [[ours.new(2), ours.new(1)] for _ in range(ours.size)]
    for outputs in (by_tensor, swapped):
        with raises(ccl.InvalidArgument, "a list for each rank"):
            dist.all_gather_coalesced(outputs, inputs)
    x = torch.ones(ours.size + 1, ours.size, device=groups.device)
    with raises(ccl.InvalidArgument, "cannot share"):
        dist.all_to_all_single(torch.empty_like(x), x)
