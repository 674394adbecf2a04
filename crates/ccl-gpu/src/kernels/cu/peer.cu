// Collectives of up to BOUND ranks that write into each other's workspaces.
//
// Where a rank writes in a workspace depends on the thread and never on the call, so calls that do
// not match stay in bounds. A workspace starts with every bit set.

// These macros loop over all ranks, or over the other ranks, in a way that unrolls.
#define EACH_RANK(rank) UNROLL for (u32 rank = 0; rank < MAX_RANKS; rank++) if (rank < call.world)
#define EACH_PEER(peer) EACH_RANK(peer) if (peer != call.rank)

constexpr u32 EMPTY = ~0u;

struct Barrier {
    u32 arrived[8], epoch, padding[23];
};

struct Workspace {
    // A word for each rank, which its host clears once it will not touch this workspace again.
    u32 mapped_by[8];
    // This word is cleared after a failure, by the host or by a kernel that gives up. Later kernels
    // may have wrong inputs, so they send nothing.
    u32 alive, padding[23];
    Barrier barriers[MAX_BLOCKS];
    // The number of times that each slot has been used, which selects one of its two inboxes.
    u32 rounds[MAX_SLOTS];
    // The inboxes, as [2][world][slots], and then a tile for each block of the two-shot kernels.
    Pack packs[1];
};
static_assert(sizeof(Workspace) == HEADER_BYTES + sizeof(Pack), "the host sizes the workspace");

// The start of `SignalWords` in signals.rs, which is pinned host memory.
struct SignalWords {
    u32 abort, op_id;
};

struct PeerArguments {
    const u8* input;
    u8* output;
    Workspace* own;
    // `bytes` is what one rank gives to one rank, and `tile` what a two-shot block takes at once.
    u32 rank, world, slots, op_id, tile;
    u64 bytes;
    Workspace* peers[8];
    SignalWords* signals;
    NormArguments norm;
};

// Spins until `done`, and returns false if the host aborts first. Only a long wait reads the abort
// flag, and publishes the op id of a captured call. The host sets the top bit of an id it has seen.
template <class Done> DEVICE bool wait_until(const PeerArguments& call, Done done) {
    constexpr u32 SPINS_PER_HOST_CHECK = 1024;
    u32* op_id_word = &call.signals->op_id;
    bool alive = true, published = false;
    NO_UNROLL for (u32 spins = 1; alive && !done(); spins++) {
        if (__builtin_expect(spins % SPINS_PER_HOST_CHECK != 0, 1)) continue;
        alive = !load_relaxed(&call.signals->abort);
        if (!alive) store_relaxed(&call.own->alive, 0);
        published = call.op_id != 0;
        if (published && load_relaxed(op_id_word) << 1 != call.op_id << 1) {
            store_relaxed(op_id_word, call.op_id);
        }
    }
    if (published) store_relaxed(op_id_word, 0);
    return alive;
}

// Holds the stream until the host aborts, since the output is wrong.
DEVICE bool wait_for_abort(const PeerArguments& call) {
    if (load_relaxed(&call.signals->abort)) return false;
    return wait_until(call, [] { return false; });
}

// The Lamport protocol. In a slot of its own, a thread writes a pack to every peer and reads one
// from each.
//
// A word shows that it has arrived by not being EMPTY, so no fence is needed. The reader empties
// the word again. A peer writes that inbox two uses of the slot later, after it has received a pack
// from this rank's next kernel, which began after this one ended. A kernel uses a slot only once.
struct LamportSlot {
    u32 index, round;
    bool alive;

    DEVICE LamportSlot(const PeerArguments& call, u32 first = 0) {
        index = first + blockIdx.x * blockDim.x + threadIdx.x;
        round = call.own->rounds[index];
        alive = call.own->alive;
    }

