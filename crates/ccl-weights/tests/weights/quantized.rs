//! Quantised layers: a rank's shards must dequantise to its part of the whole layer's weights.

use std::collections::BTreeMap;
use std::path::PathBuf;

use ccl_weights::Quantization::{self, Awq, Fp8, Gptq};
use ccl_weights::{Checkpoint, Plan, Split};
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use tempfile::{TempDir, tempdir};

use crate::{assert_refused, elements};

const OUTPUTS: usize = 192;
const INPUTS: usize = 320;

/// A layer's tensors by their last names, each with its shape. Every element is a `u32`.
type Layer = BTreeMap<String, (Vec<usize>, Vec<u32>)>;

fn layer(format: Quantization, [outputs, inputs]: [usize; 2]) -> Layer {
    let groups = |size: Option<usize>| inputs.div_ceil(size.unwrap_or(inputs));
    let mut shapes = vec![("bias", vec![outputs]), ("input_scale", vec![])];
    match format {
        Gptq { bits, group_size, .. } | Awq { bits, group_size } => {
            let qweight = match format {
                Gptq { .. } => vec![inputs * bits / 32, outputs],
                _ => vec![inputs, outputs * bits / 32],
            };
            shapes.push(("qweight", qweight));
            shapes.push(("qzeros", vec![groups(group_size), outputs * bits / 32]));
            shapes.push(("scales", vec![groups(group_size), outputs]));
        }
        Fp8 { block } => {
            let [rows, columns] = block.unwrap_or([1, inputs]);
            shapes.push(("weight", vec![outputs, inputs]));
            shapes.push(("weight_scale", vec![outputs.div_ceil(rows), inputs.div_ceil(columns)]));
        }
        _ => unreachable!(),
    }
    let mut state = 1u32;
    let mut random = || {
        state = state.wrapping_mul(747_796_405).wrapping_add(2_891_336_453);
        state ^ state >> 16
    };
    let mut layer = Layer::new();
    for (name, shape) in shapes {
        let values = (0..shape.iter().product()).map(|_: usize| random()).collect();
        layer.insert(name.into(), (shape, values));
    }
    if let Gptq { group_size, desc_act, .. } = format {
        let place = |input| if desc_act { input * 7 % inputs } else { input };
        let group = |input| (place(input) / group_size.unwrap_or(inputs)) as u32;
        layer.insert("g_idx".into(), (vec![inputs], (0..inputs).map(group).collect()));
    }
    layer
}

/// Returns what a kernel would combine for one weight: its code, its zero point and its scale.
fn weight(layer: &Layer, format: Quantization, output: usize, input: usize) -> [u32; 3] {
    let at = |name: &str, row: usize, column: usize| {
        let (shape, values) = &layer[name];
        assert!(column < shape[1]);
        values[row * shape[1] + column]
    };
    let unpack = |word: &dyn Fn(usize) -> u32, index: usize, bits: usize| {
        let bit = |place: usize| word(place / 32) >> (place % 32) & 1;
        (0..bits).map(|nth| bit(index * bits + nth) << nth).sum()
    };
    match format {
        Gptq { bits, group_size, .. } | Awq { bits, group_size } => {
            let in_order = group_size.map_or(0, |size| input / size);
            let group = layer.get("g_idx").map_or(in_order, |index| index.1[input] as usize);
            let code = match format {
                Gptq { .. } => unpack(&|word| at("qweight", word, output), input, bits),
                _ => unpack(&|word| at("qweight", input, word), output, bits),
            };
            let zero = unpack(&|word| at("qzeros", group, word), output, bits);
            [code, zero, at("scales", group, output)]
        }
        Fp8 { block } => {
            let [rows, columns] = block.unwrap_or([1, usize::MAX]);
            [at("weight", output, input), 0, at("weight_scale", output / rows, input / columns)]
        }
        _ => unreachable!(),
    }
}

fn write(layer: &Layer) -> (TempDir, PathBuf) {
    let views = layer.iter().map(|(name, (shape, values))| {
        let view = TensorView::new(Dtype::U32, shape.clone(), bytemuck::cast_slice(values));
        (format!("mlp.proj.{name}"), view.unwrap())
    });
    let folder = tempdir().unwrap();
    let path = folder.path().join("m.safetensors");
    std::fs::write(&path, safetensors::serialize(views, None).unwrap()).unwrap();
    (folder, path)
}

fn load(layer: &Layer, plan: &Plan, rank: usize) -> ccl::Result<Layer> {
    let (_folder, path) = write(layer);
    let shards = Checkpoint::open(path)?.shards(plan, rank, 2)?;
    let last_name = |name: &str| name.rsplit('.').next().unwrap().to_owned();
    Ok(shards
        .iter()
        .map(|it| (last_name(it.name()), (it.shape().to_vec(), elements(it))))
        .collect())
}

