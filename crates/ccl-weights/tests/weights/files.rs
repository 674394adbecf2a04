//! Reading good files, and refusing bad ones.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use ccl_weights::{Checkpoint, Plan, Split, StoredType};
use serde_json::json;
use tempfile::tempdir;

use crate::{assert_refused, elements, write_counting};

fn write_raw(folder: &Path, header: impl ToString, data: &[u8]) -> PathBuf {
    let (path, header) = (folder.join("raw.safetensors"), header.to_string());
    let len = (header.len() as u64).to_le_bytes();
    fs::write(&path, [&len, header.as_bytes(), data].concat()).unwrap();
    path
}

fn entry(dtype: &str, shape: &[usize], start: usize, end: usize) -> serde_json::Value {
    json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]})
}

#[test]
fn a_shard_of_any_axis_has_the_elements_of_its_ranges() {
    let (folder, shape) = (tempdir().unwrap(), [7, 9, 8]);
    write_counting(folder.path(), "any-name.safetensors", &[("a", &[3]), ("w", &shape)]);
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    for (axis, stride) in [(0, 72), (1, 8), (2, 1)] {
        let fused = Split::fused([(shape[axis] - 2, Split::even()), (2, Split::kv_heads(2))]);
        for split in [Split::blocks(2), fused] {
            let plan = Plan::new().split("w", axis, split.clone());
            for (rank, world) in (1..=4).flat_map(|n| (0..n).map(move |rank| (rank, n))) {
                let ranges = split.ranges(shape[axis], rank, world).unwrap();
                let is_own = |i: &u32| {
                    ranges.iter().any(|range| range.contains(&(*i as usize / stride % shape[axis])))
                };
                let shard = checkpoint.shard("w", &plan, rank, world).unwrap();
                assert_eq!(elements(&shard), (0..504).filter(is_own).collect::<Vec<_>>());
                assert_eq!(shard.shape()[axis], split.counts(shape[axis], world).unwrap()[rank]);
            }
        }
    }
}

#[test]
fn a_rank_reads_only_its_part_of_a_file_larger_than_memory() {
    let (folder, side) = (tempdir().unwrap(), 1usize << 20);
    let path = write_raw(
        folder.path(),
        json!({"w": entry("U8", &[4, side, side / 4], 0, side * side)}),
        &[],
    );
    let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
    let last = file.metadata().unwrap().len() + (side * side - 1) as u64;
    file.write_all_at(&[7], last).unwrap();
    let (checkpoint, plan) =
        (Checkpoint::open(path).unwrap(), Plan::new().split("w", 1, Split::even()));
    let shard = checkpoint.shard("w", &plan, side - 1, side).unwrap();
    assert_eq!((shard.shape(), shard.bytes().last()), (&[4, 1, side / 4][..], Some(&7)));
    assert_eq!(checkpoint.shape("w").unwrap(), [4, side, side / 4]);
    assert_eq!(checkpoint.dtype("w"), Ok(StoredType::U8));
}

#[test]
fn a_file_that_changes_spoils_no_shard_and_gives_no_more() {
    let folder = tempdir().unwrap();
    let index = folder.path().join("index.json");
    fs::write(&index, json!({"weight_map": {"a": "m.safetensors"}}).to_string()).unwrap();
    let path = write_counting(folder.path(), "m.safetensors", &[("a", &[3])]);
    let checkpoints = [&path, &index].map(|path| Checkpoint::open(path).unwrap());
    let shards = checkpoints.each_ref().map(|checkpoint| checkpoint.tensor("a").unwrap());
    fs::write(&path, "").unwrap();
    for (checkpoint, shard) in checkpoints.iter().zip(&shards) {
        assert_eq!(elements(shard), [0, 1, 2]);
        assert_refused(checkpoint.tensor("a"), &["m.safetensors", "tensor a", "has changed"]);
    }
}

#[test]
fn scalars_and_empty_tensors_load() {
    let folder = tempdir().unwrap();
    let path =
        write_counting(folder.path(), "m.safetensors", &[("s", &[]), ("e", &[1 << 40, 4, 0])]);
    let checkpoint = Checkpoint::open(path).unwrap();
    let plan = Plan::new().split("e", 1, Split::even()).replicate("s");
    let shards = format!("{:?}", checkpoint.shards(&plan, 1, 2).unwrap());
    assert_eq!(shards, "[e: [1099511627776, 2, 0] × U32, s: [] × U32]");
}