    // Sends `packs[peer]` to each peer, and replaces it with that peer's. Returns false after an
    // abort.
    DEVICE bool exchange(const PeerArguments& call, Pack (&packs)[MAX_RANKS]) const {
        if (__builtin_expect(!alive, 0)) return wait_for_abort(call);
        const u32 first = round % 2 * call.world * call.slots + index;
        const u32 ours = first + call.rank * call.slots;
        EACH_PEER(peer) store_relaxed(call.peers[peer]->packs + ours, packs[peer]);
        call.own->rounds[index] = round + 1;
        Pack* inbox = call.own->packs + first;
        const bool complete = wait_until(call, [&] {
            bool missing = false;
            EACH_PEER(peer) packs[peer] = load_relaxed(inbox + peer * call.slots);
            EACH_PEER(peer) {
                UNROLL for (int i = 0; i < 4; i++) missing |= packs[peer].word[i] == EMPTY;
            }
            return !missing;
        });
        EACH_PEER(peer) {
            store_relaxed(inbox + peer * call.slots, Pack{{EMPTY, EMPTY, EMPTY, EMPTY}});
        }
        return complete;
    }
};

// EMPTY is one NaN, or two, in every float type. So is the word below it, which is sent instead.
DEVICE u32 sendable(u32 word) { return word < EMPTY ? word : EMPTY - 1; }

DEVICE Pack sendable(Pack x) {
    UNROLL for (int i = 0; i < 4; i++) x.word[i] = sendable(x.word[i]);
    return x;
}

template <class T> DEVICE Pack sum(const PeerArguments& call, const Pack (&packs)[MAX_RANKS]) {
    Elements<T> total = packs[0];
    EACH_RANK(rank) if (rank > 0) total += packs[rank];
    return total.narrow();
}

// Replaces `x` with its sum over the ranks.
template <class T>
DEVICE bool one_shot_sum(const PeerArguments& call, const LamportSlot& slot, Pack& x) {
    Pack packs[MAX_RANKS];
    UNROLL for (u32 rank = 0; rank < MAX_RANKS; rank++) packs[rank] = sendable(x);
    const bool complete = slot.exchange(call, packs);
    x = sum<T>(call, packs);
    return complete;
}

// The one-shot all-reduce: every rank sends its whole input to every peer, and sums what it gets.
template <class T> DEVICE void one_shot(const PeerArguments& call) {
    const LamportSlot slot(call);
    const int at = slot.index * 16, left = (int)call.bytes - at;
    Pack x = load<typename T::Unit>(call.input + at, left);
    if (one_shot_sum<T>(call, slot, x)) store<typename T::Unit>(call.output + at, left, x);
}

template <class T> DEVICE void reduce_scatter(const PeerArguments& call) {
    typedef typename T::Unit Unit;
    const LamportSlot slot(call);
    const int at = slot.index * 16, left = (int)call.bytes - at;
    Pack packs[MAX_RANKS];
    EACH_RANK(rank) packs[rank] = load<Unit>(call.input + rank * call.bytes + at, left);
    EACH_RANK(rank) packs[rank] = sendable(packs[rank]);
    if (slot.exchange(call, packs)) store<Unit>(call.output + at, left, sum<T>(call, packs));
}

// A reduce-scatter and then an all-gather, for sums too long for `one_shot` that still fit the
// slots and so need no barrier.
template <class T> DEVICE void two_shot_lamport(const PeerArguments& call) {
    typedef typename T::Unit Unit;
    const int threads = gridDim.x * blockDim.x;
    const LamportSlot terms(call), totals(call, threads);
    auto at = [&](u32 rank) -> int { return (rank * threads + terms.index) * 16; };
    Pack packs[MAX_RANKS];
    EACH_RANK(rank) packs[rank] = load<Unit>(call.input + at(rank), (int)call.bytes - at(rank));
    EACH_RANK(rank) packs[rank] = sendable(packs[rank]);
    if (!terms.exchange(call, packs)) return;
    const Pack total = sendable(sum<T>(call, packs));
    UNROLL for (u32 rank = 0; rank < MAX_RANKS; rank++) packs[rank] = total;
    if (!totals.exchange(call, packs)) return;
    EACH_RANK(rank) store<Unit>(call.output + at(rank), (int)call.bytes - at(rank), packs[rank]);
}

