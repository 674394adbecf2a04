//! Each collective, on tensors that are contiguous, offset, transposed and broadcast.

use ccl::Communicator;
use ccl::ReduceOp::{Max, Sum};
use ccl_candle::candle_core::{D, DType, Device, Tensor};
use ccl_candle::*;

use crate::{assert_refused, assert_same, values};

/// Every world size that is tested divides each of these.
const DIMS: [usize; 3] = [12, 24, 12];

/// For each way that a tensor of `DIMS` can lie in memory, every rank's tensor.
fn layouts(comm: &Communicator, device: &Device) -> Result<Vec<Vec<Tensor>>> {
    let [a, b, c] = DIMS;
    let layout = |layout, rank| -> Result<Tensor> {
        Ok(match layout {
            0 => values(rank, (a, b, c), device)?,
            1 => values(rank, (a + 2, b, c), device)?.narrow(0, 1, a)?,
            2 => values(rank, (a, c, b + 1), device)?.t()?.narrow(1, 1, b)?,
            _ => values(rank, (a, 1, c), device)?.broadcast_as((a, b, c))?,
        })
    };
    (0..4).map(|index| (0..comm.world_size()).map(|rank| layout(index, rank)).collect()).collect()
}

fn sum(all: &[Tensor]) -> Result<Tensor> {
    Ok(Tensor::stack(all, 0)?.sum(0)?)
}

pub fn reductions_and_broadcasts_keep_the_shape(
    comm: &Communicator,
    device: &Device,
) -> Result<()> {
    let (rank, root) = (comm.rank(), comm.world_size() - 1);
    for all in layouts(comm, device)? {
        let before = all[rank].copy()?;
        assert_same(&all_reduce(comm, &all[rank], Sum)?, &sum(&all)?)?;
        assert_same(&broadcast(comm, &all[rank], root)?, &all[root])?;
        let greatest = reduce(comm, &all[rank], Max, root)?;
        assert_eq!(greatest.is_some(), rank == root);
        if let Some(greatest) = greatest {
            assert_same(&greatest, &Tensor::stack(&all, 0)?.max(0)?)?;
        }
        assert_same(&all[rank], &before)?;
    }
    let count = all_reduce(comm, &Tensor::new(1f32, device)?, Sum)?;
    assert_same(&count, &Tensor::new(comm.world_size() as f32, device)?)
}

pub fn equal_parts_move_along_every_dimension(comm: &Communicator, device: &Device) -> Result<()> {
    let (rank, world, root) = (comm.rank(), comm.world_size(), comm.world_size() / 2);
    for all in layouts(comm, device)? {
        for dim in 0..DIMS.len() {
            let (x, joined) = (&all[rank], Tensor::cat(&all, dim)?);
            assert_same(&all_gather(comm, x, dim)?, &joined)?;
            let gathered = gather(comm, x, dim, root)?;
            assert_eq!(gathered.is_some(), rank == root);
            gathered.map_or(Ok(()), |gathered| assert_same(&gathered, &joined))?;
            assert_same(&reduce_scatter(comm, x, dim, Sum)?, &sum(&all)?.chunk(world, dim)?[rank])?;
            assert_same(&scatter(comm, x, dim, root)?, &all[root].chunk(world, dim)?[rank])?;
        }
    }
    Ok(())
}

pub fn uneven_and_empty_parts_move_along_every_dimension(
    comm: &Communicator,
    device: &Device,
) -> Result<()> {
    let rank = comm.rank();
    for all in layouts(comm, device)? {
        for (dim, len) in DIMS.into_iter().enumerate() {
            for others in [[5, 1, 2], [0, 3, 0]] {
                let mut counts = others[..comm.world_size() - 1].to_vec();
                counts.push(len - counts.iter().sum::<usize>());
                let start = counts[..rank].iter().sum();
                let own = |whole: &Tensor| whole.narrow(dim, start, counts[rank]);
                assert_same(&all_gather_v(comm, &own(&all[0])?, dim, &counts)?, &all[0])?;
                let part = reduce_scatter_v(comm, &all[rank], dim, &counts, Sum)?;
                assert_same(&part, &own(&sum(&all)?)?)?;
            }
        }
    }
    let nothing = all_gather(comm, &values(0, (0, 2), device)?, D::Minus1)?;
    assert_eq!(nothing.dims(), [0, 2 * comm.world_size()]);
    Ok(())
}

