//! Saving and loading one file for each rank.

use std::fs;

use ccl_weights::{Checkpoint, Plan, Shard, Split, StoredType, save_presharded};
use safetensors::SafeTensors;
use tempfile::tempdir;

use crate::{assert_refused, write_counting};

fn byte(name: &str, value: u8) -> Shard<'static> {
    Shard::new(name, StoredType::U8, &[1], vec![value]).unwrap()
}

#[test]
fn saved_shards_load_again_and_are_plain_aligned_safetensors() {
    let folder = tempdir().unwrap();
    let whole = write_counting(folder.path(), "m.safetensors", &[("n", &[3]), ("w", &[4, 5])]);
    let (whole, saved) = (Checkpoint::open(whole).unwrap(), folder.path().join("new/folder"));
    let plan = Plan::new().split("w", 1, Split::even()).replicate("n");
    for rank in 0..3 {
        let shards = [vec![byte("a", 9)], whole.shards(&plan, rank, 3).unwrap()].concat();
        let bytes = fs::read(save_presharded(&saved, &shards, rank, 3).unwrap()).unwrap();
        let own = Checkpoint::open_presharded(&saved, rank, 3).unwrap();
        assert!(own.names().map(|name| own.tensor(name).unwrap()).eq(shards.iter().cloned()));
        assert_refused(own.shard("w", &plan, rank, 3), &["of-3.safetensors", "is pre-sharded"]);

        let plain = SafeTensors::deserialize(&bytes).unwrap();
        assert_eq!(plain.tensor("w").unwrap().data(), shards[2].bytes());
        assert!(plain.tensor("w").unwrap().data().as_ptr().cast::<u32>().is_aligned());
        let metadata = SafeTensors::read_metadata(&bytes).unwrap().1.metadata().clone().unwrap();
        let fields = ["ccl.version", "ccl.rank", "ccl.world_size"].map(|key| &metadata[key]);
        assert_eq!(fields, ["1", &rank.to_string(), "3"]);
    }
}

#[test]
fn every_stored_type_has_the_name_and_the_width_that_safetensors_gives_it() {
    use StoredType::*;
    let all = [
        Bool, I8, U8, I16, U16, I32, U32, I64, U64, F4, F6E2M3, F6E3M2, F8E4M3, F8E5M2, F8E8M0,
        F8E4M3Fnuz, F8E5M2Fnuz, F16, BF16, F32, F64, C64,
    ];
    let eight =
        |dtype: StoredType| Shard::new(dtype.to_string(), dtype, &[8], vec![0; dtype.bits()]);
    let (folder, shards) = (tempdir().unwrap(), all.map(|dtype| eight(dtype).unwrap()));
    let bytes = fs::read(save_presharded(folder.path(), &shards, 0, 1).unwrap()).unwrap();
    let plain = SafeTensors::deserialize(&bytes).unwrap();
    assert!(plain.iter().all(|(name, tensor)| name == tensor.dtype().to_string()));
    for dtype in ccl::DType::ALL {
        let stored = all.iter().find(|stored| stored.to_dtype() == Some(*dtype));
        assert_eq!(stored.unwrap().bits(), 8 * dtype.size());
    }
}

#[test]
fn a_file_of_another_rank_world_size_or_version_is_refused() {
    let folder = tempdir().unwrap();
    let open = |rank, world| Checkpoint::open_presharded(folder.path(), rank, world);
    let saved = fs::read(save_presharded(folder.path(), &[byte("a", 1)], 0, 2).unwrap()).unwrap();
    assert_refused(open(0, 4), &["no rank-0-of-4.safetensors, but there is rank-0-of-2"]);
    for (rank, world) in [(1, 2), (0, 4)] {
        let name = format!("rank-{rank}-of-{world}.safetensors");
        fs::write(folder.path().join(&name), &saved).unwrap();
        let cause = format!("saved for rank 0 of 2, not for rank {rank} of {world}");
        assert_refused(open(rank, world), &[&name, &cause]);
    }
    let (mut newer, field) = (saved, b"version\":\"");
    let start = newer.windows(field.len()).position(|text| text == field).unwrap();
    newer[start + field.len()] = b'2';
    fs::write(folder.path().join("rank-0-of-2.safetensors"), newer).unwrap();
    assert_refused(open(0, 2), &["ccl.version 2"]);
    write_counting(folder.path(), "rank-0-of-2.safetensors", &[("a", &[1])]);
    assert_refused(open(0, 2), &["not pre-sharded"]);
    assert_refused(save_presharded(folder.path(), &[], 2, 2), &["no rank 2 among 2"]);
}

#[test]
fn a_save_replaces_the_file_whole_or_not_at_all() {
    let folder = tempdir().unwrap();
    let save = |shards: &[Shard]| save_presharded(folder.path(), shards, 0, 1);
    let open = || Checkpoint::open_presharded(folder.path(), 0, 1).unwrap();
    save(&[byte("a", 1)]).unwrap();
    let old = open();
    save(&[byte("a", 2)]).unwrap();
    assert_refused(save(&[byte("a", 3), byte("a", 4)]), &["rank-0-of-1", "name a is taken"]);
    let reserved = save_presharded(folder.path(), &[byte("__metadata__", 3)], 0, 2);
    assert_refused(reserved, &["name __metadata__ is taken"]);
    assert_eq!([old.tensor("a"), open().tensor("a")], [Ok(byte("a", 1)), Ok(byte("a", 2))]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_save_does_not_replace_the_shards_of_another_plan() {
    let folder = tempdir().unwrap();
    let whole = write_counting(folder.path(), "m.safetensors", &[("w", &[4, 4])]);
    let whole = Checkpoint::open(whole).unwrap();
    let along = |axis| whole.shards(&Plan::new().split("w", axis, Split::even()), 0, 2).unwrap();
    let save = |shards: &[Shard]| save_presharded(folder.path(), shards, 0, 2);
    save(&along(0)).unwrap();
    for other in [along(1), vec![], [along(0), vec![byte("x", 1)]].concat()] {
        assert_refused(save(&other), &["rank-0-of-2", "another plan"]);
    }
    let kept = Checkpoint::open_presharded(folder.path(), 0, 2).unwrap();
    assert_eq!([kept.tensor("w").unwrap()], *along(0));
}

/// Release 0.1.0 wrote the file. It is never to be made again.
#[test]
fn a_released_file_of_version_1_is_read_and_is_written_alike() {
    let released = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/weights/version-1");
    let counting: Vec<u8> = (0..6u32).flat_map(u32::to_le_bytes).collect();
    let shards = [
        Shard::new("mask", StoredType::U8, &[3], vec![7, 8, 9]).unwrap(),
        Shard::new("w", StoredType::U32, &[2, 3], counting).unwrap(),
    ];
    let checkpoint = Checkpoint::open_presharded(released, 1, 2).unwrap();
    assert!(checkpoint.names().map(|name| checkpoint.tensor(name).unwrap()).eq(shards.clone()));

    let folder = tempdir().unwrap();
    let saved = fs::read(save_presharded(folder.path(), &shards, 1, 2).unwrap()).unwrap();
    assert_eq!(saved, fs::read(checkpoint.files().next().unwrap()).unwrap());
}
