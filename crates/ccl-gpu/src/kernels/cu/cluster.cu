// Lets the warps of a row learn each other's sums of squares, once in a kernel. Where blocks can
// write each other's shared memory, a row is spread over CLUSTER blocks; otherwise it has one
// block.

struct __attribute__((aligned(16))) Segments {
    float sums[CLUSTER > 1 ? 64 : 32];

#if CLUSTER > 1
#define CLUSTERED __cluster_dims__(CLUSTER, 1, 1)
    // This barrier counts the bytes that have arrived.
    u64 barrier;

    static DEVICE u32 address(const void* shared) { return __cvta_generic_to_shared(shared); }
    static DEVICE u32 in_block(const void* shared, u32 block) {
        u32 at;
        asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(at) : "r"(address(shared)), "r"(block));
        return at;
    }

    DEVICE void open(u32 warps) {
        if (threadIdx.x == 0) {
            asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
                         "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
                         "fence.mbarrier_init.release.cluster;" ::"r"(address(&barrier)),
                         "r"(warps * 4)
                         : "memory");
        }
        asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }

    // No block can end while another still writes to it, since it waits for every sum.
    DEVICE void share(u32 warp, float sum) {
        asm volatile("barrier.cluster.wait;" ::: "memory");
        const u32 block = threadIdx.x % 32;
        if (block < CLUSTER) {
            const u32 to = in_block(&sums[warp], block), counter = in_block(&barrier, block);
            asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.f32 [%0], %1, [%2];"
                         :
                         : "r"(to), "f"(sum), "r"(counter)
                         : "memory");
        }
        for (u32 done = 0; !done;) {
            asm volatile("{ .reg .pred p;"
                         "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], 0;"
                         "selp.u32 %0, 1, 0, p; }"
                         : "=r"(done)
                         : "r"(address(&barrier))
                         : "memory");
        }
    }
#else
#define CLUSTERED
    DEVICE void open(u32) {}

    DEVICE void share(u32 warp, float sum) {
        if (threadIdx.x % 32 == 0) sums[warp] = sum;
        __syncthreads();
    }
#endif
};
