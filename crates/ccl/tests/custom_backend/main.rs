//! A backend from outside the workspace, plugged in with `Backend::custom` or `Backend::register`.

mod registry;
mod toy;

use std::sync::Arc;
use std::time::Duration;

use ccl::ReduceOp::{Max, Sum};
use ccl::{Backend, Error, ErrorKind, Launch, LinkKind};
use toy::{DEVICES, Toy};

fn launch(toy: &Arc<Toy>) -> Launch {
    ccl::launch().backend(Backend::custom(toy.clone())).timeout(Duration::from_secs(120))
}

#[test]
fn it_runs_collectives_on_a_rank_for_each_of_its_devices() {
    let results = launch(&Arc::default()).threads(|comm| {
        let (rank, device) = (comm.rank(), comm.device());
        let mut sums = device.upload(&[rank as f32, 10f32.powi(rank as i32)])?;
        comm.all_reduce(&mut sums, Sum)?;
        let mut exchanged = [0, 1, 2].map(|peer| (10 * rank + peer) as u8);
        comm.all_to_all_in_place(&mut exchanged)?;
        let mut greatest = [rank as f32];
        comm.split(rank % 2)?.all_reduce(&mut greatest, Max)?;
        Ok((device.to_string(), sums.to_vec()?, exchanged, greatest))
    });
    let expected = [
        ("toy:0".to_owned(), vec![3.0, 111.0], [0, 10, 20], [2.0]),
        ("toy:1".to_owned(), vec![3.0, 111.0], [1, 11, 21], [1.0]),
        ("toy:2".to_owned(), vec![3.0, 111.0], [2, 12, 22], [2.0]),
    ];
    assert_eq!(results.unwrap(), expected);
}

#[test]
fn it_passes_messages_round_a_ring() {
    let received = launch(&Arc::default()).threads(|comm| {
        let (sent, mut received) = ([comm.rank() as i64 + 7], [0i64]);
        comm.batch(|batch| {
            batch.recv(&mut received, (comm.rank() + DEVICES - 1) % DEVICES)?;
            batch.send(&sent, (comm.rank() + 1) % DEVICES)
        })?;
        Ok(received[0])
    });
    assert_eq!(received.unwrap(), [9, 7, 8]);
}

#[test]
fn what_it_refuses_leaves_the_communicator_usable() {
    let results = launch(&Arc::default()).threads(|comm| {
        let refusal = comm.all_reduce(&mut [1i32], Sum).map_err(|error| error.kind());
        Ok((refusal, comm.all_gather_values(&comm.rank())?))
    });
    assert_eq!(results.unwrap(), vec![(Err(ErrorKind::Unsupported), vec![0, 1, 2]); DEVICES]);
}

#[test]
fn a_failing_rank_releases_the_ranks_that_wait_in_it() {
    let result = launch(&Arc::default()).threads(|comm| match comm.rank() {
        1 => Err(Error::other("the disk is full")),
        _ => {
            assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::PeerFailed);
            Ok(())
        }
    });
    assert_eq!(result.unwrap_err().to_string(), "rank 1: the disk is full");
}

#[test]
fn the_topology_has_its_links_and_asks_for_each_once() {
    use LinkKind::{NvLink, Pcie, Same};
    let toy = Arc::default();
    let seen = launch(&toy).devices([2, 0, 2, 1, 0]).threads(|comm| comm.topology()).unwrap();
    let topology = &seen[0];
    assert!(seen.iter().all(|other| other == topology));
    assert_eq!(topology.device(3).unwrap().name, "toy device 1");
    let row = |from| {
        let links = (0..5).map(|to| topology.link(from, to).unwrap());
        links.map(|link| (link.kind, link.peer_access.unwrap())).collect::<Vec<_>>()
    };
    assert_eq!(row(2), [(Same, true), (Pcie, false), (Same, true), (NvLink, false), (Pcie, false)]);
    assert_eq!(row(4), [(Pcie, true), (Same, true), (Pcie, true), (NvLink, true), (Same, true)]);
    let mut link_queries = toy.link_queries.lock().unwrap().clone();
    link_queries.sort_unstable();
    assert_eq!(link_queries, [(0, 1), (0, 2), (1, 0), (1, 2), (2, 0), (2, 1)]);
}
