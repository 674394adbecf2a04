// Calls on the program's own streams, and in its own graphs.
#include <semaphore.h>

#include "client.h"

// Sums of floats go through ccl's own kernel at the first size, and the vendor's at the second.
static const int COUNTS[] = {1024, 200000};

static sem_t gate;

static void wait_at_gate(void *unused) {
    (void)unused;
    while (sem_wait(&gate) != 0) {
    }
}

float *floats(int owner, int count, int offset) {
    float *host = malloc(count * sizeof(float));
    CHECK(host);
    for (int i = 0; i < count; i++) host[i] = value(owner, i) + offset;
    float *memory = upload(host, count * sizeof(float));
    free(host);
    return memory;
}

void expect_sums(const float *memory, int count, int offset) {
    float *got = download(memory, count * sizeof(float));
    for (int i = 0; i < count; i++) CHECK(got[i] == sum(world, i) + world * offset);
    free(got);
}

// The stream is held up until the call has returned, and only then gets the call's input.
static void sum_in_order(ncclComm_t comm, cudaStream_t on, int count) {
    float *input = floats(rank, count, 0), *x = floats(POISON, count, 0);
    float *output = floats(POISON, count, 0);
    call_on(on, wait_at_gate);
    copy_on(on, x, input, count * sizeof(float));
    OK(ncclAllReduce(x, x, count, ncclFloat, ncclSum, comm, on));
    copy_on(on, output, x, count * sizeof(float));
    // Time for a sum on any other stream to run too early.
    meet();
    usleep(30000);
    sem_post(&gate);
    synchronize(on);
    expect_sums(output, count, 0);
}

// A kernel's first launch may wait for the whole device.
static void warm_up(ncclComm_t comm, int count) {
    float *x = floats(rank, count, 0);
    OK(ncclAllReduce(x, x, count, ncclFloat, ncclSum, comm, stream));
    expect_sums(x, count, 0);
}

CASE(a_collective_is_ordered_on_the_stream_that_it_is_given, EACH_RANK) {
    if (runtime == HOST) skip("the host has no streams");
    ncclComm_t comm = join();
    sem_init(&gate, 0, 0);
    cudaStream_t streams[] = {NULL, cudaStreamLegacy, cudaStreamPerThread, new_stream()};
    for (int size = 0; size < 2; size++) {
        warm_up(comm, COUNTS[size]);
        for (int s = 0; s < 4; s++) sum_in_order(comm, streams[s], COUNTS[size]);
    }
    destroy_stream(streams[3]);
    expect_sum(comm);
    destroy_stream(stream);
    OK(ncclCommDestroy(comm));
}

CASE(calls_are_captured_in_a_graph, EACH_RANK) {
    if (runtime == HOST) skip("the host has no graphs");
    ncclComm_t comm = join();
    int most = COUNTS[1], previous = (rank + world - 1) % world;
    float *x = floats(POISON, most, 0), *sums[2];
    int *mine = values(rank, 100), *theirs = poison(100);
    for (int size = 0; size < 2; size++) sums[size] = floats(POISON, COUNTS[size], 0);

    begin_capture();
    for (int size = 0; size < 2; size++) {
        OK(ncclAllReduce(x, sums[size], COUNTS[size], ncclFloat, ncclSum, comm, stream));
    }
    OK(ncclGroupStart());
    OK(ncclSend(mine, 100, ncclInt, (rank + 1) % world, comm, stream));
    OK(ncclRecv(theirs, 100, ncclInt, previous, comm, stream));
    OK(ncclGroupEnd());
    void *graph = end_capture();
    EXPECT(theirs, 100, POISON);

    for (int round = 0; round < 3; round++) {
        copy_on(stream, x, floats(rank, most, round), most * sizeof(float));
        launch(graph);
        for (int size = 0; size < 2; size++) expect_sums(sums[size], COUNTS[size], round);
        EXPECT(theirs, 100, value(previous, i));
        expect_sum(comm);
    }
    destroy_graph(graph);
    OK(ncclCommDestroy(comm));
}

static void pause_briefly(void *unused) {
    (void)unused;
    usleep(30000);
}

static void add_up(ncclComm_t comm, const float *x, float *sums, cudaStream_t on) {
    OK(ncclAllReduce(x, sums, COUNTS[0], ncclFloat, ncclSum, comm, on));
}

CASE(calls_on_streams_that_are_forked_in_a_graph_keep_apart, EACH_RANK) {
    if (runtime == HOST) skip("the host has no graphs");
    ncclComm_t comm = join();
    int count = COUNTS[0];
    float *x[2] = {floats(rank, count, 0), floats(rank, count, 500)};
    float *sums[2] = {floats(POISON, count, 0), floats(POISON, count, 0)};
    cudaStream_t side = new_stream();
    begin_capture();
    wait_for(side, stream);
    add_up(comm, x[0], sums[0], stream);
    add_up(comm, x[1], sums[1], side);
    wait_for(stream, side);
    void *graph = end_capture();
    for (int round = 0; round < 20; round++) {
        launch(graph);
        for (int nth = 0; nth < 2; nth++) expect_sums(sums[nth], count, 500 * nth);
    }
    destroy_graph(graph);
    OK(ncclCommDestroy(comm));
}

// Each graph sums, and swaps in place an even number of times. Ranks hold back different streams, so
// that they would run the two in opposite orders if nothing kept that of the launches.
CASE(graphs_and_calls_on_two_streams_keep_their_order, EACH_RANK) {
    if (runtime == HOST) skip("the host has no graphs");
    ncclComm_t comm = join();
    int count = COUNTS[0], *swapped[2] = {values(rank, world * count), values(rank + 5, world * count)};
    float *x[2] = {floats(rank, count, 0), floats(rank, count, 500)};
    float *sums[2] = {floats(POISON, count, 0), floats(POISON, count, 0)};
    cudaStream_t streams[] = {stream, new_stream()};
    void *graphs[2];
    for (int nth = 0; nth < 2; nth++) {
        begin_capture();
        add_up(comm, x[nth], sums[nth], stream);
        OK(ncclAlltoAll(swapped[nth], swapped[nth], count, ncclInt, comm, stream));
        graphs[nth] = end_capture();
    }
    for (int round = 0; round < 4; round++) {
        call_on(streams[rank % 2], pause_briefly);
        stream = streams[0];
        launch(graphs[0]);
        stream = streams[1];
        if (round < 2) launch(graphs[1]);
        if (round >= 2) add_up(comm, x[1], sums[1], stream);
        if (round >= 2) OK(ncclAlltoAll(swapped[1], swapped[1], count, ncclInt, comm, stream));
        synchronize(streams[0]);
        for (int nth = 0; nth < 2; nth++) expect_sums(sums[nth], count, 500 * nth);
    }
    for (int nth = 0; nth < 2; nth++) {
        EXPECT(swapped[nth], world * count, value(rank + 5 * nth, i));
        destroy_graph(graphs[nth]);
    }
    OK(ncclCommDestroy(comm));
}
