// Exits that leave the library's threads with work to do. The runner checks the exit codes.
#include "client.h"

static ncclComm_t kept;

static void linger(void) {
    usleep(800000);
}

// Joins, in a process that lives on for a while after the vendor's destructors.
static ncclComm_t join_and_exit_slowly(void) {
    if (runtime == HOST) skip("the host has no vendor's library");
    CHECK(setenv("STAND_IN_UNLOAD_MS", "300", 1) == 0 && atexit(linger) == 0);
    ncclComm_t comm = join();
    expect_sum(comm);
    meet();
    return comm;
}

static void queue_sum(ncclComm_t comm) {
    int *x = values(rank, 8);
    OK(ncclAllReduce(x, x, 8, ncclInt, ncclSum, comm, stream));
}

CASE(a_rank_may_exit_as_soon_as_it_hears_of_a_failure, EACH_RANK) {
    ncclComm_t comm = join_and_exit_slowly();
    if (rank != 1) queue_sum(comm);
    meet();
    if (rank == 1) die();
    while (settled(comm) == ncclSuccess) usleep(1000);
    usleep(20000);
}

CASE(a_rank_may_be_exiting_when_a_peer_fails, EACH_RANK) {
    ncclComm_t comm = join_and_exit_slowly();
    if (rank != 1) queue_sum(comm);
    meet();
    if (rank == 1) usleep(100000), die();
}

static void wait_for_stream(void) {
    synchronize(stream);
}

// HIP's own destructor waits for all streams.
CASE(an_exit_ends_a_call_that_no_peer_joins_and_tells_the_peers, EACH_RANK) {
    use_device(rank);
    CHECK(atexit(wait_for_stream) == 0);
    ncclComm_t comm = join_and_exit_slowly();
    if (rank == 0) return queue_sum(comm);
    while (settled(comm) == ncclSuccess) usleep(1000);
    REFUSED(settled(comm), ncclRemoteError, "exited with calls unfinished");
    SAYS("rank 0");
}

static void pause_stream(void *unused) {
    (void)unused;
    usleep(120000);
}

CASE(an_exit_ends_a_graph_that_is_yet_to_reach_its_call, EACH_RANK) {
    use_device(rank);
    CHECK(atexit(wait_for_stream) == 0);
    ncclComm_t comm = join_and_exit_slowly();
    int *x = values(rank, 8);
    begin_capture();
    OK(ncclAllReduce(x, x, 8, ncclInt, ncclSum, comm, stream));
    void *graph = end_capture();
    meet();
    if (rank == 0) call_on(stream, pause_stream), launch(graph);
    destroy_graph(graph);
    while (rank != 0 && settled(comm) == ncclSuccess) usleep(1000);
}

CASE(exits_after_a_finished_call_fail_no_peer, EACH_RANK) {
    ncclComm_t comm = join_and_exit_slowly();
    queue_sum(comm);
    synchronize(stream);
    meet();
    if (rank == 0) usleep(1200000), OK(settled(comm));
    // This one is gone while the others are still exiting.
    if (rank == 2) usleep(200000), die();
}

static void destroy_kept(void) {
    OK(ncclGroupStart());
    OK(ncclCommDestroy(kept));
    OK(ncclGroupEnd());
}

// As the destructor of a static C++ object does.
CASE(a_handler_from_before_the_init_may_destroy_a_communicator, EACH_RANK) {
    use_device(rank);
    CHECK(atexit(destroy_kept) == 0);
    kept = join_and_exit_slowly();
    queue_sum(kept);
    synchronize(stream);
}
