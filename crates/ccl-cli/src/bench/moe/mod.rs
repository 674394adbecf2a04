//! `ccl bench moe`: the phases of a layer of experts, each beside a plain copy of its bytes.

mod args;
mod check;

use ccl::moe::{F8E4M3, Moe, Router, from_fp8, scales_per_token, to_fp8};
use ccl::{AsBuffer, AsBufferMut, Communicator, ReduceOp, Result};
use serde::Serialize;

pub use args::{Args, Layer};
use check::Reference;

use super::method::Method;

/// One phase's result.
#[derive(Serialize)]
pub struct Phase {
    pub phase: &'static str,
    pub mode: &'static str,
    pub tokens: usize,
    pub graph: bool,
    /// The bytes that the plain copy moves on a rank, on average.
    pub bytes: usize,
    pub time_us: f64,
    pub copy_us: f64,
    pub wrong: u64,
    /// The part of the bytes that comes from other ranks, if tokens spread evenly.
    #[serde(skip)]
    pub remote: f64,
}

/// Returns each phase's result, and this rank's count of wrong values. The experts return their
/// inputs unchanged.
pub fn measure(comm: &Communicator, layer: &Layer, method: Method) -> Result<(Vec<Phase>, u64)> {
    let Layer { experts, hidden, top_k, tokens, dtype, fp8, fixed } = *layer;
    let (device, stream, world) = (comm.device(), comm.stream(), comm.world_size());
    let builder = Moe::builder(experts, hidden, top_k).dtype(dtype).fp8(fp8);
    let moe = if fixed { builder.capacity(tokens) } else { builder }.build(comm)?;
    let (router, reference) = (Router::new(experts, top_k), Reference::new(layer));

    let scores = device.upload(&reference.scores(comm.rank()))?;
    let (mut ids, mut weights) =
        (device.zeros::<i32>(tokens * top_k)?, device.zeros::<f32>(tokens * top_k)?);
    let input = device.upload(&reference.tokens(comm.rank()))?;
    let (input, row) = (input.as_raw().reinterpret(dtype)?, hidden * dtype.size());
    let mut codes = device.zeros::<F8E4M3>(tokens * hidden)?;
    let mut scales = device.zeros::<f32>(tokens * scales_per_token(hidden))?;
    let (mut sums, mut here) = (device.zeros::<u8>(tokens * row)?, moe.buffers()?);
    let cast_row = hidden + 4 * scales_per_token(hidden);

    let (mut phases, mut wrong_here) = (Vec::new(), 0);
    let mut report = |phase, (seconds, graph): (f64, bool), bytes, remote, wrong: u64| {
        let (mut from, mut to) = (device.zeros::<u8>(bytes)?, device.zeros::<u8>(bytes)?);
        // Untouched pages would all be the kernel's one page of zeros.
        stream.copy(&to, &mut from)?;
        let copy = method.time(comm, || stream.copy(&from, &mut to))?;
        wrong_here += wrong;
        let (mut all, mode) = ([wrong], if fixed { "fixed" } else { "exact" });
        comm.all_reduce(&mut all, ReduceOp::Sum)?;
        let (time_us, copy_us, [wrong]) = (seconds * 1e6, copy * 1e6, all);
        phases.push(Phase { phase, mode, tokens, graph, bytes, time_us, copy_us, wrong, remote });
        Result::<_>::Ok(())
    };
    let time = |graph, call: &mut dyn FnMut() -> Result<()>| {
        Method { graph, ..method }.time(comm, call).map(|seconds| (seconds, graph))
    };

    // For the local phases, the copy reads and writes as much in all.
    let took = time(method.graph, &mut || router.route(stream, &scores, &mut ids, &mut weights))?;
    let (own_ids, own_weights) = (ids.to_vec()?, weights.to_vec()?);
    let wrong = reference.wrong_routes(comm.rank(), &own_ids, &own_weights);
    report("route", took, tokens * (2 * experts + 4 * top_k), 0.0, wrong)?;
    if fp8 {
        let took =
            time(method.graph, &mut || to_fp8(stream, &input, hidden, &mut codes, &mut scales))?;
        let own = (0..tokens).map(|token| (comm.rank(), token));
        let wrong = reference.wrong_rows(own, codes.as_raw(), scales.as_raw())?;
        report("cast", took, tokens * (row + cast_row) / 2, 0.0, wrong)?;
    }

    let remote = (world - 1) as f64 / world as f64;
    let took = time(method.graph && fixed, &mut || {
        moe.dispatch_into(comm, &input, &ids, &weights, &mut here)
    })?;
    let wrong = reference.wrong_dispatch(&moe, &comm.all_gather_values(&own_ids)?, &here)?;
    report("dispatch", took, tokens * top_k * if fp8 { cast_row } else { row }, remote, wrong)?;

    let mut outputs = device.zeros::<u8>(if fp8 { here.rows() * row } else { 0 })?;
    if fp8 {
        let mut outputs = outputs.as_raw_mut().reinterpret(dtype)?;
        from_fp8(stream, &here.tokens(), &here.scales(), hidden, &mut outputs)?;
    }
    let outputs = if fp8 { outputs.as_raw().reinterpret(dtype)? } else { here.tokens() };
    let mut typed = sums.as_raw_mut().reinterpret(dtype)?;
    let took = time(method.graph, &mut || moe.combine(comm, &outputs, here.handle(), &mut typed))?;
    let wrong = reference.wrong_sums(comm.rank(), &own_weights, &sums.to_vec()?);
    report("combine", took, tokens * top_k * row, remote, wrong)?;
    Ok((phases, wrong_here))
}
