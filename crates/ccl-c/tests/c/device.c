// Memory, streams and graphs. The GPU's runtime is loaded by name, so that none is linked.
#include <dlfcn.h>

#include "client.h"

enum runtime runtime;
_Thread_local cudaStream_t stream;

// Calls the HIP or the CUDA function, whose arguments are all pointers or integers. Where only one
// runtime gets here, the other's name is left out.
#define CALL(hip, cuda, ...) CHECK(function(runtime == HIP ? #hip : #cuda)(__VA_ARGS__) == 0)

static int (*function(const char *name))() {
    static void *library;
    if (!library) {
        const char *hip = getenv("CCL_HIP_LIBRARY");
        library = dlopen(runtime == CUDA ? "libcuda.so.1"
                         : hip           ? hip
                                         : "libamdhip64.so",
                         RTLD_LAZY);
        CHECK(library);
        if (runtime == CUDA) CALL(, cuInit, 0);
    }
    void *found = dlsym(library, name);
    CHECK(found);
    return (int (*)())found;
}

// The host goes by any number.
int device_count(void) {
    int count = MAX_RANKS;
    if (runtime != HOST) CALL(hipGetDeviceCount, cuDeviceGetCount, &count);
    return count;
}

// Selects a device, going round if there are too few, and makes a stream on it.
int use_device(int index) {
    if (runtime == HOST) return 0;
    int ordinal = index % device_count();
    if (runtime == HIP) {
        CALL(hipSetDevice, , ordinal);
    } else {
        void *context;
        CALL(, cuDevicePrimaryCtxRetain, &context, ordinal);
        CALL(, cuCtxSetCurrent, context);
    }
    stream = new_stream();
    return ordinal;
}

int current_device(void) {
    int ordinal = 0;
    if (runtime != HOST) CALL(hipGetDevice, cuCtxGetDevice, &ordinal);
    return ordinal;
}

cudaStream_t new_stream(void) {
    cudaStream_t made;
    CALL(hipStreamCreateWithPriority, cuStreamCreateWithPriority, &made, cudaStreamNonBlocking, 0);
    return made;
}

void destroy_stream(cudaStream_t on) { CALL(hipStreamDestroy, cuStreamDestroy_v2, on); }

void synchronize(cudaStream_t on) {
    if (runtime != HOST) CALL(hipStreamSynchronize, cuStreamSynchronize, on);
}

void wait_for(cudaStream_t waiter, cudaStream_t other) {
    void *event;
    CALL(hipEventCreateWithFlags, cuEventCreate, &event, cudaEventDisableTiming);
    CALL(hipEventRecord, cuEventRecord, event, other);
    CALL(hipStreamWaitEvent, cuStreamWaitEvent, waiter, event, 0);
}

void call_on(cudaStream_t on, void (*work)(void *)) {
    CALL(hipLaunchHostFunc, cuLaunchHostFunc, on, work, NULL);
}

void copy_on(cudaStream_t on, void *to, const void *from, size_t bytes) {
    if (runtime == HOST) memcpy(to, from, bytes);
    if (runtime == HIP) CALL(hipMemcpyAsync, , to, from, bytes, cudaMemcpyDefault, on);
    if (runtime == CUDA) CALL(, cuMemcpyAsync, to, from, bytes, on);
}

// The memory stays until the process ends.
void *upload(const void *from, size_t bytes) {
    void *memory;
    if (runtime == HOST) {
        CHECK(memory = malloc(bytes));
    } else {
        CALL(hipMalloc, cuMemAlloc_v2, &memory, bytes);
    }
    copy_on(stream, memory, from, bytes);
    synchronize(stream);
    return memory;
}

void *download(const void *from, size_t bytes) {
    void *copy = malloc(bytes);
    CHECK(copy);
    copy_on(stream, copy, from, bytes);
    synchronize(stream);
    return copy;
}

void *pinned(size_t bytes) {
    void *memory;
    CALL(, cuMemHostAlloc, &memory, bytes, cudaHostAllocMapped);
    return memory;
}

void *managed(size_t bytes) {
    void *memory;
    CALL(, cuMemAllocManaged, &memory, bytes, cudaMemAttachGlobal);
    return memory;
}

// In the strictest mode, where an unsafe call on any thread ruins the capture.
void begin_capture(void) {
    CALL(hipStreamBeginCapture, cuStreamBeginCapture_v2, stream, cudaStreamCaptureModeGlobal);
}

void *end_capture(void) {
    void *captured, *graph;
    CALL(hipStreamEndCapture, cuStreamEndCapture, stream, &captured);
    CALL(hipGraphInstantiateWithFlags, cuGraphInstantiateWithFlags, &graph, captured, 0ULL);
    CALL(hipGraphDestroy, cuGraphDestroy, captured);
    return graph;
}

void launch(void *graph) { CALL(hipGraphLaunch, cuGraphLaunch, graph, stream); }

void destroy_graph(void *graph) { CALL(hipGraphExecDestroy, cuGraphExecDestroy, graph); }

// Checks how many registrations have reached the vendor's library, if that is the stand-in. It is
// loaded as HIP first, so ccl uses a private copy, whose name is that of a descriptor.
void expect_registrations(int count) {
    if (runtime != HIP || !getenv("STAND_IN_STRICT")) return;
    int found = 0;
    for (int descriptor = 0; descriptor < 256; descriptor++) {
        char name[32], target[256] = {0};
        snprintf(name, sizeof name, "/proc/self/fd/%d", descriptor);
        if (readlink(name, target, sizeof target - 1) < 0 || !strstr(target, "ccl-private")) continue;
        int (*registered)(void) = dlsym(dlopen(name, RTLD_LAZY), "standInRegistrations");
        found += registered();
    }
    CHECK(found == count);
}