pub fn all_to_all_splits_one_dimension_and_joins_another(
    comm: &Communicator,
    device: &Device,
) -> Result<()> {
    let (rank, world) = (comm.rank(), comm.world_size());
    for all in layouts(comm, device)? {
        for (split, join) in (0..9).map(|pair| (pair / 3, pair % 3)) {
            let parts = all.iter().map(|x| Ok(x.chunk(world, split)?[rank].clone()));
            let expected = Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, join)?;
            assert_same(&all_to_all(comm, &all[rank], split, join)?, &expected)?;
        }
    }
    Ok(())
}

pub fn tensors_pass_down_a_pipeline(comm: &Communicator, device: &Device) -> Result<()> {
    let rank = comm.rank();
    for all in layouts(comm, device)? {
        if let Some(previous) = rank.checked_sub(1) {
            assert_same(&recv(comm, &DIMS, DType::F32, device, previous)?, &all[previous])?;
        }
        if rank + 1 < comm.world_size() {
            send(comm, &all[rank], rank + 1)?;
        }
    }
    Ok(())
}

pub fn every_dtype_keeps_its_values(comm: &Communicator, device: &Device) -> Result<()> {
    use DType::*;
    for dtype in [U8, U32, I32, I64, F16, BF16, F32, F64] {
        let of = |rank| Ok(values(rank, (5, 3), &Device::Cpu)?.to_dtype(dtype)?);
        let all = (0..comm.world_size()).map(of).collect::<Result<Vec<_>>>()?;
        let own = all[comm.rank()].to_device(device)?;
        assert_same(&all_gather(comm, &own, 0)?, &Tensor::cat(&all, 0)?)?;
        assert_same(&all_reduce(comm, &own, Sum)?, &sum(&all)?)?;
    }
    Ok(())
}

pub fn fp8_codes_move_unchanged(comm: &Communicator, device: &Device) -> Result<()> {
    let (rank, world) = (comm.rank(), comm.world_size());
    // Each rank has every code but those of NaN, which equals nothing.
    let of = |rank| {
        let mut codes: Vec<u8> = (0..=255).filter(|code| code & 0x7f != 0x7f).collect();
        codes.rotate_left(rank);
        Tensor::from_raw_buffer(&codes, DType::F8E4M3, &[codes.len()], device)
    };
    // candle overflows the stack when it converts FP8 straight to f64, as `assert_same` would.
    let decode = |x: Tensor| {
        assert_eq!(x.dtype(), DType::F8E4M3);
        x.to_device(&Device::Cpu)?.to_dtype(DType::F32)
    };
    let tail = |rank| of(rank)?.narrow(0, 1, 253);
    let tails = (0..world).map(|rank| decode(tail(rank)?)).collect::<Result<Vec<_>, _>>()?;
    assert_same(&decode(all_gather(comm, &tail(rank)?, 0)?)?, &Tensor::cat(&tails, 0)?)?;
    assert_same(&decode(broadcast(comm, &of(rank)?, world - 1)?)?, &decode(of(world - 1)?)?)
}

pub fn bad_arguments_are_refused_and_leave_the_communicator_usable(
    comm: &Communicator,
    device: &Device,
) -> Result<()> {
    let (x, world) = (values(0, (5, 7), device)?, comm.world_size());
    assert_refused(all_gather(comm, &x, 2), "out of range");
    assert_refused(all_gather_v(comm, &x, 0, &[5; 9]), &format!("not for {world} ranks"));
    assert_refused(all_gather_v(comm, &x, 0, &vec![4; world]), "need 4 in dimension 0 of [5, 7]");
    assert_refused(all_gather_v(comm, &x, 0, &vec![usize::MAX; world]), "more than memory");
    for shape in [[(1 << 62) + 4, 1], [1 << 63, 2], [0, 1 << 62]] {
        assert_refused(recv(comm, &shape, DType::F32, device, 0), "more than memory");
    }
    assert_refused(reduce_scatter_v(comm, &x, 1, &vec![9; world], Sum), "dimension 1 of [5, 7]");
    assert_refused(all_reduce(comm, &Tensor::zeros(2, DType::I16, device)?, Sum), "convert it");
    if world > 1 {
        assert_refused(reduce_scatter(comm, &x, 1, Sum), &format!("not {world} equal parts"));
    }
    assert_refused(broadcast(comm, &x, world), file!());
    assert_same(&broadcast(comm, &x, 0)?, &x)
}
