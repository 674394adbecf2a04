//! What each rank gets, with no file involved.

use std::ops::Range;

use ccl_weights::{Plan, Split};

use crate::assert_refused;

/// The one range of each rank.
fn runs(split: &Split, len: usize, world: usize) -> Vec<Range<usize>> {
    (0..world).flat_map(|rank| split.ranges(len, rank, world).unwrap()).collect()
}

#[test]
fn kv_heads_are_replicated_under_28_query_heads_on_8_ranks() {
    assert_eq!(Split::query_heads(28, 4).counts(28, 8).unwrap(), [4, 3, 4, 3, 4, 3, 4, 3]);
    let kv = runs(&Split::kv_heads(4), 4 * 128, 8);
    assert_eq!(kv, [0..128, 0..128, 128..256, 128..256, 256..384, 256..384, 384..512, 384..512]);
}

#[test]
fn every_query_head_is_on_one_rank_which_has_its_kv_head() {
    for (kv_heads, group) in (1..=8).flat_map(|kv| (1..=7).map(move |group| (kv, group))) {
        let heads = kv_heads * group;
        for world in 1..=heads {
            let queries = runs(&Split::query_heads(heads, kv_heads), heads, world);
            assert!(queries.iter().cloned().flatten().eq(0..heads), "{queries:?}");
            for (own, kv) in queries.iter().zip(runs(&Split::kv_heads(kv_heads), kv_heads, world)) {
                let local = |head: usize| kv.start + (head - own.start) / (own.len() / kv.len());
                assert!(!own.is_empty() && own.clone().all(|head| local(head) == head / group));
            }
        }
    }
}

#[test]
fn a_rank_gets_its_part_of_each_fused_segment() {
    let kv = (2, Split::kv_heads(2));
    let split = Split::fused([(4, Split::query_heads(4, 2)), kv.clone(), kv]);
    let rows = ["Q0", "Q1", "Q2", "Q3", "K0", "K1", "V0", "V1"];
    let own = split.ranges(8, 1, 2).unwrap().into_iter().flat_map(|range| &rows[range]);
    assert!(own.eq(&["Q2", "Q3", "K1", "V1"]));
}

#[test]
fn scales_follow_their_blocks() {
    assert_eq!(Split::blocks(128).counts(768, 4).unwrap(), [256, 256, 128, 128]);
    for (rows, world) in [(768usize, 4), (576, 2), (576, 5)] {
        let scales = runs(&Split::even(), rows.div_ceil(128), world);
        let blocks = scales.iter().map(|run| run.start * 128..rows.min(run.end * 128));
        assert!(blocks.eq(runs(&Split::blocks(128), rows, world)));
    }
}

#[test]
fn an_impossible_split_names_the_tensor() {
    let too_long = [(usize::MAX, Split::even()), (13, Split::even())];
    for (axis, split, cause) in [
        (0, Split::blocks(8), "12 in units of 8 cannot be split over 4 ranks"),
        (0, Split::blocks(0), "size 0"),
        (0, Split::heads(3), "3 heads cannot be split over 4 ranks"),
        (0, Split::heads(5), "12 is not 5 equal heads"),
        (0, Split::kv_heads(0), "not 0 equal heads"),
        (0, Split::query_heads(6, 4), "4 KV heads do not divide 6"),
        (0, Split::query_heads(6, 0), "0 KV heads"),
        (0, Split::fused([(4, Split::even()), (4, Split::even())]), "[4, 4] do not add up to 12"),
        (0, Split::fused(too_long), "do not add up"),
        (2, Split::even(), "no axis 2"),
    ] {
        let plan = Plan::new().split("*", axis, split);
        assert_refused(plan.select("w", &[12, 2], 0, 4), &["tensor w [12, 2]", cause]);
    }
    let all = Plan::new().replicate("*");
    assert_refused(all.select("w", &[usize::MAX, 2], 0, 1), &["tensor w", "larger than memory"]);
    assert_refused(all.select("w", &[1], 4, 4), &["no rank 4 among 4"]);
    assert_refused(all.clone().stages(3).select("w", &[1], 0, 4), &["not 3 equal stages"]);
    assert_refused(all.clone().stages(0).select("w", &[1], 0, 4), &["not 0 equal stages"]);
    assert_refused(all.on_stage("v", 1).select("w", &[1], 0, 4), &["v is on stage 1"]);
    assert_refused(Plan::new().select("w", &[1], 0, 1), &["tensor w", "neither splits"]);
}

#[test]
fn the_first_matching_rule_applies() {
    let plan = Plan::new().replicate("a.*.norm*t").split("ab*ba", 0, Split::even()).replicate("*");
    let plan = plan.split("late", 0, Split::even());
    let rows = |name| plan.select(name, &[4], 0, 2).unwrap().unwrap().shape()[0];
    assert_eq!(["abba", "ab.ba", "aba", "abbax", "late"].map(rows), [2, 2, 4, 4, 4]);
    let plan = Plan::new().replicate("a.*.b*.c");
    let found = |name| plan.select(name, &[], 0, 1).is_ok();
    assert_eq!(["a.1.b.c", "a..bx.c", "a.b.c", "a.1.c"].map(found), [true, true, false, false]);
}

#[test]
fn a_stage_splits_its_own_tensors_among_its_own_ranks() {
    let plan = Plan::new().split("*", 0, Split::even()).stages(3).on_stage("layers.1.*", 1);
    let plan = plan.on_stage("tied", 0).on_stage("tied", 2);
    let rows = |name| {
        let of = |rank| plan.select(name, &[5], rank, 6).unwrap().map_or(0, |own| own.shape()[0]);
        (0..6).map(of).collect::<Vec<_>>()
    };
    assert_eq!(rows("layers.1.w"), [0, 0, 3, 2, 0, 0]);
    assert_eq!(rows("tied"), [3, 2, 0, 0, 3, 2]);
    assert_eq!(rows("layers.11.w"), [3, 2, 3, 2, 3, 2]);
}

#[test]
fn byte_ranges_serve_block_formats() {
    let ranges = |split, world| {
        let own =
            Plan::new().split("*", 1, split).select("w", &[2, 96], world - 1, world)?.unwrap();
        Ok(own.byte_ranges(32, 18)?.map(|range| (range.start, range.end)).collect::<Vec<_>>())
    };
    assert_eq!(ranges(Split::blocks(32), 2), Ok(vec![(36, 54), (90, 108)]));
    assert_eq!(ranges(Split::blocks(32), 1), Ok(vec![(0, 108)]));
    assert_refused(ranges(Split::even(), 2), &["cuts through a block of 32"]);
}
