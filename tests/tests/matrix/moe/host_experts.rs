//! A graph of a whole layer, whose experts are a host function.

use ccl::moe::Moe;
use ccl::{AsBufferMut, Communicator, Result, bf16};
use ccl_tests::case;
use ccl_tests::runner::{Case, Target};

use super::reference::{Inputs, Layer, affine, encode};

pub fn cases() -> Vec<Case> {
    vec![case!(moe_in_a_graph_runs_experts_on_the_host).targets(&[Target::Cpu])]
}

fn run_expert(expert: usize, rows: &[bf16], outputs: &mut [bf16]) {
    let values = affine(expert, &Vec::from_iter(rows.iter().map(|it| it.to_f32())));
    outputs.iter_mut().zip(values).for_each(|(output, value)| *output = bf16::from_f32(value));
}

fn moe_in_a_graph_runs_experts_on_the_host(comm: &Communicator) -> Result<()> {
    let layer @ Layer { experts, hidden, top_k, .. } = Layer::SMALL;
    let batches = |seed| layer.batches(seed, (0..comm.world_size()).map(|rank| 9 - rank));
    for comm in [comm, &comm.on(&comm.device().new_stream()?)] {
        let Inputs(mut tokens, mut ids, mut weights) = layer.upload(comm, &batches(0))?;
        let Inputs(mut sums, ..) = layer.upload(comm, &batches(0))?;

        let moe = Moe::builder(experts, hidden, top_k).capacity(16).build(comm)?;
        let (mut here, local) = (moe.buffers()?, moe.local_experts().to_vec());
        let mut outputs = comm.device().zeros::<bf16>(here.rows() * hidden)?;
        let graph = comm.capture(|comm| {
            moe.dispatch_into(comm, &tokens, &ids, &weights, &mut here)?;
            let buffers = (here.tokens_as::<bf16>()?, here.offsets(), &mut outputs);
            comm.stream().run_with(buffers, move |(rows, offsets, outputs)| {
                for (&expert, ends) in local.iter().zip(offsets.windows(2)) {
                    let own = ends[0] as usize * hidden..ends[1] as usize * hidden;
                    run_expert(expert, &rows[own.clone()], &mut outputs[own]);
                }
            })?;
            moe.combine(comm, &outputs, here.handle(), &mut sums)
        })?;

        for seed in 1..4 {
            let own = &batches(seed)[comm.rank()];
            tokens.as_raw_mut().copy_from_bytes(&encode(layer.dtype, &own.tokens))?;
            ids.copy_from_slice(&own.ids).and(weights.copy_from_slice(&own.weights))?;
            graph.launch()?;
            assert!(sums.read()? == layer.sums(own, &affine));
        }
    }
    Ok(())
}