// The all-gather. Every bit must survive, so a word carries only two bytes, and is never EMPTY.
//
// With FENCES it is also a barrier: kernels after it see what the peers' kernels wrote before it.
// The end of a kernel promises that only within its own GPU.
template <bool FENCES> DEVICE void gather(const PeerArguments& call) {
    const LamportSlot slot(call);
    const int at = slot.index * 8, left = min((int)call.bytes - at, 8);
    auto is_whole = [&](const u8* bytes) { return left == 8 && (u64)bytes % 8 == 0; };
    const u8* from = call.input + at;
    Pack x, packs[MAX_RANKS];
    if (is_whole(from)) {
        const u64 bits = *(const u64*)from;
        x = {{(u32)bits, (u32)(bits >> 32)}};
    } else {
        x = load<u8>(from, left);
    }
    x = {{x.word[0] & 0xffff, x.word[0] >> 16, x.word[1] & 0xffff, x.word[1] >> 16}};
    UNROLL for (u32 rank = 0; rank < MAX_RANKS; rank++) packs[rank] = x;
    if (FENCES) fence_system();
    if (!slot.exchange(call, packs)) return;
    if (FENCES) fence_system();
    EACH_RANK(rank) {
        u8* to = call.output + rank * call.bytes + at;
        x = packs[rank];
        x = {{x.word[0] | x.word[1] << 16, x.word[2] | x.word[3] << 16}};
        if (is_whole(to)) {
            *(u64*)to = x.word[0] | (u64)x.word[1] << 32;
        } else {
            store<u8>(to, left, x);
        }
    }
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) all_gather(PeerArguments call) {
    gather<false>(call);
}

extern "C" __global__ void __launch_bounds__(THREADS, 2) all_gather_fenced(PeerArguments call) {
    gather<true>(call);
}

// The one-shot all-reduce, fused with the norm. A cluster of blocks takes a row. After an abort the
// kernel still finishes, having sent nothing more.
template <class T> DEVICE void one_shot_norm(const PeerArguments& call) {
    typedef typename T::Unit Unit;
    __shared__ Segments segments;
    const LamportSlot slot(call);
    const NormArguments& norm = call.norm;
    const int thread = blockIdx.x % CLUSTER * blockDim.x + threadIdx.x, column = thread * 16;
    const int at = blockIdx.x / CLUSTER * (u32)norm.row_bytes + column;
    const int left = (int)norm.row_bytes - column, warps = CLUSTER * blockDim.x / 32;
    Pack x = load<Unit>(call.input + at, left);
    const Pack residual = load<Unit>(norm.residual + at, left);
    const Pack weight = load<Unit>(norm.weight + column, left);
    segments.open(warps);
    one_shot_sum<T>(call, slot, x);
    x = add_residual<T>(x, residual);
    segments.share(thread / 32, sum_of_squares<T>(x));
    const float scale = inverse_rms(add_in_order(0, segments.sums, warps), norm);
    store<Unit>(norm.residual + at, left, x);
    store<Unit>(call.output + at, left, scaled<T>(x, scale, weight));
}

// Waits until this block of every rank has arrived and has released its stores. Returns false after
// an abort. A peer is never more than one barrier ahead, so any epoch but the last will do, even
// across a wrap.
DEVICE bool barrier(const PeerArguments& call, u32& epoch) {
    const u32 last = epoch++;
    Workspace* theirs = nullptr;
    EACH_PEER(peer) if (peer == threadIdx.x) theirs = call.peers[peer];
    gather_stores();
    bool alive = true;
    if (theirs) {
        store_release(&theirs->barriers[blockIdx.x].arrived[call.rank], epoch);
        const u32* arrived = &call.own->barriers[blockIdx.x].arrived[threadIdx.x];
        alive = wait_until(call, [&] { return load_acquire(arrived) != last; });
    }
    return __syncthreads_and(alive);
}

