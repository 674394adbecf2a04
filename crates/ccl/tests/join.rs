//! Joining by store, file and id, and the mesh, with threads as ranks.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use ccl::store::{HashStore, Store};
use ccl::{Backend, Communicator, CommunicatorBuilder, Error, ErrorKind, Mesh, Result, UniqueId};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn builder() -> CommunicatorBuilder {
    Communicator::builder().backend(Backend::cpu()).timeout(Duration::from_secs(120))
}

fn on_threads<T: Send>(count: usize, work: impl Fn(usize) -> T + Sync) -> Vec<T> {
    std::thread::scope(|scope| {
        let work = &work;
        let threads: Vec<_> = (0..count).map(|rank| scope.spawn(move || work(rank))).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

/// Three ranks join, split, and see each other.
fn three_meet(join: impl Fn(usize) -> Result<Communicator> + Sync) {
    let seen = on_threads(3, |rank| join(rank)?.split(rank % 2)?.all_gather_values(&rank));
    assert_eq!(seen, [Ok(vec![0, 2]), Ok(vec![1]), Ok(vec![0, 2])]);
}

#[test]
fn ranks_meet_in_a_file_which_is_then_gone() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("store");
    let url = format!("file://{}?rank=9&world_size=3", path.display());
    three_meet(|rank| builder().rank(rank).connect_url(&url));
    assert!(!path.exists());
}

#[test]
fn many_jobs_meet_at_once_by_their_ids() {
    on_threads(8, |_| {
        let bytes = UniqueId::new().unwrap().to_bytes();
        three_meet(|rank| builder().connect_id(&UniqueId::from_bytes(&bytes)?, rank, 3));
    });
}

#[test]
fn no_key_is_left_once_set_up_has_ended() {
    let store = Arc::new(Watched::default());
    three_meet(|rank| builder().connect_store(store.clone(), rank, 3));
    let keys = store.keys.lock().unwrap();
    let left = keys.iter().filter(|key| store.check(&[key], Instant::now()) != Ok(false));
    assert_eq!((keys.is_empty(), left.collect::<Vec<_>>()), (false, vec![]));
}

#[test]
fn a_missing_rank_is_named() {
    let (store, timeout) = (Arc::new(HashStore::new()), Duration::from_millis(200));
    let error = builder().timeout(timeout).connect_store(store, 0, 2).unwrap_err();
    assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[1][..]));
}

#[test]
fn ranks_that_wait_for_a_missing_one_are_not_named_with_it() {
    let store = Arc::new(HashStore::new());
    let builder = builder().timeout(Duration::from_secs(2));
    let join = |nth: usize| builder.clone().connect_store(store.clone(), [0, 1, 3][nth], 4);
    for error in on_threads(3, |nth| join(nth).unwrap_err()) {
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Timeout, &[2][..]), "{error}");
    }
}

#[test]
fn a_rank_that_dies_once_it_is_connected_is_named_without_a_timeout() {
    for victim in [0, 2] {
        let store = Arc::new(HashStore::new());
        let join = |rank| {
            let store =
                Watched { store: store.clone(), dies: rank == victim, ..Watched::default() };
            builder().connect_store(Arc::new(store), rank, 3).unwrap_err()
        };
        let mut errors = on_threads(3, join);
        errors.remove(victim);
        for error in errors {
            assert_eq!(
                (error.kind(), error.ranks()),
                (ErrorKind::PeerLost, &[victim][..]),
                "{error}"
            );
        }
    }
}

#[test]
fn a_mesh_groups_ranks_along_each_axis_with_the_last_fastest() {
    let groups = ccl::launch().backend(Backend::cpu()).workers(12).threads(|world| {
        let mesh = Mesh::new(world, &[("dp", 2), ("ep", 1), ("pp", 3), ("tp", 2)])?;
        assert_eq!(mesh.axis("pp")?.rank(), world.rank() / 2 % 3);
        assert!(mesh.axis("cp").unwrap_err().to_string().contains("dp=2 × ep=1 × pp=3 × tp=2"));
        mesh.axes().iter().map(|axis| axis.all_gather_values(&world.rank())).collect()
    });
    let groups: Vec<Vec<Vec<usize>>> = groups.unwrap();
    assert_eq!(groups[0], [vec![0, 6], vec![0], vec![0, 2, 4], vec![0, 1]]);
    assert_eq!(groups[9], [vec![3, 9], vec![9], vec![7, 9, 11], vec![8, 9]]);
}