#[test]
fn an_index_may_have_a_bom_and_crlf_and_a_stage_needs_only_its_files() {
    let folder = tempdir().unwrap();
    write_counting(folder.path(), "one.safetensors", &[("a", &[4])]);
    let index = "\u{feff}{\r\n\"weight_map\": {\"a\": \"./one.safetensors\",\r\n\
                 \"b\": \"two.safetensors\", \"c\": \"one.safetensors\"}\r\n}\r\n";
    fs::write(folder.path().join("model.safetensors.index.json"), index).unwrap();
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    let plan = Plan::new().split("*", 0, Split::even()).stages(2).on_stage("a", 0);
    let plan = plan.on_stage("b", 1).on_stage("c", 1);
    let shards = checkpoint.shards(&plan, 1, 4).unwrap();
    assert_eq!(shards.iter().map(elements).collect::<Vec<_>>(), [[2, 3]]);
    assert_refused(
        checkpoint.shards(&plan, 2, 4),
        &["reading b", "two.safetensors", "No such file"],
    );
    assert_refused(checkpoint.shard("a", &plan, 2, 4), &["tensor a is not on the stage of rank 2"]);
    assert_refused(checkpoint.tensor("c"), &["one.safetensors", "no tensor c"]);
    assert_refused(checkpoint.tensor("d"), &["index.json", "no tensor d"]);
    assert_refused(checkpoint.shards(&plan.replicate("d"), 0, 4), &["index.json", "no tensor d"]);
}

#[test]
fn an_index_cannot_point_outside_its_folder() {
    let folder = tempdir().unwrap();
    let outside = write_counting(folder.path(), "out.safetensors", &[("a", &[1])]);
    let index = folder.path().join("model/index.json");
    fs::create_dir(folder.path().join("model")).unwrap();
    for file in ["../out.safetensors", "x/../../out.safetensors", outside.to_str().unwrap(), ""] {
        fs::write(&index, json!({"weight_map": {"a": file}}).to_string()).unwrap();
        assert_refused(Checkpoint::open(&index), &["index.json", "tensor a", "outside the folder"]);
    }
    fs::write(&index, "{}").unwrap();
    assert_refused(Checkpoint::open(&index), &["index.json", "weight_map"]);
}

#[test]
fn a_folder_must_have_one_checkpoint() {
    let folder = tempdir().unwrap();
    assert_refused(Checkpoint::open(folder.path().join("typo")), &["typo", "No such file"]);
    assert_refused(Checkpoint::open(folder.path()), &["no .safetensors file"]);
    write_counting(folder.path(), "a.safetensors", &[("a", &[1])]);
    write_counting(folder.path(), "b.safetensors", &[("b", &[1])]);
    assert_refused(Checkpoint::open(folder.path()), &["both a.safetensors and b.safetensors"]);
}

#[test]
fn a_file_cut_anywhere_is_refused_with_the_tensor_that_it_lost() {
    let folder = tempdir().unwrap();
    let path = write_counting(folder.path(), "cut.safetensors", &[("a", &[3]), ("b", &[2])]);
    let file = fs::OpenOptions::new().write(true).open(&path).unwrap();
    let len = file.metadata().unwrap().len();
    for lost in 1..=len {
        file.set_len(len - lost).unwrap();
        let victim = match lost {
            ..=8 => "tensor b",
            9..=20 => "tensor a",
            _ => "no header",
        };
        assert_refused(Checkpoint::open(&path), &["cut.safetensors", "truncated", victim]);
    }
    fs::write(&path, "version https://git-lfs.github.com/spec/v1\n").unwrap();
    assert_refused(Checkpoint::open(&path), &["git lfs pull"]);
    fs::write(&path, [0xff; 64]).unwrap();
    assert_refused(Checkpoint::open(&path), &["not safetensors"]);
}

#[test]
fn malformed_headers_are_refused() {
    let (folder, bytes) = (tempdir().unwrap(), |start, end| entry("U8", &[4], start, end));
    for (header, cause) in [
        (json!([1]), "bad JSON"),
        (json!({"__metadata__": {"n": 1}}), "__metadata__"),
        (json!({"a": {"dtype": "U8", "shape": [8]}}), "tensor a: missing field `data_offsets`"),
        (json!({"a": {"dtype": "U8", "shape": [-8], "data_offsets": [0, 8]}}), "tensor a: invalid"),
        (json!({"a": bytes(0, 4), "b": bytes(3, 8)}), "tensor b at bytes 3..8 overlaps a"),
        (json!({"a": bytes(0, 8), "b": bytes(0, 8)}), "tensor b at bytes 0..8 overlaps a"),
        (json!({"a": bytes(4, 8)}), "tensor a at bytes 4..8 leaves a gap"),
        (json!({"a": bytes(8, 0)}), "tensor a at bytes 8..0 ends before"),
        (json!({"a": bytes(0, usize::MAX)}), "ends after the file's 8 bytes"),
        (json!({"a": bytes(0, 4)}), "4 bytes follow the last tensor"),
        (json!({"a": bytes(0, 8)}), "tensor a: [4] × U8 is 4 bytes, not 8"),
        (json!({"a": entry("F64", &[1 << 61, 1], 0, 8)}), "tensor a: it is larger than memory"),
        (json!({"a": entry("U8", &[0, 1 << 40, 1 << 40], 0, 8)}), "tensor a: it is larger than"),
        (json!({"a": entry("F4", &[15], 0, 8)}), "tensor a: [15] × F4 does not fill whole bytes"),
    ] {
        let path = write_raw(folder.path(), header, &[0; 8]);
        let read = Checkpoint::open(path).and_then(|checkpoint| checkpoint.tensor("a").map(drop));
        assert_refused(read, &["raw.safetensors", cause]);
    }
}

