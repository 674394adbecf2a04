"""Checks of what training uses, each against arithmetic on one rank, on the CPU and a GPU."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.nn.functional import all_gather
from torch.distributed.tensor import DTensor, Partial
from torch.nn.parallel import DistributedDataParallel

import ccl.torch
from against_gloo import Groups, same


def batches(width: int) -> list[Tensor]:
    """Every rank's input. Rank `r` has `r + 2` rows."""
    random = torch.Generator().manual_seed(1)
    return [torch.randn(rank + 2, width, generator=random) for rank in range(dist.get_world_size())]


def network() -> nn.Module:
    """The same on every rank, with sizes that the ranks do not divide."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 7), nn.Tanh(), nn.Linear(7, 5))


def summed_gradients(module: nn.Module, inputs: list[Tensor]) -> list[Tensor]:
    for x in inputs:
        module(x).square().sum().backward()
    return [parameter.grad for parameter in module.parameters()]


def check_fsdp2_divides_gradients_by_its_factor(groups: Groups) -> None:
    inputs, mesh = batches(4), init_device_mesh(groups.device.type, (dist.get_world_size(),))
    expected = [total / 5 for total in summed_gradients(network(), inputs)]
    for dtype, tolerance in ((torch.float32, 1e-4), (torch.bfloat16, 3e-2)):
        policy = MixedPrecisionPolicy(reduce_dtype=dtype)
        model = fully_shard(network().to(groups.device), mesh=mesh, mp_policy=policy)
        model.set_gradient_divide_factor(5)
        shards = summed_gradients(model, [inputs[dist.get_rank()].to(groups.device)])
        same([shard.full_tensor() + 0 for shard in shards], expected, tolerance)


@contextmanager
def with_a_device_id(device: torch.device) -> Iterator[None]:
    """PyTorch splits only a group that has an accelerator, so on the CPU this passes it for one."""
    if device.type != "cpu":
        yield
        return
    with (
        mock.patch.object(dist.group.WORLD._backend, "bound_device_id", torch.device("cpu", 0)),
        mock.patch("torch.accelerator.current_accelerator", return_value=device),
        mock.patch("torch.accelerator.is_available", return_value=True),
        mock.patch("torch.cuda.is_available", return_value=True),
    ):
        yield


def check_a_device_mesh_is_made_by_split_group(groups: Groups) -> None:
    rank, size, world = dist.get_rank(), dist.get_world_size(), dist.group.WORLD
    with (
        with_a_device_id(groups.device),
        mock.patch.object(world, "split_group", wraps=world.split_group) as split,
    ):
        # A dimension that has every rank would be the default group, unless it names its backend.
        names = {"mesh_dim_names": ("dp", "tp"), "backend_override": {"dp": "ccl"}}
        mesh = init_device_mesh(groups.device.type, (size, 1), **names)
        last = dist.split_group(split_ranks=[[size - 1]])
        assert split.call_count == 3 and (last is None) == (rank != size - 1)
        bound = world.bound_device_id
    for name, members in (("dp", list(range(size))), ("tp", [rank])):
        group = mesh.get_group(name)
        assert isinstance(group, ccl.torch.ProcessGroup) and group.bound_device_id == bound
        assert dist.get_process_group_ranks(group) == members
        own = torch.full((3,), rank + 1.0, device=groups.device)
        total = DTensor.from_local(own, mesh[name], [Partial()]).full_tensor() + 0
        same(total, torch.full((3,), sum(member + 1.0 for member in members)))
    for group in filter(None, [last, *mesh.get_all_groups()]):
        dist.destroy_process_group(group)


def check_sync_batch_norm_uses_the_statistics_of_all_ranks(groups: Groups) -> None:
    rank, inputs = dist.get_rank(), batches(3)
    whole, reference = torch.cat(inputs).requires_grad_(), nn.BatchNorm1d(3)
    rows = [len(x) for x in inputs]
    weights = torch.arange(float(whole.numel())).view_as(whole).sin()
    outputs = reference(whole)
    (outputs * weights).sum().backward()

    x = inputs[rank].to(groups.device).requires_grad_()
    if groups.device.type == "cuda":
        norm = nn.SyncBatchNorm(3, device=groups.device)
        output = norm(x)
    else:
        # SyncBatchNorm has no kernels for the CPU. This gets the same from an all-gather.
        norm = nn.BatchNorm1d(3)
        padded = all_gather(nn.functional.pad(x, (0, 0, 0, max(rows) - len(x))))
        gathered = torch.cat([part[:count] for part, count in zip(padded, rows, strict=True)])
        output = norm(gathered).split(rows)[rank]
    (output * weights.split(rows)[rank].to(groups.device)).sum().backward()
    dist.all_reduce(norm.weight.grad)
    same([output, x.grad], [outputs.split(rows)[rank], whole.grad.split(rows)[rank]], 1e-4)
    same([norm.running_var, norm.weight.grad], [reference.running_var, reference.weight.grad], 1e-4)


def check_ddp_has_its_built_in_hooks(groups: Groups) -> None:
    inputs, hooks = batches(4), dist.BuiltinCommHookType
    expected = [total / len(inputs) for total in summed_gradients(network(), inputs)]
    for hook, tolerance in ((hooks.ALLREDUCE, 1e-4), (hooks.FP16_COMPRESS, 1e-2)):
        model = DistributedDataParallel(network().to(groups.device))
        model._register_builtin_comm_hook(hook)
        means = summed_gradients(model, [inputs[dist.get_rank()].to(groups.device)])
        same(means, expected, tolerance)
        is_rounded = all(torch.equal(mean.half().float(), mean) for mean in means)
        assert is_rounded == (hook == hooks.FP16_COMPRESS)


def check_ddp_averages_sparse_embeddings(groups: Groups) -> None:
    torch.manual_seed(0)
    reference = nn.Sequential(nn.Embedding(9, 2, sparse=True), nn.Linear(2, 1))
    model = DistributedDataParallel(copy.deepcopy(reference).to(groups.device))
    ids = [torch.tensor([0, rank + 1, rank + 1]) for rank in range(dist.get_world_size())]
    for _ in range(2):
        model.zero_grad(), reference.zero_grad()
        means = summed_gradients(model, [ids[dist.get_rank()].to(groups.device)])
        expected = [total.to_dense() / len(ids) for total in summed_gradients(reference, ids)]
        assert means[0].is_sparse
        same([mean.to_dense() for mean in means], expected, 1e-4)
