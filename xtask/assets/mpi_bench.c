// Checks and times one MPI collective on f32, with the method and the sizes of `ccl bench`.
// usage: mpirun -n RANKS mpi_bench COLLECTIVE SECONDS BYTES...
#define _GNU_SOURCE
#include <mpi.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum collective {
    ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, BROADCAST, REDUCE, ALL_TO_ALL, SCATTER, GATHER,
    SEND_RECV, BARRIER, COLLECTIVES
};
static const char *const NAMES[COLLECTIVES] = {
    "all-reduce", "all-gather", "reduce-scatter", "broadcast", "reduce", "all-to-all", "scatter",
    "gather", "send-recv", "barrier",
};
enum { MIN_SAMPLES = 5, MAX_SAMPLES = 1 << 20, PAGE = 4096 };

// One size of the collective. In place, `output` is `input`.
struct trial {
    enum collective collective;
    int len;  // of the larger buffer
    float *input, *output;
};

static int rank, ranks;

static void fail(const char *why) {
    fprintf(stderr, "mpi_bench: %s\n", why);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void call(const struct trial *t, int root) {
    const MPI_Comm world = MPI_COMM_WORLD;
    const MPI_Datatype f32 = MPI_FLOAT;
    float *in = t->input, *out = t->output;
    int len = t->len, part = len / ranks;
    switch (t->collective) {
    case ALL_REDUCE: MPI_Allreduce(MPI_IN_PLACE, out, len, f32, MPI_SUM, world); break;
    case ALL_GATHER: MPI_Allgather(in, part, f32, out, part, f32, world); break;
    case REDUCE_SCATTER: MPI_Reduce_scatter_block(in, out, part, f32, MPI_SUM, world); break;
    case BROADCAST: MPI_Bcast(out, len, f32, root, world); break;
    case REDUCE:
        if (rank == root) MPI_Reduce(MPI_IN_PLACE, out, len, f32, MPI_SUM, root, world);
        else MPI_Reduce(in, NULL, len, f32, MPI_SUM, root, world);
        break;
    case ALL_TO_ALL: MPI_Alltoall(in, part, f32, out, part, f32, world); break;
    case SCATTER: MPI_Scatter(in, part, f32, out, part, f32, root, world); break;
    case GATHER: MPI_Gather(in, part, f32, out, part, f32, root, world); break;
    case SEND_RECV:
        MPI_Sendrecv(in, len, f32, (rank + 1) % ranks, 0, out, len, f32, (rank + ranks - 1) % ranks,
                     0, world, MPI_STATUS_IGNORE);
        break;
    default: MPI_Barrier(world);
    }
}

// Small integers, so that a sum is exact in any order.
static float value(int of_rank, int i) { return i % 4093 + 7 * of_rank + 1; }
static float total(int i) { return value(0, i) * ranks + 7 * (ranks * (ranks - 1) / 2); }

// Runs the call with root 0, and counts the wrong elements on all ranks.
static long check(const struct trial *t) {
    enum collective collective = t->collective;
    int len = t->len, part = len / ranks, own = rank * part;
    for (int i = 0; i < len; i++) t->output[i] = -1, t->input[i] = value(rank, i);
    call(t, 0);
    if (collective == REDUCE_SCATTER || collective == SCATTER) len = part;
    if ((collective == REDUCE || collective == GATHER) && rank != 0) len = 0;
    long wrong = 0;
    for (int i = 0; i < len; i++) {
        float expected;
        switch (collective) {
        case ALL_REDUCE: case REDUCE: expected = total(i); break;
        case ALL_GATHER: case GATHER: expected = value(i / part, i % part); break;
        case REDUCE_SCATTER: expected = total(own + i); break;
        case BROADCAST: expected = value(0, i); break;
        case ALL_TO_ALL: expected = value(i / part, own + i % part); break;
        case SCATTER: expected = value(0, own + i); break;
        default: expected = value((rank + ranks - 1) % ranks, i);
        }
        wrong += t->output[i] != expected;
    }
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    return wrong;
}

// The mean seconds of back-to-back calls, on the slowest rank.
static double sample(const struct trial *t, int calls) {
    static int root;
    MPI_Barrier(MPI_COMM_WORLD);
    double start = MPI_Wtime();
    for (int i = 0; i < calls; i++) {
        call(t, root);
        root = root + 1 == ranks ? 0 : root + 1;
    }
    double seconds = (MPI_Wtime() - start) / calls;
    MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
    return seconds;
}

static int ascending(const void *a, const void *b) {
    double x = *(const double *)a, y = *(const double *)b;
    return (x > y) - (x < y);
}

static double median_seconds(const struct trial *t, double budget) {
    static double samples[MAX_SAMPLES];
    // In place, results become inputs, and only zeros stay finite.
    if (t->collective == ALL_REDUCE || t->collective == REDUCE) {
        memset(t->input, 0, t->len * sizeof(float));
    }
    double first = sample(t, 2), second = sample(t, 2), estimate = first < second ? first : second;
    int calls = estimate < 20e-6 ? 100 : estimate < 200e-6 ? 10 : 1, count = 0;
    for (double spent = 0; count < MIN_SAMPLES || (spent < budget && count < MAX_SAMPLES);) {
        samples[count] = sample(t, calls);
        spent += samples[count++] * calls;
    }
    qsort(samples, count, sizeof *samples, ascending);
    return samples[count / 2];
}

// Keeps this rank on one of the allowed cores, dealt out in turn.
static void pin(void) {
    cpu_set_t cores;
    if (sched_getaffinity(0, sizeof cores, &cores)) fail("cannot read the allowed cores");
    int core = 0;
    for (int skip = rank % CPU_COUNT(&cores); !CPU_ISSET(core, &cores) || skip--;) core++;
    CPU_ZERO(&cores);
    CPU_SET(core, &cores);
    if (sched_setaffinity(0, sizeof cores, &cores)) fail("cannot pin a rank to a core");
}

static float *allocate(size_t bytes) {
    float *memory = aligned_alloc(PAGE, (bytes / PAGE + 1) * PAGE);
    if (!memory) fail("out of memory");
    return memory;
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc < 4) fail("usage: mpi_bench COLLECTIVE SECONDS BYTES...");
    enum collective collective = 0;
    while (collective < COLLECTIVES && strcmp(NAMES[collective], argv[1])) collective++;
    if (collective == COLLECTIVES) fail("unknown collective");
    int in_place = collective == ALL_REDUCE || collective == REDUCE || collective == BROADCAST;
    pin();
    for (int arg = 3; arg < argc; arg++) {
        size_t bytes = strtoull(argv[arg], NULL, 10);
        if (bytes >> 33) fail("sizes must be under 8 GiB");
        struct trial t = {collective, bytes / sizeof(float), allocate(bytes), NULL};
        t.output = in_place ? t.input : allocate(bytes);
        long wrong = check(&t);
        double seconds = median_seconds(&t, atof(argv[2]));
        if (rank == 0) {
            printf("{\"collective\":\"%s\",\"bytes\":%zu,\"time_us\":%.4f,\"wrong\":%ld}\n", argv[1],
                   bytes, seconds * 1e6, wrong);
            fflush(stdout);
        }
        if (!in_place) free(t.output);
        free(t.input);
    }
    MPI_Finalize();
}
