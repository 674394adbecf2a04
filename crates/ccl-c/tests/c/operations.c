// Collectives, messages, groups and memory.
#include <stdint.h>

#include "client.h"

// In ints. The larger is past the sizes that ccl's own GPU kernels take.
enum { SMALL = 1001, LARGE = 100003 };

int value(int owner, int i) {
    return owner == POISON ? POISON : 1000 * (owner + 1) + i * (owner + 2);
}

int sum(int ranks, int i) { return ranks ? value(ranks - 1, i) + sum(ranks - 1, i) : 0; }

int *values(int owner, int count) {
    int *host = malloc(count * sizeof(int));
    CHECK(host);
    for (int i = 0; i < count; i++) host[i] = value(owner, i);
    int *memory = upload(host, count * sizeof(int));
    free(host);
    return memory;
}

int *poison(int count) { return values(POISON, count); }

void expect_sum(ncclComm_t comm) {
    int me, ranks;
    OK(ncclCommUserRank(comm, &me));
    OK(ncclCommCount(comm, &ranks));
    int *x = values(me, SMALL);
    OK(ncclAllReduce(x, x, SMALL, ncclInt, ncclSum, comm, stream));
    EXPECT(x, SMALL, sum(ranks, i));
}

// Room for every rank's `n` values, which holds only this rank's.
static int *own_part(int n) {
    int *all = poison(world * n);
    copy_on(stream, all + rank * n, values(rank, n), n * sizeof(int));
    return all;
}

static void every_collective(ncclComm_t comm, int n, bool in_place) {
    int root = world - 1, all = world * n, *x, *y;
    bool is_root = rank == root;

    x = values(rank, n), y = in_place ? x : poison(n);
    OK(ncclAllReduce(x, y, n, ncclInt, ncclSum, comm, stream));
    EXPECT(y, n, sum(world, i));

    // What only the root uses may be null elsewhere.
    x = values(rank, n), y = in_place ? x : is_root ? poison(n) : NULL;
    OK(ncclReduce(x, y, n, ncclInt, ncclSum, root, comm, stream));
    EXPECT(is_root ? y : x, n, is_root ? sum(world, i) : value(rank, i));

    x = in_place || is_root ? values(rank, n) : NULL, y = in_place ? x : poison(n);
    OK(ncclBroadcast(x, y, n, ncclInt, root, comm, stream));
    EXPECT(y, n, value(root, i));

    x = values(rank, n);
    OK(ncclBcast(x, n, ncclInt, 0, comm, stream));
    EXPECT(x, n, value(0, i));

    y = in_place ? own_part(n) : poison(all), x = in_place ? y + rank * n : values(rank, n);
    OK(ncclAllGather(x, y, n, ncclInt, comm, stream));
    EXPECT(y, all, value(i / n, i % n));

    x = values(rank, all), y = in_place ? x + rank * n : poison(n);
    OK(ncclReduceScatter(x, y, n, ncclInt, ncclSum, comm, stream));
    EXPECT(y, n, sum(world, rank * n + i));

    x = values(rank, all), y = in_place ? x : poison(all);
    OK(ncclAlltoAll(x, y, n, ncclInt, comm, stream));
    EXPECT(y, all, value(i / n, rank * n + i % n));

    y = in_place ? own_part(n) : is_root ? poison(all) : NULL;
    x = in_place ? y + rank * n : values(rank, n);
    OK(ncclGather(x, y, n, ncclInt, root, comm, stream));
    if (is_root) EXPECT(y, all, value(i / n, i % n));

    x = in_place || is_root ? values(rank, all) : NULL, y = in_place ? x + rank * n : poison(n);
    OK(ncclScatter(x, y, n, ncclInt, root, comm, stream));
    EXPECT(y, n, value(root, rank * n + i));
}

CASE(every_collective_works_apart_and_in_place, EACH_RANK) {
    ncclComm_t comm = join();
    for (int in_place = 0; in_place < 2; in_place++) {
        every_collective(comm, SMALL, in_place);
        every_collective(comm, LARGE, in_place);
    }
    OK(ncclAllReduce(NULL, NULL, 0, ncclInt, ncclSum, comm, stream));
    OK(ncclCommDestroy(comm));
}

