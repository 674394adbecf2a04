//! Plans that give whole experts to ranks.

use ccl::moe::Moe;
use ccl_weights::{Checkpoint, Experts, Plan, Shard, Split};
use tempfile::tempdir;

use crate::{assert_refused, elements, write_counting};

#[test]
fn a_rank_gets_the_experts_that_its_moe_has_and_a_part_of_attention() {
    let folder = tempdir().unwrap();
    let numbered: Vec<_> = (0..11).map(|expert| format!("a.experts.{expert}.up.weight")).collect();
    let mut tensors: Vec<(_, &[usize])> = numbered.iter().map(|name| (&**name, &[2][..])).collect();
    tensors.extend([("b.experts.down", &[11, 2][..]), ("b.shared_experts.up", &[2]), ("q", &[6])]);
    let path = write_counting(folder.path(), "m.safetensors", &tensors);
    let scattered = [2, 0, 0, 2, 2, 0, 2, 2, 0, 0, 2];
    let work = |comm: &ccl::Communicator| {
        let by_default = Moe::builder(11, 1, 1).build(comm)?;
        let placed = Moe::builder(11, 1, 1).placement(scattered).build(comm)?;
        let cases =
            [(Experts::consecutive(11), by_default), (Experts::placed(placed.placement()), placed)];
        for (experts, moe) in cases {
            let plan = Plan::new().experts("*.experts", experts).split("q", 0, Split::even());
            let (plan, rank, own) = (plan.replicate("*"), comm.rank(), moe.local_experts());
            let shards = Checkpoint::open(&path)?.shards(&plan, rank, 3)?;
            let (whole, [stacked, shared, q]) = shards.split_last_chunk().unwrap();
            let mut names: Vec<_> = own.iter().map(|&expert| &numbered[expert]).collect();
            names.sort();
            assert_eq!(whole.iter().map(Shard::name).collect::<Vec<_>>(), names);
            assert!(whole.iter().chain([shared]).all(|shard| elements(shard) == [0, 1]));
            let rows = own.iter().flat_map(|&expert| [2 * expert as u32, 2 * expert as u32 + 1]);
            assert_eq!((stacked.shape(), elements(stacked)), (&[own.len(), 2][..], rows.collect()));
            assert_eq!(elements(q), [2 * rank as u32, 2 * rank as u32 + 1]);

            let mut received = Vec::new();
            ccl_weights::scatter(comm, &path, &plan, 1, |shard| {
                received.push(shard);
                Ok(())
            })?;
            assert_eq!(received, shards);
        }
        Ok(())
    };
    ccl::launch().backend(ccl::Backend::cpu()).workers(3).threads(work).unwrap();
}

#[test]
fn experts_are_placed_within_their_stage() {
    let plan = Plan::new().stages(2).on_stage("*", 1).experts("experts", Experts::consecutive(4));
    let holds = |rank| plan.select("experts.2.weight", &[1], rank, 4).unwrap().is_some();
    assert_eq!([0, 1, 2, 3].map(holds), [false, false, false, true]);
}

#[test]
fn experts_that_the_plan_does_not_expect_are_refused() {
    let plan = Plan::new().experts("experts", Experts::consecutive(4));
    assert_refused(plan.select("experts.4.weight", &[1], 0, 2), &["expert 4", "has 4 experts"]);
    assert_refused(plan.select("experts.down", &[8, 2], 0, 2), &["[8, 2]", "the 4 experts"]);
    assert_refused(plan.check(["mlp.experts.0.weight"]), &["no tensor experts"]);
    for pattern in ["mlp", "mlp.experts.*"] {
        let plan = Plan::new().experts(pattern, Experts::consecutive(4));
        assert_refused(plan.select("mlp.experts.1.weight", &[4, 2], 0, 2), &["just before"]);
    }
    let plan = Plan::new().experts("experts", Experts::placed(&[0, 2]));
    assert_refused(plan.select("experts.0.weight", &[1], 0, 2), &["expert 1", "rank 2, of 2"]);
}
