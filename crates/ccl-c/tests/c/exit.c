// Exits that leave the library's threads with work to do. The runner checks that a rank's exit code
// is 0, so a rank that is to end otherwise runs in a child.
#include <glob.h>
#include <pthread.h>
#include <signal.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "client.h"

enum { OWN_FAILURE = 3, UNSEEN_FAILURE = 70 };

static ncclComm_t kept;
// What the last child wrote to stderr.
static char printed[4096];

// Runs `program` in a child, and gives its exit code, or -1 if a signal ended it.
static int exit_code_of(void (*program)(void)) {
    if (runtime == HOST) skip("the host has no vendor's library");
    FILE *log = tmpfile();
    pid_t child = fork();
    CHECK(log && child >= 0);
    if (child == 0) {
        CHECK(prctl(PR_SET_PDEATHSIG, SIGKILL) == 0 && dup2(fileno(log), STDERR_FILENO) >= 0);
        program();
        exit(0);
    }
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    rewind(log);
    printed[fread(printed, 1, sizeof printed - 1, log)] = 0;
    fputs(printed, stderr);
    return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

// A signal ends the process if the exit waits for a call's deadline.
static void exit_promptly(int code) {
    alarm(20);
    exit(code);
}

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

// Rank 1 dies after `death_us`, and the others exit after `exit_us` without a look at their call.
static void lose_a_peer(int death_us, int exit_us) {
    ncclComm_t comm = join_and_exit_slowly();
    if (rank != 1) queue_sum(comm);
    meet();
    if (rank == 1) usleep(death_us), die();
    usleep(exit_us);
    exit_promptly(0);
}

static void expect_unseen_failure(void (*program)(void)) {
    if (rank == 1) program();
    CHECK(exit_code_of(program) == UNSEEN_FAILURE);
    CHECK(strstr(printed, "rank 1 died") && strstr(printed, "is exiting, and has not asked"));
    CHECK(!strstr(printed, ".rs:"));
}

static void lose_a_peer_while_exiting(void) {
    lose_a_peer(800000, 0);
}

CASE(a_call_that_fails_during_the_exit_is_reported, EACH_RANK) {
    expect_unseen_failure(lose_a_peer_while_exiting);
}

static void lose_a_peer_before_exiting(void) {
    lose_a_peer(0, 700000);
}

CASE(a_call_that_failed_unseen_before_the_exit_is_reported, EACH_RANK) {
    expect_unseen_failure(lose_a_peer_before_exiting);
}

static void wait_for_stream(void) {
    synchronize(stream);
}

// HIP's own destructor waits for all streams.
static ncclComm_t join_and_wait_at_exit(void) {
    use_device(rank);
    CHECK(atexit(wait_for_stream) == 0);
    return join_and_exit_slowly();
}

// Rank 0 exits with `code` in `program`, and the others must hear that it left a call unfinished.
static void expect_abandoned_call(void (*program)(void), int code) {
    if (rank == 0) return CHECK(exit_code_of(program) == code);
    program();
    while (settled(kept) == ncclSuccess) usleep(1000);
    REFUSED(settled(kept), ncclRemoteError, "exited with calls unfinished");
    SAYS("rank 0");
}

static void fail_with_a_call_queued(void) {
    kept = join_and_wait_at_exit();
    if (rank == 0) queue_sum(kept), exit_promptly(OWN_FAILURE);
}

CASE(a_failing_exit_ends_a_call_that_no_peer_joins_and_tells_the_peers, EACH_RANK) {
    expect_abandoned_call(fail_with_a_call_queued, OWN_FAILURE);
}

static void pause_stream(void *unused) {
    (void)unused;
    usleep(120000);
}

static void fail_with_a_graph_queued(void) {
    kept = join_and_wait_at_exit();
    int *x = values(rank, 8);
    begin_capture();
    OK(ncclAllReduce(x, x, 8, ncclInt, ncclSum, kept, stream));
    void *graph = end_capture();
    meet();
    if (rank == 0) call_on(stream, pause_stream), launch(graph);
    destroy_graph(graph);
    if (rank == 0) exit(OWN_FAILURE);
}

CASE(a_failing_exit_ends_a_graph_that_is_yet_to_reach_its_call, EACH_RANK) {
    expect_abandoned_call(fail_with_a_graph_queued, OWN_FAILURE);
}

// Queues this rank's end of a message from `sender` to the other of ranks 0 and 1.
static void pass(int *x, int sender) {
    if (rank == sender) OK(ncclSend(x, 8, ncclInt, 1 - rank, kept, stream));
    if (rank == 1 - sender) OK(ncclRecv(x, 8, ncclInt, sender, kept, stream));
}

// Joins, and makes the first message, which blocks until both ranks have.
static void connect_from(int sender) {
    kept = join_and_wait_at_exit();
    pass(values(rank, 8), sender);
    synchronize(stream);
    meet();
}

// Makes the stream's next work three times as late as an exit waits for calls that nobody needs.
static void delay_stream(void) {
    for (int i = 0; i < 13; i++) call_on(stream, pause_stream);
}

static void exit_with_a_receive_queued(void) {
    connect_from(1);
    if (rank == 0) pass(poison(8), 1), exit_promptly(0);
}

CASE(an_exit_ends_a_receive_that_nobody_matches, EACH_RANK) {
    expect_abandoned_call(exit_with_a_receive_queued, 0);
}

static void *readers_stream;

static void *read_and_fail(void *x) {
    stream = readers_stream;
    download(x, 32);
    _exit(OWN_FAILURE);
}

static void exit_beside_a_reader(void) {
    connect_from(1);
    if (rank != 0) return;
    int *x = poison(8);
    pass(x, 1);
    pthread_t thread;
    readers_stream = stream;
    CHECK(pthread_create(&thread, NULL, read_and_fail, x) == 0);
    exit_promptly(0);
}

CASE(an_exit_lets_no_thread_read_an_unfinished_receive, EACH_RANK) {
    expect_abandoned_call(exit_beside_a_reader, 0);
}

// Rank 0 exits normally in `program`. The others outlive it, and have no error.
static void expect_clean_exit(void (*program)(void)) {
    if (rank == 0) CHECK(exit_code_of(program) == 0);
    if (rank != 0) program(), synchronize(stream), OK(settled(kept));
    meet();
}

static void send_late(void) {
    connect_from(0);
    int *x = values(rank, 8);
    if (rank == 0) delay_stream();
    pass(x, 0);
    if (rank == 1) EXPECT(x, 8, value(0, i));
}

CASE(a_send_that_is_queued_at_the_exit_arrives, EACH_RANK) {
    expect_clean_exit(send_late);
}

static void send_late_in_a_graph(void) {
    connect_from(0);
    if (rank > 1) return;
    int *x = values(rank, 8);
    begin_capture();
    pass(x, 0);
    void *graph = end_capture();
    if (rank == 0) delay_stream();
    launch(graph);
    destroy_graph(graph);
    if (rank == 1) EXPECT(x, 8, value(0, i));
}

CASE(a_send_in_a_graph_that_is_queued_at_the_exit_arrives, EACH_RANK) {
    expect_clean_exit(send_late_in_a_graph);
}

static void receive_late(void) {
    connect_from(0);
    int *x = values(rank, 8);
    if (rank == 1) usleep(2000000);
    pass(x, 0);
    if (rank == 1) EXPECT(x, 8, value(0, i));
}

CASE(an_exit_waits_for_the_receiver_of_its_last_send, EACH_RANK) {
    expect_clean_exit(receive_late);
}

static void receive_from_a_late_stream(void) {
    connect_from(1);
    int *x = values(rank, 8);
    if (rank == 1) delay_stream();
    pass(x, 1);
    meet();
}

CASE(an_exit_finishes_a_receive_whose_send_is_queued, EACH_RANK) {
    expect_clean_exit(receive_from_a_late_stream);
}

static void broadcast_late(void) {
    ncclComm_t comm = join();
    int *x = values(rank, 8);
    expect_sum(comm);
    call_on(stream, pause_stream);
    OK(ncclBroadcast(x, x, 8, ncclInt, 0, comm, stream));
}

CASE(an_exit_completes_the_trace, EACH_RANK) {
    char folder[] = "/tmp/ccl-trace-XXXXXX", pattern[64], text[1 << 14] = {0};
    if (runtime == HOST) skip("the host has no streams");
    CHECK(mkdtemp(folder) && setenv("CCL_TRACE", folder, 1) == 0);
    CHECK(exit_code_of(broadcast_late) == 0);
    glob_t files;
    snprintf(pattern, sizeof pattern, "%s/*", folder);
    CHECK(glob(pattern, 0, NULL, &files) == 0);
    FILE *trace = fopen(files.gl_pathv[0], "r");
    CHECK(trace && unlink(files.gl_pathv[0]) == 0 && rmdir(folder) == 0);
    CHECK(fread(text, 1, sizeof text - 1, trace) > 0 && strstr(text, "broadcast"));
}

// Set-up times out while the vendor's library is loading, and the program exits `delay_us` later.
static void give_up_on_set_up(int delay_us) {
    ncclUniqueId id;
    CHECK(setenv("STAND_IN_LOAD_MS", "15000", 1) == 0 && setenv("CCL_TIMEOUT", "200ms", 1) == 0);
    CHECK(setvbuf(stderr, NULL, _IOFBF, BUFSIZ) == 0);
    use_device(0);
    OK(ncclGetUniqueId(&id));
    ncclCommInitRank(&kept, 1, id, 0);
    usleep(delay_us);
    fputs("the last words\n", stderr);
    exit(OWN_FAILURE);
}

static void give_up_at_once(void) {
    give_up_on_set_up(0);
}

static void give_up_later(void) {
    give_up_on_set_up(2000000);
}

CASE(an_exit_during_a_slow_load_keeps_its_code_and_its_output, ONE_PROCESS) {
    CHECK(exit_code_of(give_up_at_once) == OWN_FAILURE && strstr(printed, "the last words"));
    CHECK(exit_code_of(give_up_later) == OWN_FAILURE && strstr(printed, "the last words"));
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