static const size_t SIZES[ncclNumTypes] = {
    [ncclInt8] = 1,    [ncclUint8] = 1,    [ncclInt32] = 4,      [ncclUint32] = 4,
    [ncclInt64] = 8,   [ncclUint64] = 8,   [ncclFloat16] = 2,    [ncclFloat32] = 4,
    [ncclFloat64] = 8, [ncclBfloat16] = 2, [ncclFloat8e4m3] = 1, [ncclFloat8e5m2] = 1,
};

// The bits of a small, non-zero `number`, of which a little-endian element is the first bytes.
static uint64_t bits(ncclDataType_t type, int number) {
    union {
        float number;
        uint32_t bits;
    } f32 = {number};
    union {
        double number;
        uint64_t bits;
    } f64 = {number};
    switch (type) {
        case ncclFloat16:
            return (f32.bits >> 16 & 0x8000) | (((f32.bits & INT32_MAX) >> 13) - (112 << 10));
        case ncclBfloat16:
            return f32.bits >> 16;
        case ncclFloat32:
            return f32.bits;
        case ncclFloat64:
            return f64.bits;
        default:
            return (int64_t)number;
    }
}

CASE(every_type_and_operator_means_what_the_header_says, EACH_RANK) {
    // They tell signed from unsigned, and have a sum and a product that every type holds.
    const int numbers[MAX_RANKS] = {-7, 2, 3, 1};
    ncclComm_t comm = join();
    for (ncclDataType_t type = 0; type < ncclNumTypes; type++) {
        bool is_unsigned = type == ncclUint8 || type == ncclUint32 || type == ncclUint64;
        int wanted[ncclNumOps] = {[ncclProd] = 1};
        for (int other = 0; other < world; other++) {
            wanted[ncclSum] += numbers[other], wanted[ncclProd] *= numbers[other];
        }
        wanted[ncclMax] = is_unsigned ? -7 : world > 2 ? 3 : 2;
        wanted[ncclMin] = !is_unsigned ? -7 : world > 3 ? 1 : 2;
        uint64_t mine = bits(type, numbers[rank]);
        void *x = upload(&mine, sizeof mine), *y = poison(2 * MAX_RANKS);
        for (ncclRedOp_t op = 0; op < ncclAvg && type < ncclFloat8e4m3; op++) {
            OK(ncclAllReduce(x, y, 1, type, op, comm, stream));
            uint64_t result = bits(type, wanted[op]);
            CHECK(!memcmp(download(y, SIZES[type]), &result, SIZES[type]));
        }
        OK(ncclAllGather(x, y, 1, type, comm, stream));
        char *all = download(y, world * SIZES[type]);
        for (int other = 0; other < world; other++) {
            uint64_t theirs = bits(type, numbers[other]);
            CHECK(!memcmp(all + other * SIZES[type], &theirs, SIZES[type]));
        }
    }
    int *x = values(rank, SMALL);
    OK(ncclAllReduce(x, x, SMALL, ncclInt, ncclAvg, comm, stream));
    EXPECT(x, SMALL, sum(world, i) / world);
    OK(ncclCommDestroy(comm));
}

CASE(a_group_sends_round_a_ring_beside_a_collective, EACH_RANK) {
    ncclComm_t comm = join();
    int next = (rank + 1) % world, previous = (rank + world - 1) % world;
    int *x = values(rank, LARGE), *y = poison(LARGE), *own = poison(SMALL), *z = poison(SMALL);
    OK(ncclGroupStart());
    OK(ncclSend(x, LARGE, ncclInt, next, comm, stream));
    OK(ncclGroupStart());
    OK(ncclSend(x, SMALL, ncclInt, rank, comm, stream));
    OK(ncclAllReduce(x, z, SMALL, ncclInt, ncclSum, comm, stream));
    OK(ncclGroupEnd());
    EXPECT(z, SMALL, POISON);
    OK(ncclRecv(y, LARGE, ncclInt, previous, comm, stream));
    OK(ncclRecv(own, SMALL, ncclInt, rank, comm, stream));
    OK(ncclGroupEnd());
    EXPECT(y, LARGE, value(previous, i));
    EXPECT(own, SMALL, value(rank, i));
    EXPECT(z, SMALL, sum(world, i));

    // As nccl-tests do, without looking at the values.
    OK(ncclGroupStart());
    OK(ncclSend(y, LARGE, ncclInt, next, comm, stream));
    OK(ncclRecv(y, LARGE, ncclInt, previous, comm, stream));
    OK(ncclGroupEnd());

    if (rank == 0) OK(ncclSend(x, SMALL, ncclInt, 1, comm, stream));
    if (rank == 1) OK(ncclRecv(z, SMALL, ncclInt, 0, comm, stream));
    if (rank == 1) EXPECT(z, SMALL, value(0, i));
    OK(ncclCommDestroy(comm));
}