#[test]
fn a_wrong_mesh_is_refused_on_every_rank_and_harms_nothing() {
    let outcome = ccl::launch().backend(Backend::cpu()).workers(2).threads(|world| {
        let refusal = |axes: &[_]| Mesh::new(world, axes).unwrap_err().to_string();
        assert!(refusal(&[("dp", 2), ("tp", 0)]).contains("does not have 2 ranks"));
        assert!(refusal(&[("dp", usize::MAX), ("tp", 2)]).contains("does not have 2 ranks"));
        assert!(refusal(&[("tp", 2), ("tp", 1)]).contains("two axes of one name"));
        assert!(refusal(&[("tp", 2 + world.rank())]).contains("rank 1 has the mesh [tp=3]"));
        world.barrier()
    });
    outcome.unwrap();
}

#[test]
fn only_the_whole_and_unchanged_bytes_are_an_id() {
    let id = UniqueId::new().unwrap();
    assert_eq!(UniqueId::from_bytes(&id.to_bytes()), Ok(id));
    let config = ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::with_cases(2000)
    };
    proptest!(config, |(at in 0..UniqueId::BYTES, flip in 1..=255u8)| {
        let mut bytes = id.to_bytes();
        prop_assert!(UniqueId::from_bytes(&bytes[..at]).is_err());
        bytes[at] ^= flip;
        prop_assert!(UniqueId::from_bytes(&bytes).is_err());
    });
}

/// A store that notes every key that is written.
#[derive(Default)]
struct Watched {
    store: Arc<HashStore>,
    keys: Mutex<BTreeSet<String>>,
    /// Whether the store's rank, one of three, writes no more once the other ranks wait in the last
    /// step.
    dies: bool,
    is_dead: OnceLock<()>,
}

impl Watched {
    fn writing(&self, key: &str) -> Result<&HashStore> {
        self.keys.lock().unwrap().insert(key.to_owned());
        self.is_dead.get().map_or(Ok(&self.store), |()| Err(Error::other("it is dead")))
    }
}

impl Store for Watched {
    fn set(&self, key: &str, value: &[u8], by: Instant) -> Result<()> {
        if self.dies && value == ccl_core::codec::encode(&())? {
            let keys = [0, 1, 2].map(|rank| format!("{}{rank}", &key[..key.len() - 1]));
            let others: Vec<_> = keys.iter().map(String::as_str).filter(|&it| it != key).collect();
            self.store.wait(&others, by)?;
            self.is_dead.get_or_init(|| ());
        }
        self.writing(key)?.set(key, value, by)
    }

    fn add(&self, key: &str, amount: i64, by: Instant) -> Result<i64> {
        self.writing(key)?.add(key, amount, by)
    }

    fn compare_set(&self, key: &str, old: &[u8], new: &[u8], by: Instant) -> Result<Vec<u8>> {
        self.writing(key)?.compare_set(key, old, new, by)
    }

    fn get(&self, key: &str, by: Instant) -> Result<Vec<u8>> {
        self.store.get(key, by)
    }

    fn wait(&self, keys: &[&str], by: Instant) -> Result<()> {
        self.store.wait(keys, by)
    }

    fn check(&self, keys: &[&str], by: Instant) -> Result<bool> {
        self.store.check(keys, by)
    }

    fn delete(&self, key: &str, by: Instant) -> Result<bool> {
        self.store.delete(key, by)
    }
}

#[test]
fn a_rank_that_is_given_twice_must_agree() {
    let alone =
        |builder: CommunicatorBuilder| builder.connect_store(Arc::new(HashStore::new()), 0, 1);
    alone(builder().rank(0).world_size(1)).unwrap();
    for builder in [builder().rank(1), builder().world_size(2)] {
        let error = alone(builder).unwrap_err();
        assert!(error.to_string().contains("in the builder"), "{error}");
    }
}

#[test]
fn a_later_tuning_does_not_undo_reproducible() {
    let tuning = ccl::Tuning::default().peer_limit(64);
    let builder = builder().reproducible(true).tuning(tuning);
    let comm = builder.connect_store(Arc::new(HashStore::new()), 0, 1).unwrap();
    let launch = ccl::launch().backend(Backend::cpu()).reproducible(true).tuning(tuning);
    for chosen in [comm.tuning(), launch.threads(|comm| Ok(comm.tuning())).unwrap()[0]] {
        assert!(chosen.is_reproducible() && chosen.peer_limit_bytes() == Some(64), "{chosen}");
    }
}
