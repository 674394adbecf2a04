//! Tests of how each launcher's variables are read.

use super::*;

const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1";
const SRUN: &str = "SLURM_PROCID=5 SLURM_NTASKS=6 SLURM_LOCALID=2 SLURM_JOB_ID=7";
const AGENT: &str = "RANK=0 WORLD_SIZE=2 MASTER_ADDR=::1 MASTER_PORT=9 TORCHELASTIC_RUN_ID=a \
    TORCHELASTIC_USE_AGENT_STORE=True";

fn with<T>(pairs: &str, read: impl FnOnce(Variables) -> T) -> T {
    let pairs: Vec<_> = pairs.split_whitespace().filter_map(|pair| pair.split_once('=')).collect();
    read(Variables(&|name| pairs.iter().find(|it| it.0 == name).map(|it| it.1.to_owned())))
}

fn placement(
    pairs: &str,
    rank: Option<usize>,
    size: Option<usize>,
) -> (usize, usize, Option<usize>) {
    let placement = with(pairs, |variables| variables.placement(rank, size)).unwrap();
    (placement.rank, placement.world_size, placement.local_rank)
}

fn init_method(pairs: &str) -> String {
    match with(pairs, |variables| variables.init_method(&variables.placement(None, None)?)) {
        Ok(InitMethod::Tcp { address: StoreAddress { host, port }, .. }) => {
            format!("rank 0 at {host} {port}")
        }
        Ok(InitMethod::Agent { addr, run }) => format!("agent at {addr}: {run}"),
        Ok(InitMethod::Run { addr }) => format!("ccl run at {addr}"),
        Ok(InitMethod::Local { job }) => format!("local {job}"),
        Ok(InitMethod::Store(_) | InitMethod::Id(_)) => "alone".to_owned(),
        Err(error) => error.to_string(),
    }
}

#[test]
fn all_fields_come_from_the_innermost_launcher() {
    let hydra = format!("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALRANKID=0 {SRUN}");
    assert_eq!(placement(&format!("RANK=0 WORLD_SIZE=4 {MPIRUN}"), None, None), (0, 4, None));
    assert_eq!(placement(&format!("WORLD_SIZE=4 {MPIRUN} {hydra}"), None, None), (3, 8, Some(1)));
    assert_eq!(placement(&hydra, None, None), (1, 2, Some(0)));
    assert_eq!(placement(&format!("PMI_RANK=5 PMI_SIZE=6 {SRUN}"), None, None), (5, 6, Some(2)));
}

#[test]
fn a_world_of_one_set_by_hand_contradicts_a_launcher_of_several() {
    let step = format!("{SRUN} SLURM_STEP_NUM_TASKS=6");
    for (launcher, size) in [
        (MPIRUN, "OMPI_COMM_WORLD_SIZE=8"),
        ("PMI_RANK=0 PMI_SIZE=2", "PMI_SIZE=2"),
        (&step, "SLURM_STEP_NUM_TASKS=6"),
    ] {
        let pairs = format!("RANK=0 WORLD_SIZE=1 {launcher}");
        let error = init_method(&pairs);
        assert!(error.contains("RANK=0 WORLD_SIZE=1") && error.contains(size), "{error}");
        assert_eq!(placement(&pairs, Some(0), Some(1)), (0, 1, None));
        // Each of the launcher's processes may run torchrun for a job of its own.
        assert_eq!(init_method(&format!("{pairs} TORCHELASTIC_RUN_ID=a")), "alone");
    }
    // A batch script has the size of its allocation, and is one process.
    assert_eq!(init_method(&format!("RANK=0 WORLD_SIZE=1 {SRUN}")), "alone");
    // Slurm's tasks are then the daemons of MPI.
    assert_eq!(
        placement(&format!("PMI_RANK=0 PMI_SIZE=1 MPI_LOCALRANKID=0 {step}"), None, None).1,
        1
    );
}

#[test]
fn an_argument_wins_over_a_variable() {
    assert_eq!(placement("RANK=x WORLD_SIZE=4", Some(1), None), (1, 4, None));
    assert_eq!(placement("RANK=x", Some(1), Some(2)), (1, 2, None));
    assert_eq!(placement(MPIRUN, Some(0), Some(2)), (0, 2, None));
    assert_eq!(placement(MPIRUN, Some(3), Some(8)), (3, 8, Some(1)));
}

#[test]
fn an_error_names_the_variable() {
    for (pairs, words) in [
        ("", "none of RANK, OMPI_COMM_WORLD_RANK, PMI_RANK, SLURM_PROCID is set"),
        (&format!("RANK=0 {MPIRUN}"), "RANK is set, but not WORLD_SIZE"),
        ("RANK=4 WORLD_SIZE=4", "RANK 4 is not one of 4 ranks"),
        ("RANK=0 WORLD_SIZE=0", "WORLD_SIZE: there must be 1 to"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=-1", "LOCAL_RANK is \"-1\""),
        ("RANK=0 WORLD_SIZE=2 MASTER_PORT=65536", "MASTER_PORT is \"65536\""),
        ("RANK=0 WORLD_SIZE=2 MASTER_ADDR=node", "MASTER_PORT is not set"),
        (&format!("{MPIRUN} OMPI_COMM_WORLD_LOCAL_SIZE=4"), "MASTER_ADDR is not set"),
        (&format!("{SRUN} SLURM_NNODES=2 MASTER_PORT=9"), "MASTER_ADDR is not set"),
        (&format!("{SRUN} ENVIRONMENT=BATCH"), "start the program with srun"),
    ] {
        assert!(init_method(pairs).contains(words), "{pairs}: {}", init_method(pairs));
    }
}

#[test]
fn a_job_on_one_host_stays_on_loopback() {
    let named = "RANK=1 WORLD_SIZE=2 MASTER_ADDR=node MASTER_PORT=9";
    assert_eq!(init_method(&format!("{named} LOCAL_WORLD_SIZE=2")), "rank 0 at 127.0.0.1 9");
    assert_eq!(init_method(&format!("{named} LOCAL_WORLD_SIZE=1")), "rank 0 at node 9");
    assert_eq!(init_method("RANK=0 WORLD_SIZE=1"), "alone");
    let steps =
        [0, 1].map(|step| init_method(&format!("{SRUN} SLURM_NNODES=1 SLURM_STEP_ID={step}")));
    assert!(steps[0].starts_with("local") && steps[0] != steps[1], "{steps:?}");
}

#[test]
fn a_launchers_own_store_is_used_under_its_run_id() {
    assert_eq!(init_method(AGENT), "agent at [::1]:9: a");
    assert_eq!(init_method(&format!("{AGENT} CCL_RUN_STORE=a@node:8")), "ccl run at node:8");
    assert_eq!(init_method(&format!("{AGENT} CCL_RUN_STORE=outer@node:8")), init_method(AGENT));
}
