//! Calls that differ have no result that a program can read.

use super::*;

/// Rank 0 makes its call first, and both read their outputs.
pub(super) fn mismatch(comm: &Communicator, calls: Calls, form: Form) -> Result<()> {
    let (stream, rank) = (EngineStream::new(comm)?, comm.rank());
    let engine = stream.carry(comm);
    let (bf16s, f16s) = (stream.tensor(&[bf16::ONE; LEN])?, stream.tensor(&[f16::ONE; LEN])?);
    let ones = || if rank == 0 { bf16s.view() } else { f16s.view() };
    let output = stream.tensor(&[bf16::ZERO; LEN])?;
    let call = || match calls {
        Calls::Dtypes => engine.all_reduce(&mut ones(), if form.sums { Sum } else { Max }),
        Calls::Messages if rank == 0 => engine.recv(&mut output.view(), 1),
        Calls::Messages => engine.send(&f16s.view(), 0),
        Calls::Counts => {
            let (half, gap) = (LEN / 2, 4 * rank);
            let counts = [half - gap, half + gap];
            engine.all_to_all_v(&bf16s.view(), &mut output.view(), &counts, &counts)
        }
    };
    // A first message blocks until its peer has made its own.
    engine.all_to_all(&bf16s.view(), &mut output.view()).and_then(|()| comm.barrier())?;
    if rank == 1 {
        meet_in_store(comm)?;
    }
    let graph = form.in_graph.then(|| stream.capture(call)).transpose()?;
    graph.as_ref().map_or_else(call, |graph| stream.launch(graph))?;
    if rank == 0 {
        meet_in_store(comm)?;
    }
    stream.synchronize()?;
    // A sender has no output, and may finish.
    assert!(matches!(calls, Calls::Messages) && rank == 1, "the output can be read");
    await_failure(comm)
}

pub(super) fn mismatches_are_never_read(setting: &Setting) -> Result<()> {
    let dtypes = [EAGER[0], EAGER[1], GRAPHS[0]].map(|form| (Calls::Dtypes, form));
    let others = [(Calls::Messages, EAGER[1]), (Calls::Counts, EAGER[1])];
    for (calls, form) in dtypes.into_iter().chain(others) {
        let plot = Plot::Mismatch(calls, form);
        let words: &[_] = if let Calls::Counts = calls { &["expects"] } else { &["bf16", " f16"] };
        let outcomes = play(setting, plot)?;
        expect_ended(&outcomes[0], plot, words);
        match &outcomes[1].0 {
            Err(error) if error.kind() == ErrorKind::Mismatch => {}
            _ => expect_ended(&outcomes[1], plot, words),
        }
    }
    Ok(())
}

pub(super) fn a_mismatch_is_never_read_on_one_host(setting: &Setting) -> Result<()> {
    mismatches_are_never_read(setting)
}

pub(super) fn a_mismatch_is_never_read_across_hosts(setting: &Setting) -> Result<()> {
    mismatches_are_never_read(setting)
}

pub(super) fn turn_checks_on(comm: &Communicator) -> Result<()> {
    let stream = EngineStream::new(comm)?;
    comm.set_checks(Checks::Background);
    let (engine, x) = (stream.carry(comm), stream.tensor(&[1i32; LEN])?);
    engine.all_reduce(&mut x.view(), [Min, Max][comm.rank()])?;
    panic!("it has read {:?}", stream.read(&x)?[0])
}

pub(super) fn a_mismatch_is_never_read_once_checks_are_turned_on(setting: &Setting) -> Result<()> {
    for (outcome, _) in play(setting, Plot::LateChecks)? {
        expect_error(outcome, ErrorKind::Mismatch, &["min", "max"]);
    }
    Ok(())
}