// `comms[r]` is on device `devices[r]`, and is rank `r`.
static void drive(ncclComm_t *comms, const int *devices) {
    int *x[MAX_RANKS], *y[MAX_RANKS], *z[MAX_RANKS], *all[MAX_RANKS], answer;
    cudaStream_t streams[MAX_RANKS];
    for (int r = 0; r < world; r++) {
        use_device(devices[r]);
        x[r] = values(r, LARGE), y[r] = poison(LARGE), z[r] = poison(LARGE), streams[r] = stream;
        all[r] = poison(world * 8);
        OK(ncclCommUserRank(comms[r], &answer));
        CHECK(answer == r);
        OK(ncclCommCuDevice(comms[r], &answer));
        CHECK(answer == devices[r]);
    }
    int before = current_device();
    OK(ncclGroupStart());
    for (int r = 0; r < world; r++) {
        // On GPUs this goes through ccl's own kernel, between the vendor's calls.
        OK(ncclAllGather(x[r], all[r], 8, ncclInt, comms[r], streams[r]));
        OK(ncclAllReduce(x[r], y[r], LARGE, ncclInt, ncclSum, comms[r], streams[r]));
        OK(ncclSend(x[r], LARGE, ncclInt, (r + 1) % world, comms[r], streams[r]));
        OK(ncclRecv(z[r], LARGE, ncclInt, (r + world - 1) % world, comms[r], streams[r]));
    }
    OK(ncclGroupEnd());
    CHECK(current_device() == before);
    for (int r = 0; r < world; r++) {
        synchronize(streams[r]);
        use_device(devices[r]);
        EXPECT(all[r], world * 8, value(i / 8, i % 8));
        EXPECT(y[r], LARGE, sum(world, i));
        EXPECT(z[r], LARGE, value((r + world - 1) % world, i));
    }
}

CASE(one_thread_drives_several_communicators, ONE_PROCESS) {
    if (device_count() < world) skip("it needs a GPU for each rank");
    ncclComm_t comms[MAX_RANKS], parts[MAX_RANKS];
    int forwards[MAX_RANKS], backwards[MAX_RANKS];
    for (int r = 0; r < world; r++) forwards[r] = r, backwards[r] = world - 1 - r;

    OK(ncclCommInitAll(comms, world, NULL));
    drive(comms, forwards);
    OK(ncclGroupStart());
    for (int r = 0; r < world; r++) OK(ncclCommSplit(comms[r], 0, -r, &parts[backwards[r]], NULL));
    OK(ncclGroupEnd());
    for (int r = 0; r < world; r++) OK(ncclCommDestroy(comms[r]));
    drive(parts, backwards);
    OK(ncclGroupStart());
    for (int r = 0; r < world; r++) OK(ncclCommFinalize(parts[r]));
    for (int r = 0; r < world; r++) OK(ncclCommDestroy(parts[r]));
    OK(ncclGroupEnd());

    OK(ncclCommInitAll(comms, world, backwards));
    drive(comms, backwards);
    for (int r = 0; r < world; r++) OK(ncclCommDestroy(comms[r]));

    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    for (int r = 0; r < world; r++) {
        backwards[r] = use_device(backwards[r]);
        OK(ncclCommInitRank(&comms[r], world, id, r));
    }
    OK(ncclGroupEnd());
    drive(comms, backwards);
    for (int r = 0; r < world; r++) OK(ncclCommDestroy(comms[r]));
}

CASE(pinned_and_managed_memory_serve_as_buffers, EACH_RANK) {
    if (runtime != CUDA) skip("it needs an NVIDIA GPU");
    ncclComm_t comm = join();
    float *x = pinned(LARGE * sizeof(float)), *y = managed(LARGE * sizeof(float));
    for (int i = 0; i < LARGE; i++) x[i] = value(rank, i);
    for (int n = SMALL; n <= LARGE; n += LARGE - SMALL) {
        OK(ncclAllReduce(x, y, n, ncclFloat, ncclSum, comm, stream));
        synchronize(stream);
        for (int i = 0; i < n; i++) CHECK(y[i] == sum(world, i));
    }
    OK(ncclCommDestroy(comm));
}