fn plan(axis: usize, split: Split, format: Quantization) -> Plan {
    Plan::new().split_quantized("*.proj", axis, split, format)
}

fn gptq(group_size: usize, desc_act: bool) -> Quantization {
    Gptq { bits: 4, group_size: Some(group_size), desc_act }
}

fn check(format: Quantization, shape: [usize; 2], axis: usize, split: Split) {
    let whole = layer(format, shape);
    for rank in 0..2 {
        let own = load(&whole, &plan(axis, split.clone(), format), rank).unwrap();
        let mut features = shape.map(|len| (0..len).collect::<Vec<_>>());
        features[axis] =
            split.ranges(shape[axis], rank, 2).unwrap().into_iter().flatten().collect();
        for (own_output, &output) in features[0].iter().enumerate() {
            assert_eq!(own["bias"].1[own_output], whole["bias"].1[output]);
            for (own_input, &input) in features[1].iter().enumerate().step_by(3) {
                assert_eq!(
                    weight(&own, format, own_output, own_input),
                    weight(&whole, format, output, input),
                    "{format:?}, axis {axis}, rank {rank}, weight {output}, {input}"
                );
            }
        }
        assert_eq!(own["input_scale"], whole["input_scale"]);
    }
}

#[test]
fn each_format_dequantises_to_the_ranks_part_of_the_layer() {
    let formats = [
        gptq(64, false),
        gptq(64, true),
        Gptq { bits: 3, group_size: Some(32), desc_act: false },
        Gptq { bits: 8, group_size: None, desc_act: false },
        Awq { bits: 4, group_size: Some(64) },
        Awq { bits: 4, group_size: None },
        Fp8 { block: Some([64, 32]) },
        Fp8 { block: None },
    ];
    for format in formats {
        check(format, [OUTPUTS, INPUTS], 0, Split::heads(3));
        check(format, [OUTPUTS, INPUTS], 1, Split::blocks(64));
        let fused = Split::fused([(128, Split::heads(2)), (64, Split::kv_heads(1))]);
        check(format, [OUTPUTS, INPUTS], 0, fused);
    }
}

#[test]
fn a_last_block_may_be_short() {
    for axis in 0..2 {
        check(Fp8 { block: Some([128, 128]) }, [300, 200], axis, Split::blocks(128));
    }
}

#[test]
fn a_split_through_a_group_or_a_word_is_refused() {
    let (format, shape) = (gptq(64, false), [24, INPUTS]);
    let refusal = |axis| load(&layer(format, shape), &plan(axis, Split::even(), format), 0);
    assert_refused(refusal(1), &["qzeros", "feature 160", "Split::blocks(64)"]);
    assert_refused(refusal(0), &["qzeros", "feature 12", "Split::blocks(8)"]);
}

#[test]
fn a_format_that_is_not_the_checkpoints_is_refused() {
    let refusal = |stored, declared| {
        load(&layer(stored, [OUTPUTS, INPUTS]), &plan(1, Split::blocks(64), declared), 1)
    };
    let awq = Awq { bits: 4, group_size: Some(64) };
    assert_refused(refusal(gptq(32, false), gptq(64, false)), &["[10, 24]", "with [5, 24]"]);
    assert_refused(refusal(gptq(64, true), gptq(64, false)), &["proj.g_idx", "desc_act"]);
    assert_refused(refusal(awq, gptq(64, false)), &["quantization_config"]);
    assert_refused(refusal(awq, Fp8 { block: None }), &["has no qweight"]);
    assert_refused(refusal(awq, Awq { bits: 5, group_size: None }), &["not 5"]);
    assert_refused(refusal(awq, Awq { bits: 4, group_size: Some(0) }), &["size 0"]);
    let alone = plan(0, Split::even(), awq).select("mlp.proj.scales", &[5, 192], 0, 2);
    assert_refused(alone, &["mlp.proj.scales", "no such matrix"]);
}

#[test]
fn scatter_gives_the_same_shards() {
    let (_folder, path) = write(&layer(gptq(64, false), [OUTPUTS, INPUTS]));
    let plan = plan(1, Split::blocks(64), gptq(64, false));
    let work = |comm: &ccl::Communicator| {
        let mut received = Vec::new();
        ccl_weights::scatter(comm, &path, &plan, 0, |shard| {
            received.push(shard);
            Ok(())
        })?;
        assert_eq!(received, Checkpoint::open(&path)?.shards(&plan, comm.rank(), 2)?);
        Ok(())
    };
    ccl::launch().backend(ccl::Backend::cpu()).workers(2).threads(work).unwrap();
}
