// Kernels that touch no other rank's memory: the ordered reduction of shards that have arrived, the
// norm on its own, the write that tells the host where a graph is, the wait for a semaphore, and a
// fence.

// The ranks' shards lie `stride` apart in `shards`, except for this rank's, which is `input`.
struct ReduceArguments {
    const u8 *input, *shards;
    u8* output;
    u64 bytes, stride;
    u32 rank, world, op;
};

// Returns the minimum. A NaN wins, and -0 is below +0.
template <class F> DEVICE F ieee_min(F a, F b) {
    return a != a || a < b || (a == b && __double_as_longlong(a) < 0) ? a : b;
}

template <class F> DEVICE F combine(u32 op, F a, F b) {
    return op == OP_PROD ? multiply(a, b)
         : op == OP_MIN  ? ieee_min(a, b)
         : op == OP_MAX  ? -ieee_min(-a, -b)
                         : add(a, b);
}

template <class T> DEVICE void ordered_reduce(const ReduceArguments& f) {
    typedef typename T::Unit Unit;
    const u64 at = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * 16;
    const int left = clamp(f.bytes - at);
    auto shard = [&](u32 rank) {
        return load<Unit>((rank == f.rank ? f.input : f.shards + rank * f.stride) + at, left);
    };
    Elements<T> total = shard(0);
    NO_UNROLL for (u32 rank = 1; rank < f.world; rank++) {
        Elements<T> next = shard(rank);
        UNROLL for (int i = 0; i < total.COUNT; i++) {
            total.at[i] = combine(f.op, total.at[i], next.at[i]);
        }
    }
    if (f.op == OP_AVG) {
        UNROLL for (int i = 0; i < total.COUNT; i++) total.at[i] /= f.world;
    }
    store<Unit>(f.output + at, left, total.narrow());
}

struct RowArguments {
    u8* output;
    u64 bytes;
    NormArguments norm;
};

template <class T> DEVICE void norm(const RowArguments& rows) {
    const u64 row = rows.norm.row_bytes;
    for (u64 start = blockIdx.x * row; start < rows.bytes; start += gridDim.x * row) {
        norm_row<T>(rows.output, start, rows.norm);
    }
}

struct WriteArguments {
    u32 *word, value;
};

extern "C" __global__ void write_word(WriteArguments write) { store_relaxed(write.word, write.value); }

// The GPU's side of `WaitArguments` in semaphores.rs.
struct WaitArguments {
    const u64* semaphore;
    u64 value, released, max_polls;
    u32* op_id_word;
    // If not null, the host's read time. The word at [2] is the kernel's own: the least by which
    // the GPU's clock has been ahead of that time, or 0 at first.
    u32* read_time;
    u64 max_read_age;
};

extern "C" __global__ void wait_for_semaphore(WaitArguments wait) {
    u32 now = milliseconds(), time = 0, changes_needed = 0;
    if (wait.read_time) {
        u32 lead = load_relaxed(wait.read_time + 2);
        time = load_acquire(wait.read_time);
        int age = (int)(now - time - lead);
        // The clocks drift, so a time that seems old proves nothing. The first change may have been
        // on its way since before the process was stopped; the second is new.
        if (lead == 0 || age >= (int)wait.max_read_age) changes_needed = 2;
        else if (age < 0) store_relaxed(wait.read_time + 2, now - time);
    }
    for (;;) {
        u64 semaphore = load_relaxed(wait.semaphore);
        if (semaphore >= wait.released || (semaphore >= wait.value && !changes_needed)) break;
        if (--wait.max_polls == 0) return;
        if (!changes_needed) continue;
        now = milliseconds();
        u32 later = load_acquire(wait.read_time);
        if (later != time && --changes_needed == 0) store_relaxed(wait.read_time + 2, now - later);
        time = later;
    }
    if (wait.op_id_word) store_relaxed(wait.op_id_word, 0);
}

// This kernel runs before and after a call of the library that serves as the inboxes' barrier.
extern "C" __global__ void fence(u32) { fence_system(); }

#define ORDERED_REDUCE(T) \
    extern "C" __global__ void ordered_reduce_##T(ReduceArguments f) { ordered_reduce<T>(f); }
#define NORM(T) \
    extern "C" __global__ void __launch_bounds__(1024, 1) norm_##T(RowArguments rows) { \
        norm<T>(rows); \
    }
ORDERED_REDUCE(f32) ORDERED_REDUCE(f16) ORDERED_REDUCE(bf16) ORDERED_REDUCE(f64)
NORM(f32) NORM(f16) NORM(bf16)
