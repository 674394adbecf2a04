// Kernels that touch no other rank's memory: the ordered fold of shards that have arrived, the
// norm on its own, the write that shows the host where a graph is, the wait for a semaphore, and a
// fence.

// The ranks' shards lie `stride` apart in `shards`, but for this rank's, which is `input`.
struct Fold {
    const u8 *input, *shards;
    u8* output;
    u64 bytes, stride;
    u32 rank, world, op;
};

// A NaN wins, and -0 is below +0.
template <class F> DEVICE F least(F a, F b) {
    return a != a || a < b || (a == b && __double_as_longlong(a) < 0) ? a : b;
}

template <class F> DEVICE F combine(u32 op, F a, F b) {
    return op == OP_PROD ? multiply(a, b)
         : op == OP_MIN  ? least(a, b)
         : op == OP_MAX  ? -least(-a, -b)
                         : add(a, b);
}

template <class T> DEVICE void fold(const Fold& f) {
    typedef typename T::Unit Unit;
    const u64 at = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * 16;
    const int left = clamp(f.bytes - at);
    auto shard = [&](u32 rank) {
        return load<Unit>((rank == f.rank ? f.input : f.shards + rank * f.stride) + at, left);
    };
    Lanes<T> total = shard(0);
    ROLLED for (u32 rank = 1; rank < f.world; rank++) {
        Lanes<T> next = shard(rank);
        UNROLL for (int i = 0; i < total.COUNT; i++) {
            total.at[i] = combine(f.op, total.at[i], next.at[i]);
        }
    }
    if (f.op == OP_AVG) {
        UNROLL for (int i = 0; i < total.COUNT; i++) total.at[i] /= f.world;
    }
    store<Unit>(f.output + at, left, total.narrow());
}

struct Rows {
    u8* output;
    u64 bytes;
    Norm norm;
};

template <class T> DEVICE void norm(const Rows& rows) {
    const u64 row = rows.norm.row_bytes;
    for (u64 start = blockIdx.x * row; start < rows.bytes; start += gridDim.x * row) {
        norm_row<T>(rows.output, start, rows.norm);
    }
}

struct Mark {
    u32 *word, value;
};

extern "C" __global__ void mark(Mark mark) { poke(mark.word, mark.value); }

// `Arguments` of semaphores.rs.
struct Wait {
    const u64* semaphore;
    u64 value, released, looks;
    u32* ticket;
    // If not null, the host's read time. The word at [2] is ours: the least by which our clock has
    // been ahead of that time, or 0 at first.
    u32* read_time;
    u64 max_read_age;
};

extern "C" __global__ void wait_for_semaphore(Wait wait) {
    u32 now = milliseconds(), time = 0, changes_needed = 0;
    if (wait.read_time) {
        u32 lead = peek(wait.read_time + 2);
        time = acquire(wait.read_time);
        int age = (int)(now - time - lead);
        // The clocks drift, so a time that seems old proves nothing. The first change may have been
        // on its way since before the process was stopped; the second is new.
        if (lead == 0 || age >= (int)wait.max_read_age) changes_needed = 2;
        else if (age < 0) poke(wait.read_time + 2, now - time);
    }
    for (;;) {
        u64 semaphore = peek(wait.semaphore);
        if (semaphore >= wait.released || (semaphore >= wait.value && !changes_needed)) break;
        if (--wait.looks == 0) return;
        if (!changes_needed) continue;
        now = milliseconds();
        u32 later = acquire(wait.read_time);
        if (later != time && --changes_needed == 0) poke(wait.read_time + 2, now - later);
        time = later;
    }
    if (wait.ticket) poke(wait.ticket, 0);
}

// It stands on both sides of a call of the library that is the barrier of the inboxes.
extern "C" __global__ void fence(u32) { fence_system(); }

#define FOLD(T) \
    extern "C" __global__ void fold_##T(Fold f) { fold<T>(f); }
#define NORM(T) \
    extern "C" __global__ void __launch_bounds__(1024, 1) norm_##T(Rows rows) { norm<T>(rows); }
FOLD(f32) FOLD(f16) FOLD(bf16) FOLD(f64)
NORM(f32) NORM(f16) NORM(bf16)
