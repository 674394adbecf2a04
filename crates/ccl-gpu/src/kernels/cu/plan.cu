// Plans where tokens go: on the sender from its expert ids, and on the receiver from all ranks'
// counts.

struct Location {
    u32 rank, place;
};
struct Label {
    u32 place, position, back;
};
struct Slot {
    u32 rank, entry;
    Label label;
    float weight;
};
struct Traffic {
    u32 tokens, rows;
};

constexpr u32 WARPS = BLOCK / 32;

// Returns the inclusive prefix sum of `x` over the warp.
DEVICE u32 scan_warp(u32 x) {
    const u32 lane = threadIdx.x % 32;
    UNROLL for (u32 distance = 1; distance < 32; distance *= 2) {
        const u32 earlier = warp_shuffle(x, (lane - distance) % 32);
        if (lane >= distance) x += earlier;
    }
    return x;
}

// Returns `total` plus the `x` of the block's earlier threads, and adds every thread's `x` to
// `total`.
DEVICE u32 scan(u32 x, u32& total) {
    __shared__ u32 warps[WARPS];
    u32 sum = scan_warp(x);
    if (threadIdx.x % 32 == 31) warps[threadIdx.x / 32] = sum;
    __syncthreads();
    sum += total - x;
    UNROLL for (u32 warp = 0; warp < WARPS; warp++) {
        if (warp < threadIdx.x / 32) sum += warps[warp];
        total += warps[warp];
    }
    __syncthreads();
    return sum;
}

// Each block handles some experts, or one rank in one round, or the check of the ids, and fills in
// the fields that belong to that job.
struct Planner {
    const StepArguments& step;

    DEVICE i64 id(u32 token, u32 index) const {
        const u64 at = (u64)token * step.top_k + index;
        return step.id_bytes == 4 ? ((int*)step.operands[0])[at] : ((i64*)step.operands[0])[at];
    }
    DEVICE Location location(i64 id) const {
        return (u64)id < step.experts ? ((Location*)step.operands[2])[id] : Location{NONE, NONE};
    }
    DEVICE Slot* slots(u32 token) const {
        return (Slot*)step.operands[3] + (u64)token * step.top_k;
    }
    DEVICE u32* summary() const { return (u32*)step.operands[5]; }
    // Returns the first of the token's slots before `end` that has the id `wanted`, or else `end`.
    DEVICE u32 find(u32 token, i64 wanted, u32 end) const {
        u32 first = end;
        UNROLL_8 for (u32 i = end; i-- > 0;) first = id(token, i) == wanted ? i : first;
        return first;
    }

    // Counts the tokens of one expert for each warp. A bitmap holds an expert's tokens, 1024 at a
    // time, so a slot's position is the number of bits before its token's.
    DEVICE void count_experts(u32 first) const {
        __shared__ u32 bits[WARPS][32], before[WARPS][32];
        const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
        u32 count = 0;
        for (u32 start = 0; start < step.tokens; start += 1024) {
            const u32 slots_here = min(step.tokens - start, 1024u) * step.top_k;
            auto each_hit = [&](bool numbers) {
                constexpr u32 DEPTH = 8;
                for (u32 base = threadIdx.x; base < slots_here; base += DEPTH * BLOCK) {
                    u64 experts[DEPTH];
                    UNROLL for (u32 i = 0; i < DEPTH; i++) {
                        const u32 at = base + i * BLOCK;
                        experts[i] = at < slots_here ? (u64)id(start, at) - first : WARPS;
                    }
                    UNROLL for (u32 i = 0; i < DEPTH; i++) {
                        if (experts[i] >= WARPS) continue;
                        const u32 at = base + i * BLOCK, token = at / step.top_k;
                        const u32 expert = experts[i], word = token / 32, bit = 1u << token % 32;
                        if (numbers) {
                            const u32 within = __popc(bits[expert][word] & (bit - 1));
                            slots(start)[at].label.position = before[expert][word] + within;
                        } else {
                            atomicOr(&bits[expert][word], bit);
                        }
                    }
                }
                __syncthreads();
            };
            bits[warp][lane] = 0;
            __syncthreads();
            each_hit(false);
            const u32 own = __popc(bits[warp][lane]), so_far = scan_warp(own);
            before[warp][lane] = count + so_far - own;
            count += warp_shuffle(so_far, 31);
            __syncthreads();
            each_hit(true);
        }
        const u32 place = location(first + warp).place;
        if (lane == 0 && place != NONE) summary()[SUMMARY_HEAD + place] = count;
    }

    DEVICE void count_rank(u32 round, u32 rank) const {
        const u32 start = round * step.chunk, end = min(start + step.chunk, step.tokens);
        Traffic traffic = {};
        for (u32 token = start + threadIdx.x; token - threadIdx.x < end; token += BLOCK) {
            // The slots that go to the rank, and those of them that repeat no earlier one.
            u32 all = 0, fresh = 0;
            UNROLL_8 for (u32 i = 0; token < end && i < step.top_k; i++) {
                all |= (u32)(location(id(token, i)).rank == rank) << i;
            }
            for (u32 rest = all; rest; rest &= rest - 1) {
                const u32 i = __ffs(rest) - 1;
                fresh |= (u32)(rest == all || find(token, id(token, i), i) == i) << i;
            }
            const u32 entry = scan(all != 0, traffic.tokens);
            const u32 back = scan(__popc(fresh), traffic.rows);
            for (u32 rest = all; rest; rest &= rest - 1) {
                const u32 i = __ffs(rest) - 1;
                const u32 first = fresh >> i & 1 ? i : find(token, id(token, i), i);
                Slot& slot = slots(token)[i];
                slot.rank = rank;
                slot.entry = entry;
                slot.label.place = first == i ? location(id(token, i)).place : NONE;
                slot.label.back = step.half ? (token - start) * step.top_k + first
                                            : back + __popc(fresh & ((1u << first) - 1));
            }
        }
        if (threadIdx.x == 0) ((Traffic*)step.operands[4])[round * step.world + rank] = traffic;
    }

