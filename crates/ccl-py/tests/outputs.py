"""Checks of the outputs that calls allocate for PyTorch, on the communicator's device."""

import torch

import ccl
from against_gloo import same
from experts import device_of


def check_a_new_output_is_a_tensor_like_the_input(comm: ccl.Communicator) -> None:
    size, device = comm.world_size, device_of(comm)
    xs = [(torch.arange(4 * size).view(-1, 2) + r).to(device, torch.bfloat16) for r in range(size)]
    x, own = xs[comm.rank], slice(2 * comm.rank, 2 * comm.rank + 2)
    for out, expected in [
        (comm.all_gather(x), torch.cat(xs)),
        (comm.all_gather(x[0, 0]), torch.stack([it[0, 0] for it in xs])),
        (comm.reduce_scatter(x), sum(xs)[own]),
        (comm.reduce_scatter(x.view(1, -1)), sum(xs)[own].flatten()),
        (comm.scatter(x, root=1, async_op=True).wait(), xs[1][own]),
        (comm.all_to_all(x, in_place=False), torch.cat([it[own] for it in xs])),
    ]:
        assert (out.device, out.dtype, out.shape) == (x.device, x.dtype, expected.shape)
        same(out, expected)


def check_fp8_is_summed(comm: ccl.Communicator) -> None:
    x = torch.tensor([0.5, -2], device=device_of(comm)).to(torch.float8_e4m3fn)
    assert comm.all_reduce(x).float().tolist() == [0.5 * comm.world_size, -2 * comm.world_size]


def check_a_window_is_lent_as_zeros(comm: ccl.Communicator) -> None:
    with comm.split(0) as part:
        x = torch.from_dlpack(part.window((2, 3), torch.float16))
        assert (x.dtype, x.device.type) == (torch.float16, device_of(comm))
        assert part.all_reduce(x.add_(1)).tolist() == [[comm.world_size] * 3] * 2