#[test]
fn packed_dtypes_split_between_bytes_and_an_unknown_one_spoils_only_its_tensor() {
    let folder = tempdir().unwrap();
    let header = json!({
        "four": entry("F4", &[2, 6], 0, 6),
        "six": entry("F6_E2M3", &[1, 8], 6, 12),
        "new": entry("F3", &[8], 12, 15),
    });
    let data: Vec<u8> = (0..15).collect();
    let checkpoint = Checkpoint::open(write_raw(folder.path(), header, &data)).unwrap();
    let shard = |name, block| {
        checkpoint.shard(name, &Plan::new().split("*", 1, Split::blocks(block)), 1, 2)
    };
    let four = shard("four", 2).unwrap();
    assert_eq!(
        (four.dtype(), four.shape(), four.bytes()),
        (StoredType::F4, &[2, 2][..], &[2, 5][..])
    );
    assert_eq!(shard("six", 1).unwrap().bytes(), [9, 10, 11]);
    assert_refused(shard("four", 1), &["raw.safetensors", "tensor four", "multiples of 2"]);
    assert_refused(shard("six", 8), &["raw.safetensors", "tensor six", "over 2 ranks"]);
    assert_refused(shard("new", 1), &["raw.safetensors", "tensor new", "unknown dtype \"F3\""]);
}

#[test]
fn a_mapped_shard_has_the_same_bytes_and_is_not_copied_if_in_one_piece() {
    let folder = tempfile::tempdir().unwrap();
    let path = write_counting(folder.path(), "m.safetensors", &[("a", &[2]), ("w", &[4, 6])]);
    let checkpoint = Checkpoint::open(path).unwrap();
    for axis in [0, 1] {
        let plan = Plan::new().split("w", axis, Split::even());
        // SAFETY: nothing changes the file.
        let [one, two] =
            [(); 2].map(|()| unsafe { checkpoint.mapped_shard("w", &plan, 1, 2) }.unwrap());
        assert!(one == checkpoint.shard("w", &plan, 1, 2).unwrap());
        assert_eq!(one.bytes().as_ptr() == two.bytes().as_ptr(), axis == 0);
    }
}

#[test]
fn a_rule_that_applies_to_no_tensor_is_refused() {
    let folder = tempdir().unwrap();
    let path = write_counting(folder.path(), "m.safetensors", &[("0.weight", &[4]), ("n", &[1])]);
    let checkpoint = Checkpoint::open(path).unwrap();
    let good = Plan::new().split("*.weight", 0, Split::even()).replicate("n").replicate("*");
    let misspelt = Plan::new().split("*.wieght", 0, Split::even()).replicate("*");
    let hidden = Plan::new().replicate("*").split("*.weight", 0, Split::even());
    for (plan, words) in [
        (misspelt, ["no tensor *.wieght", "optional"]),
        (hidden, ["*.weight never applies", "earlier rule"]),
        (good.clone().on_stage("1.*", 0), ["no tensor 1.*", "optional"]),
    ] {
        assert_eq!(elements(&checkpoint.shard("0.weight", &good, 1, 2).unwrap()), [2, 3]);
        assert_refused(checkpoint.shards(&plan, 1, 2), &words);
        assert_refused(checkpoint.shard("0.weight", &plan, 1, 2), &words);
        // SAFETY: nothing changes the file.
        assert_refused(unsafe { checkpoint.mapped_shard("0.weight", &plan, 1, 2) }, &words);
    }
}

#[test]
fn a_folder_with_one_file_of_several_is_no_checkpoint() {
    for (name, is_whole) in [
        ("model-00001-of-00002.safetensors", false),
        ("model-00002-of-00002.fp16.safetensors", false),
        ("model.safetensors-00001-of-00010.safetensors", false),
        ("rank-0-of-2.safetensors", false),
        ("model-00001-of-00001.safetensors", true),
        ("mixture-of-8.safetensors", true),
    ] {
        let folder = tempdir().unwrap();
        let file = write_counting(folder.path(), name, &[("a", &[1])]);
        match Checkpoint::open(folder.path()) {
            opened if is_whole => assert!(opened.unwrap().names().eq(["a"])),
            opened => assert_refused(opened, &[name, "is one of"]),
        }
        assert!(Checkpoint::open(file).unwrap().names().eq(["a"]));
    }
}

#[test]
fn an_optional_rule_applies_if_it_can() {
    let folder = tempdir().unwrap();
    let plan = Plan::new().split("*.bias", 0, Split::even()).replicate("*").on_stage("head", 0);
    let plan = plan.optional("*.bias").optional("head");
    for (name, expected) in [("0.bias", &[1][..]), ("0.weight", &[0, 1])] {
        let path = write_counting(folder.path(), "m.safetensors", &[(name, &[2])]);
        let shards = Checkpoint::open(path).unwrap().shards(&plan, 1, 2).unwrap();
        assert_eq!(elements(&shards[0]), expected);
    }
}
