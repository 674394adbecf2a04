//! What is refused, and what fails all ranks.

use ccl::DType::{F32, I32};
use ccl::ErrorKind::{InvalidArgument, Mismatch, PeerFailed};
use ccl::moe::Moe;
use ccl::{Communicator, Result, bf16};
use ccl_tests::runner::Case;
use ccl_tests::{case, expect_error};

use super::reference::{Inputs, Layer};

pub fn cases() -> Vec<Case> {
    vec![
        case!(moe_refuses_a_bad_id_on_all_ranks_and_goes_on).worlds(&[1, 3]),
        case!(moe_with_a_capacity_fails_all_ranks_for_a_bad_id).worlds(&[1, 3]),
        case!(moe_fails_all_ranks_for_a_token_beyond_the_capacity).worlds(&[2]),
        case!(moe_finds_ranks_that_combine_different_dispatches).worlds(&[2]),
        case!(moe_refuses_bad_terms_and_arguments).worlds(&[2]),
    ]
}

fn moe_refuses_a_bad_id_on_all_ranks_and_goes_on(comm: &Communicator) -> Result<()> {
    let (layer, last) = (Layer::SMALL, comm.world_size() - 1);
    let (moe, good) = (layer.builder().build(comm)?, layer.batches(0, vec![4; last + 1]));
    for id in [7, -2, 1 << 32] {
        let mut bad = good.clone();
        (bad[last].ids[7], bad[last].ids[11]) = (id, 99);
        let message = format!("token 2 of rank {last} names expert {id},");
        let error = expect_error(layer.round_trip(comm, &moe, &bad), InvalidArgument, &[&message]);
        assert_eq!(error.ranks(), [last]);
    }
    layer.round_trip(comm, &moe, &good)
}

/// The error of a dispatch with a capacity, for which the last rank is at fault.
fn fails_all(comm: &Communicator, counts: Vec<usize>, id: i64, phrase: &str) -> Result<()> {
    let (layer, twin, last) = (Layer::SMALL, comm.split(0)?, comm.world_size() - 1);
    let (moe, mut batches) =
        (layer.builder().capacity(128).build(&twin)?, layer.batches(0, counts));
    batches[last].ids[4] = id;
    let Inputs(tokens, ids, weights) = layer.upload(comm, &batches)?;
    comm.barrier()?;
    let outcome = moe.dispatch(&twin, &tokens, &ids, &weights).and_then(|it| it.counts().to_vec());
    let kind = if comm.rank() == last { InvalidArgument } else { PeerFailed };
    assert_eq!(expect_error(outcome, kind, &[phrase]).ranks(), [last]);
    expect_error(twin.barrier(), kind, &[phrase]);
    // A stream that carried the call returns its error once more, and `comm` goes on using this one.
    let _ = twin.stream().synchronize();
    Ok(())
}

fn moe_with_a_capacity_fails_all_ranks_for_a_bad_id(comm: &Communicator) -> Result<()> {
    let phrase = format!("token 1 of rank {} names expert -5,", comm.world_size() - 1);
    fails_all(comm, vec![3; comm.world_size()], -5, &phrase)
}

fn moe_fails_all_ranks_for_a_token_beyond_the_capacity(comm: &Communicator) -> Result<()> {
    fails_all(comm, vec![128, 129], 0, "rank 1 has 129 tokens, and the capacity is 128")
}

fn moe_finds_ranks_that_combine_different_dispatches(comm: &Communicator) -> Result<()> {
    let twin = comm.split(0)?;
    let moe = Moe::builder(2, 1, 1).dtype(F32).capacity(1).build(&twin)?;
    let dispatch = || moe.dispatch(&twin, &[1.0f32], &[0], &[1.0f32]);
    let both = [dispatch()?, dispatch()?];
    twin.synchronize().and(comm.barrier())?;
    let own = &both[comm.rank()];
    let outcome = moe.combine(&twin, &own.tokens(), own.handle(), &mut [0.0f32]);
    expect_error(outcome, Mismatch, &["tag 2)", "tag 4)", "moe/failures.rs:"]);
    Ok(())
}

fn moe_refuses_bad_terms_and_arguments(comm: &Communicator) -> Result<()> {
    let terms = || Moe::builder(4, 2, 1).dtype(F32);
    for (builder, phrase) in [
        (Moe::builder(0, 2, 1), "experts is 0"),
        (Moe::builder(4, 1 << 40, 1), "hidden size"),
        (Moe::builder(64, 2, 33), "top_k is 33; it must be from 1 to 32"),
        (terms().dtype(I32), "not i32"),
        (terms().alignment(0), "alignment"),
        (terms().capacity(usize::MAX), "capacity"),
        (terms().placement([0, 1, 0]), "3 ranks for 4 experts"),
        (terms().placement([0, 1, 2, 0]), "expert 2 is placed on rank 2"),
    ] {
        expect_error(builder.build(comm), InvalidArgument, &[phrase]);
    }
    let unlike = terms().alignment(1 + comm.rank()).build(comm);
    expect_error(unlike, Mismatch, &["rank 0 has alignment 1, but rank 1 has 2"]);

    let (moe, other) = (terms().build(comm)?, terms().build(comm)?);
    let (x, id, weight) = ([1.0f32; 2], [3], [1.0f32]);
    let refused = |outcome: Result<()>, phrase| expect_error(outcome, InvalidArgument, &[phrase]);
    refused(moe.dispatch(comm, &[1.0f32; 3], &id, &weight).map(drop), "not rows of 2");
    refused(
        moe.dispatch(comm, &[bf16::ONE; 2], &id, &weight).map(drop),
        "2 × bf16, not 1 × 2 × f32",
    );
    refused(moe.dispatch(comm, &x, &[3u8], &weight).map(drop), "i32 or i64");
    refused(moe.dispatch(comm, &x, &id, &x).map(drop), "weights");
    refused(moe.dispatch(&comm.split(0)?, &x, &id, &weight).map(drop), "another communicator");
    refused(moe.dispatch_into(comm, &x, &id, &weight, &mut other.buffers()?), "another Moe");
    let overlap = comm.overlap(|side| moe.dispatch(side, &x, &id, &weight).map(drop));
    refused(overlap.map(drop), "host slice");
    let (here, mut sums) = (moe.dispatch(comm, &x, &id, &weight)?, [0.0f32; 2]);
    refused(other.combine(comm, &here.tokens(), here.handle(), &mut sums), "no dispatch");
    refused(moe.combine(comm, &here.tokens(), moe.buffers()?.handle(), &mut sums), "no dispatch");
    refused(moe.combine(comm, &[1.0f32; 6], here.handle(), &mut sums), "experts' output");
    refused(moe.combine(comm, &here.tokens(), here.handle(), &mut sums[..1]), "sums");
    moe.combine(comm, &here.tokens(), here.handle(), &mut sums)?;
    assert_eq!(sums, x);
    Ok(())
}