// The two-shot all-reduce. Each rank sums one slice of a tile. The other ranks put their terms in
// its workspace, and after a second barrier fetch the sum from there. Each barrier also frees the
// memory that the other phase has read. With a norm, a tile is a row.
template <class T> DEVICE void two_shot(const PeerArguments& call) {
    typedef typename T::Unit Unit;
    constexpr u32 DEPTH = TILE_BYTES / 16 / THREADS / MAX_RANKS, PITCH = DEPTH * THREADS;
    const u32 tile = 2 * call.world * call.slots + blockIdx.x * (TILE_BYTES / 16) + threadIdx.x;
    auto place = [&](Workspace* of, u32 rank, u32 i) {
        return of->packs + tile + (rank * PITCH + i * THREADS);
    };
    const u32 slice = ((call.tile + 15) / 16 + call.world - 1) / call.world;
    auto offset = [&](u32 rank, u32 i) -> int {
        return (rank * slice + i * THREADS + threadIdx.x) * 16;
    };
#define EACH_PACK(i) UNROLL for (u32 i = 0; i < DEPTH; i++) if (i * THREADS + threadIdx.x < slice)

    u32 epoch = call.own->barriers[blockIdx.x].epoch;
    if (!__syncthreads_and(call.own->alive != 0)) {
        wait_for_abort(call);
        return;
    }
    for (u64 start = blockIdx.x * call.tile; start < call.bytes; start += gridDim.x * call.tile) {
        const int bytes = call.bytes - start < call.tile ? call.bytes - start : call.tile;
        const u8* input = call.input + start;
        u8* output = call.output + start;
        auto read = [&](u32 rank, u32 i) {
            return load<Unit>(input + offset(rank, i), bytes - offset(rank, i));
        };
        auto write = [&](u32 rank, u32 i, Pack x) {
            store<Unit>(output + offset(rank, i), bytes - offset(rank, i), x);
        };
        {
            Pack terms[DEPTH][MAX_RANKS] = {};
            EACH_PACK(i) EACH_PEER(peer) terms[i][peer] = read(peer, i);
            EACH_PACK(i) EACH_PEER(peer) {
                store_relaxed(place(call.peers[peer], call.rank, i), terms[i][peer]);
            }
        }
        if (!barrier(call, epoch)) return;
        {
            Pack terms[DEPTH][MAX_RANKS] = {};
            EACH_PACK(i) EACH_RANK(rank) {
                terms[i][rank] =
                    rank == call.rank ? read(rank, i) : load_relaxed(place(call.own, rank, i));
            }
            EACH_PACK(i) {
                const Pack total = sum<T>(call, terms[i]);
                store_relaxed(place(call.own, call.rank, i), total);
                write(call.rank, i, total);
            }
        }
        if (!barrier(call, epoch)) return;
        Pack totals[DEPTH][MAX_RANKS] = {};
        EACH_PACK(i) EACH_PEER(peer) {
            totals[i][peer] = load_relaxed(place(call.peers[peer], peer, i));
        }
        EACH_PACK(i) EACH_PEER(peer) write(peer, i, totals[i][peer]);
        if (call.norm.row_bytes) {
            __syncthreads();
            norm_row<T>(call.output, start, call.norm);
        }
    }
    if (threadIdx.x == 0) call.own->barriers[blockIdx.x].epoch = epoch;
}

// The bounds keep a thread within 64 registers, so that the kernels of ranks that share a GPU fit.
#define KERNEL(name, T, shape) \
    extern "C" __global__ void shape name##_##T(PeerArguments call) { name<T>(call); }
#define KERNELS(T)                                             \
    KERNEL(one_shot, T, __launch_bounds__(THREADS, 2))         \
    KERNEL(two_shot_lamport, T, __launch_bounds__(THREADS, 2)) \
    KERNEL(reduce_scatter, T, __launch_bounds__(THREADS, 2))   \
    KERNEL(two_shot, T, __launch_bounds__(THREADS, 2))         \
    KERNEL(one_shot_norm, T, CLUSTERED __launch_bounds__(1024, 1))
KERNELS(f32) KERNELS(f16) KERNELS(bf16)
