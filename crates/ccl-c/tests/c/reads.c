// Programs that read their outputs after a failure. Only rank 0 reads without asking the library.
#include "client.h"

// Sums of floats go through ccl's own kernel at the first size, and the vendor's at the second.
enum { SMALL = 1024, LARGE = 200000 };

static ncclComm_t join_on_a_gpu(void) {
    if (runtime == HOST) skip("on the host a call returns its own error");
    CHECK(setenv("CCL_FAILURE_HOLD", "1s", 1) == 0);
    return join();
}

static void await_failure(ncclComm_t comm) {
    while (settled(comm) == ncclSuccess) usleep(1000);
}

// Rank 1 dies once the others have issued the fourth step.
static void decode(int count, bool in_graph) {
    ncclComm_t comm = join_on_a_gpu();
    float *x = floats(rank, count, 0), *sums = floats(POISON, count, 0);
    if (in_graph) begin_capture();
    if (in_graph) OK(ncclAllReduce(x, sums, count, ncclFloat, ncclSum, comm, stream));
    void *graph = in_graph ? end_capture() : NULL;
    for (int step = 0;; step++) {
        if (step == 3 && rank == 1) meet(), die();
        copy_on(stream, x, floats(rank, count, step), count * sizeof(float));
        if (in_graph) launch(graph);
        if (!in_graph) OK(ncclAllReduce(x, sums, count, ncclFloat, ncclSum, comm, stream));
        if (step == 3) break;
        expect_sums(sums, count, step);
    }
    if (rank == 0) expect_to_be_ended("rank 1 died");
    meet();
    if (rank == 0) return expect_sums(sums, count, 3);
    // A rank that asks keeps its stream and its context.
    await_failure(comm);
    if (!in_graph) synchronize(stream);
    OK(ncclCommAbort(comm));
    synchronize(stream);
    if (in_graph) destroy_graph(graph);
}

CASE(a_reader_of_a_small_sum_ends_naming_its_killed_peer, EACH_RANK) { decode(SMALL, false); }
CASE(a_reader_of_a_large_sum_ends_naming_its_killed_peer, EACH_RANK) { decode(LARGE, false); }
CASE(a_reader_of_a_small_graph_ends_naming_its_killed_peer, EACH_RANK) { decode(SMALL, true); }
CASE(a_reader_of_a_large_graph_ends_naming_its_killed_peer, EACH_RANK) { decode(LARGE, true); }

CASE(a_reader_of_a_mismatch_ends_showing_both_calls, EACH_RANK) {
    ncclComm_t comm = join_on_a_gpu();
    int *x = values(rank, SMALL);
    if (rank == 0) {
        expect_to_be_ended("bf16");
        OK(ncclAllReduce(x, x, SMALL, ncclBfloat16, ncclSum, comm, stream));
        meet();
        return synchronize(stream);
    }
    meet();
    REFUSED(ncclAllReduce(x, x, SMALL, ncclFloat16, ncclSum, comm, stream), ncclInvalidUsage, "bf16");
    SAYS(" f16");
    OK(ncclCommAbort(comm));
}
