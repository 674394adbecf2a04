//! Typed and untyped views, and element types of the user's own.

use ccl::ReduceOp::{Max, Sum};
use ccl::{AsBuffer, AsBufferMut, Communicator, DType, Element, ErrorKind, Result};
use ccl_tests::runner::Case;
use ccl_tests::{case, expect_error, ramp, ramp_sum};

pub fn cases() -> Vec<Case> {
    vec![
        case!(two_parts_of_one_buffer_serve_as_input_and_output),
        case!(an_untyped_view_takes_its_dtype_at_run_time),
        case!(a_users_fp8_type_is_moved_and_reduced),
        case!(views_refuse_what_does_not_fit).worlds(&[1]),
    ]
}

fn two_parts_of_one_buffer_serve_as_input_and_output(comm: &Communicator) -> Result<()> {
    let mut buffer = comm.device().upload(&ramp(comm.rank(), 20))?;
    let (front, mut back) = buffer.split_at_mut(10)?;
    comm.all_reduce_into(&front.slice(3..8)?, &mut back.slice_mut(1..)?.slice_mut(..=4)?, Sum)?;
    let mut expected = ramp(comm.rank(), 20);
    expected[11..16].copy_from_slice(&ramp_sum(0..comm.world_size(), 20)[3..8]);
    assert_eq!(buffer.to_vec()?, expected);
    Ok(())
}

fn an_untyped_view_takes_its_dtype_at_run_time(comm: &Communicator) -> Result<()> {
    let mut bytes = comm.device().zeros::<u8>(48)?;
    let mut view = bytes.as_raw_mut().slice_mut(4..44)?.reinterpret("int32".parse()?)?;
    view.copy_from_bytes(bytemuck::cast_slice(&ramp(comm.rank(), 10)))?;
    comm.all_reduce(&mut view, Sum)?;
    assert_eq!((view.as_raw().dtype(), view.as_raw().len()), (DType::I32, 10));
    let expected = [&[0], &ramp_sum(0..comm.world_size(), 10)[..], &[0]].concat();
    assert_eq!(bytes.to_vec()?, bytemuck::cast_slice::<_, u8>(&expected));
    Ok(())
}

fn a_users_fp8_type_is_moved_and_reduced(comm: &Communicator) -> Result<()> {
    #[derive(Clone, Copy, Debug, PartialEq)]
    #[repr(transparent)]
    struct E4M3(u8);
    // SAFETY: it is one byte, of any value.
    unsafe impl Element for E4M3 {
        const DTYPE: DType = DType::F8E4M3;
    }
    let codes = |rank: usize| (0..=255u8).map(move |code| E4M3(code ^ rank as u8));
    let mine = comm.device().upload(&codes(comm.rank()).collect::<Vec<_>>())?;
    let mut largest = [E4M3(0x38 + comm.rank() as u8)];
    comm.all_reduce(&mut largest, Max)?;
    assert_eq!(largest, [E4M3(0x37 + comm.world_size() as u8)]);
    let mut all = comm.device().zeros::<E4M3>(256 * comm.world_size())?;
    comm.all_gather(&mine, &mut all)?;
    assert_eq!(all.to_vec()?, (0..comm.world_size()).flat_map(codes).collect::<Vec<_>>());
    Ok(())
}

fn views_refuse_what_does_not_fit(comm: &Communicator) -> Result<()> {
    let (device, invalid) = (comm.device(), ErrorKind::InvalidArgument);
    let mut buffer = device.upload(&[1u8, 2, 3, 4, 5, 6])?;
    expect_error(buffer.slice(2..7), invalid, &["2..7", "6 × u8"]);
    expect_error(buffer.slice(..=usize::MAX), invalid, &["6 × u8"]);
    expect_error(buffer.split_at_mut(7), invalid, &["6 × u8"]);
    expect_error(buffer.as_raw().reinterpret(DType::F32), invalid, &["f32"]);
    expect_error(buffer.as_raw().slice(1..5)?.reinterpret(DType::F32), invalid, &["aligned"]);
    expect_error(buffer.copy_from_slice(&[9; 5]), invalid, &["6", "5"]);
    expect_error([true].as_raw_mut().reinterpret(DType::U8), invalid, &["bool"]);
    expect_error(device.zeros::<f64>(usize::MAX / 4), invalid, &["f64"]);
    expect_error(device.zeros::<u8>(1 << 60), ErrorKind::OutOfMemory, &[]);
    assert_eq!(buffer.to_vec()?, [1, 2, 3, 4, 5, 6]);
    assert_eq!(device.zeros::<i64>(3)?.to_vec()?, [0; 3]);
    Ok(())
}
