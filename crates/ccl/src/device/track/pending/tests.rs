use super::*;

/// A monitor whose peers respond only to a verification that waits.
#[derive(Default)]
struct SlowPeers {
    /// The calls that it was asked to verify.
    verified: Mutex<Vec<u64>>,
    /// The communicator that verification fails, as it does for a mismatch.
    fails: Option<Arc<Health>>,
}

impl Verifier for SlowPeers {
    fn verify(&self, _: LaneId, seq: u64, waits: bool) -> bool {
        lock(&self.verified).push(seq);
        if let Some(health) = self.fails.as_ref().filter(|_| waits) {
            health.fail(Error::other("a mismatch"));
        }
        waits
    }

    fn needs_peers(&self) -> bool {
        true
    }

    fn compare_ahead(&self, _: LaneId, _: u64) {}

    fn is_unfinished(&self, _: LaneId, _: u64) -> bool {
        false
    }

    fn is_holding(&self) -> bool {
        false
    }

    fn note_error_seen(&self) {}

    fn report_held_calls(&self) -> Result<()> {
        Ok(())
    }

    fn hold_host_reader(&self) {}

    fn forbid_reading_drained(&self) {}
}

fn health() -> Arc<Health> {
    Health::new(Duration::from_secs(60))
}

fn progress() -> Arc<Progress> {
    Progress::new(health(), Arc::default(), None)
}

fn monitored_by(monitor: &Arc<SlowPeers>) -> Arc<Progress> {
    let lane = (Arc::downgrade(monitor) as Weak<dyn Verifier>, LaneId::Collective);
    Progress::new(monitor.fails.clone().unwrap_or_else(health), Arc::default(), Some(lane))
}

fn pending(ops: &[(&Arc<Progress>, u64)]) -> PendingOps {
    let mut pending = PendingOps::default();
    for &(progress, seq) in ops {
        pending.add(progress, seq);
    }
    pending
}

fn numbers(pending: &PendingOps) -> Vec<u64> {
    pending.0.iter().map(|(_, seq)| *seq).collect()
}

#[test]
fn only_the_last_unverified_operation_of_each_sequence_is_kept() {
    let (a, b, c) = (progress(), progress(), progress());
    c.mark_verified(9);
    let mut all = pending(&[(&a, 3), (&b, 1), (&a, 2), (&c, 9)]);
    assert_eq!(numbers(&all), [3, 1]);
    all.merge(&pending(&[(&b, 5)]));
    assert_eq!(numbers(&all), [3, 5]);
    a.mark_verified(3);
    assert_eq!(numbers(&all.clone()), [5]);
    all.add(&c, 10);
    assert_eq!(numbers(&all), [5, 10]);
}

#[test]
fn a_failure_spares_the_operations_that_were_verified_before_it() {
    let progress = progress();
    let (early, late) = (pending(&[(&progress, 0)]), pending(&[(&progress, 1)]));
    assert_eq!(early.wait_verified(), Ok(()));
    let error = progress.health.fail(Error::other("broken"));
    assert_eq!(early.check(), Ok(()));
    assert!(!progress.error_seen.load(Ordering::Relaxed));
    assert_eq!(late.wait_verified(), Err(error));
    assert!(progress.error_seen.load(Ordering::Relaxed));
    assert_eq!((progress.verified(), numbers(&late.failed())), (1, vec![1]));
}

#[test]
fn a_complete_operation_is_verified_only_once_the_peers_have_responded() {
    let monitor = Arc::new(SlowPeers::default());
    let progress = monitored_by(&monitor);
    let pending = pending(&[(&progress, 4)]);
    assert_eq!((pending.verify_locally(), pending.poll()), (false, Ok(false)));
    assert_eq!(progress.verified(), 0);
    assert_eq!(pending.wait_verified(), Ok(()));
    assert_eq!((progress.verified(), pending.poll()), (5, Ok(true)));
    assert_eq!(*lock(&monitor.verified), [4, 4]);
}

#[test]
fn an_operation_that_fails_its_verification_stays_failed() {
    let monitor = Arc::new(SlowPeers { fails: Some(health()), ..SlowPeers::default() });
    let progress = monitored_by(&monitor);
    let pending = pending(&[(&progress, 0)]);
    assert!(pending.wait_verified().is_err());
    drop(monitor);
    assert!(pending.wait_verified().is_err() && !pending.verify_locally());
}

#[test]
fn a_failure_reaches_the_communicators_that_would_send_on_its_output() {
    let (source, safe, exposed) = (progress(), health(), health());
    pending(&[(&source, 0)]).bind(&safe).unwrap();
    pending(&[(&source, 1)]).bind(&exposed).unwrap();
    source.mark_verified(0);
    source.fail_dependents(&source.health.fail(Error::other("broken")));
    assert!(safe.check().is_ok() && exposed.check().is_err());
    assert!(pending(&[(&source, 1)]).bind(&safe).is_err());
}

#[test]
fn operations_are_removed_by_number_or_by_communicator() {
    let (a, b, c) = (progress(), progress(), progress());
    let mut all = pending(&[(&a, 1), (&b, 2), (&c, 3)]);
    all.remove(&pending(&[(&a, 1), (&b, 1)]));
    assert_eq!(numbers(&all), [2, 3]);
    all.forget(&c.health);
    assert_eq!(numbers(&all), [2]);
}
