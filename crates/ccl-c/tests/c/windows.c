// Memory from ncclMemAlloc, and registered buffers and windows.
#include <stdint.h>

#include "client.h"

// In ints. It is past the sizes that ccl's own GPU kernels take, and is no whole number of pages.
enum { COUNT = 100003, BYTES = COUNT * sizeof(int) };

ncclResult_t ncclWinGetUserPtr(ncclComm_t, ncclWindow_t, void **);

CASE(allocated_memory_can_be_registered_and_used, EACH_RANK) {
    ncclComm_t comm = join();
    void *x, *start, *handle = NULL;
    ncclWindow_t window = NULL;
    OK(ncclMemAlloc(&x, BYTES));
    CHECK((uintptr_t)x % NCCL_WIN_REQUIRED_ALIGNMENT == 0);
    OK(ncclCommRegister(comm, x, BYTES, &handle));
    OK(ncclCommWindowRegister(comm, x, BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    CHECK(handle && window);
    expect_registrations(2);
    OK(ncclWinGetUserPtr(comm, window, &start));
    CHECK(start == x);
    copy_on(stream, x, values(rank, COUNT), BYTES);
    OK(ncclAllReduce(x, x, COUNT, ncclInt, ncclSum, comm, stream));
    EXPECT(x, COUNT, sum(world, i));
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommDeregister(comm, handle));
    expect_registrations(0);
    REFUSED(ncclCommDeregister(comm, handle), ncclInvalidArgument, "not registered");
    OK(ncclMemFree(x));
    REFUSED(ncclMemFree(x), ncclInvalidArgument, "was freed");
    OK(ncclMemFree(NULL));
    OK(ncclCommDestroy(comm));
}

// NVIDIA's benchmarks allocate and register in one group, and may leave the rest to the destroy.
CASE(windows_can_be_registered_in_a_group, EACH_RANK) {
    ncclComm_t comm = join();
    void *memory[2];
    ncclWindow_t windows[2];
    OK(ncclGroupStart());
    for (int n = 0; n < 2; n++) {
        OK(ncclMemAlloc(&memory[n], BYTES));
        OK(ncclCommWindowRegister(comm, memory[n], BYTES, &windows[n], NCCL_WIN_COLL_SYMMETRIC));
    }
    OK(ncclGroupEnd());
    expect_registrations(2);
    copy_on(stream, memory[0], values(rank, COUNT), BYTES);
    OK(ncclAllReduce(memory[0], memory[1], COUNT, ncclInt, ncclSum, comm, stream));
    EXPECT(memory[1], COUNT, sum(world, i));
    OK(ncclCommDestroy(comm));
    expect_registrations(0);
    for (int n = 0; n < 2; n++) OK(ncclMemFree(memory[n]));
}

CASE(calls_at_different_offsets_of_a_window_are_right_or_a_mismatch, EACH_RANK) {
    ncclComm_t comm = join();
    int *all;
    ncclWindow_t window;
    OK(ncclMemAlloc((void **)&all, world * BYTES));
    int *x = all + rank * COUNT;

    // Once the window is gone, the offsets no longer matter.
    OK(ncclCommWindowRegister(comm, all, world * BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    OK(ncclCommWindowDeregister(comm, window));
    copy_on(stream, x, values(rank, COUNT), BYTES);
    OK(ncclAllReduce(x, x, COUNT, ncclInt, ncclSum, comm, stream));
    EXPECT(x, COUNT, sum(world, i));

    OK(ncclCommWindowRegister(comm, all, world * BYTES, &window, NCCL_WIN_COLL_SYMMETRIC));
    copy_on(stream, x, values(rank, COUNT), BYTES);
    synchronize(stream);
    meet();
    ncclResult_t status = ncclAllReduce(x, x, COUNT, ncclInt, ncclSum, comm, stream);
    if (status == ncclSuccess) status = ncclCommFinalize(comm);
    if (status == ncclSuccess) {
        EXPECT(x, COUNT, sum(world, i));
    } else {
        REFUSED(status, ncclInvalidUsage, "of window 1");
    }
    // PyTorch deregisters before it aborts.
    OK(ncclCommWindowDeregister(comm, window));
    OK(ncclCommAbort(comm));
}