    // Fills in the fields that belong to no expert or rank. The work is divided among `blocks`.
    DEVICE void fill_in(u32 block, u32 blocks) const {
        const u32 all = step.tokens * step.top_k;
        for (u32 at = block * BLOCK + threadIdx.x; at < all; at += blocks * BLOCK) {
            slots(0)[at].weight = ((float*)step.operands[1])[at];
            if ((u64)id(0, at) >= step.experts) slots(0)[at].rank = slots(0)[at].label.place = NONE;
        }
    }

    // Looks for an expert id that is out of range. If there is an error flag, the kernel sets it, and
    // holds the stream until the host has failed the communicator.
    DEVICE void check() const {
        __shared__ u32 first_bad;
        if (threadIdx.x == 0) first_bad = NONE;
        __syncthreads();
        u32 own = NONE;
        UNROLL_8 for (u32 at = threadIdx.x; at < step.tokens * step.top_k; at += BLOCK) {
            if ((u64)id(0, at) + 1 > step.experts) own = min(own, at);
        }
        if (own != NONE) atomicMin(&first_bad, own);
        __syncthreads();
        if (threadIdx.x != 0) return;
        const u64 bad = first_bad == NONE ? 0 : id(0, first_bad);
        const u32 token = first_bad == NONE ? 0 : first_bad / step.top_k + 1;
        const u32 head[SUMMARY_HEAD] = {step.tokens, token, (u32)bad, (u32)(bad >> 32)};
        UNROLL for (int i = 0; i < SUMMARY_HEAD; i++) summary()[i] = head[i];
        if (!token || !step.error_flag) return;
        // The offsets are those of `SignalWords` in signals.rs.
        store_relaxed(step.error_flag + 3, step.rank);
        store_relaxed(step.error_flag + 5, head[2]);
        store_relaxed(step.error_flag + 6, head[3]);
        store_release(step.error_flag + 4, token);
        while (!load_relaxed(step.error_flag)) {}
    }
};

extern "C" __global__ void __launch_bounds__(BLOCK) plan(StepArguments step) {
    const Planner planner = {step};
    const u32 sets = (step.experts + WARPS - 1) / WARPS, pair = blockIdx.x - 1 - sets;
    if (blockIdx.x == 0) {
        planner.check();
    } else if (blockIdx.x <= sets) {
        planner.fill_in(blockIdx.x - 1, sets);
        planner.count_experts((blockIdx.x - 1) * WARPS);
    } else {
        planner.count_rank(pair / step.world, pair % step.world);
    }
}

// The blocks of a local expert each find its rows, and share the padding after them.
extern "C" __global__ void __launch_bounds__(BLOCK) arrange(StepArguments step) {
    const u32 local = blockIdx.x % (step.locals + 1), part = blockIdx.x / (step.locals + 1);
    u32 *bases = (u32*)step.operands[1], *counts = (u32*)step.operands[2];
    auto count = [&](u32 rank, u32 local) {
        return ((u32*)step.operands[0] + rank * (SUMMARY_HEAD + step.experts))
            [SUMMARY_HEAD + step.first + local];
    };
    auto aligned = [&](u32 rows) {
        return (rows + step.alignment - 1) / step.alignment * step.alignment;
    };
    u32 before = 0, start = 0;
    for (u32 earlier = threadIdx.x; earlier < local; earlier += BLOCK) {
        u32 rows = 0;
        for (u32 rank = 0; rank < step.world; rank++) rows += count(rank, earlier);
        before += aligned(rows);
    }
    scan(before, start);
    u32 end = start = min(start, step.rows);
    const bool reports = part == 0 && threadIdx.x == 0;
    if (reports) ((u32*)step.operands[3])[local] = start;
    if (local == step.locals) return;
    for (u32 rank = threadIdx.x; rank - threadIdx.x < step.world; rank += BLOCK) {
        const u32 base = scan(rank < step.world ? count(rank, local) : 0, end);
        if (part == 0 && rank < step.world) bases[rank * step.locals + local] = base;
    }
    end = min(end, step.rows);
    if (reports) counts[local] = end - start;
    const u64 padding = min(aligned(end), step.rows) - end, parts = gridDim.x / (step.locals + 1);
    auto zero = [&](u8* all, u64 row) {
        const u64 bytes = padding * row;
        for (u64 at = (part * BLOCK + threadIdx.x) * 16; at < bytes; at += parts * BLOCK * 16) {
            store<u8>(all + end * row + at, clamp(bytes - at), Pack{});
        }
    };
    zero(step.operands[4], step.row_bytes);
    zero(step.operands[5], step.scale_bytes);
}
