// The residual add and RMSNorm of `ccl_core::scalar::rms_norm`. A warp holds one segment.

struct NormArguments {
    u8* residual;
    const u8* weight;
    u64 row_bytes;
    float columns, epsilon;
};

template <class T> DEVICE Pack add_residual(Pack sum, Pack residual) {
    Elements<T> elements = sum;
    elements += residual;
    return elements.narrow();
}

// Returns the sum of the warp's squares, in every thread. The tree pairs threads first and elements
// last. While a thread has several sums, it gives half of them to its partner, which saves
// shuffles.
template <class T> DEVICE float sum_of_squares(Pack x) {
    constexpr int COUNT = Elements<T>::COUNT;
    const u32 lane = threadIdx.x % 32;
    Elements<T> sums = x;
    UNROLL for (int i = 0; i < COUNT; i++) sums.at[i] = multiply(sums.at[i], sums.at[i]);
    UNROLL for (int step = 1; step <= 5; step++) {
        const int kept = COUNT >> step, partner = 32 >> step;
        UNROLL for (int i = 0; i < (kept ? kept : 1); i++) {
            float lower = sums.at[i], upper = sums.at[i + kept];
            float given = warp_shuffle(lane & partner ? lower : upper, lane ^ partner);
            sums.at[i] = add(lane & partner ? upper : lower, given);
        }
    }
    float sum = sums.at[0];
    UNROLL for (int step = 1; COUNT >> step; step++) {
        sum = add(sum, warp_shuffle(sum, lane ^ 32 >> step));
    }
    return sum;
}

DEVICE float add_in_order(float total, const float* segments, u32 count) {
    _Pragma("unroll 8") for (u32 i = 0; i < count; i++) total = add(total, segments[i]);
    return total;
}

DEVICE float inverse_rms(float squares, const NormArguments& norm) {
    return 1.0f / square_root(add(squares / norm.columns, norm.epsilon));
}

template <class T> DEVICE Pack scaled(Pack x, float scale, Pack weight) {
    Elements<T> elements = x, weights = weight;
    UNROLL for (int i = 0; i < Elements<T>::COUNT; i++) {
        elements.at[i] = multiply(multiply(elements.at[i], scale), weights.at[i]);
    }
    return elements.narrow();
}

// The whole block, of at most 32 warps, turns the sums of the row at `start` into its output.
template <class T> DEVICE void norm_row(u8* output, u64 start, const NormArguments& norm) {
    typedef typename T::Unit Unit;
    __shared__ __attribute__((aligned(16))) float segments[32];
    u8 *row = output + start, *residual = norm.residual + start;
    const i64 bytes = norm.row_bytes, own = threadIdx.x * 16, stride = blockDim.x * 16;
    // Most rows take one pass, which stays in registers.
    Pack first, weight = load<Unit>(norm.weight + own, clamp(bytes - own));
    float squares = 0;
    for (i64 at = own; at - own < bytes; at += stride) {
        const int left = clamp(bytes - at);
        Pack x = add_residual<T>(load<Unit>(row + at, left), load<Unit>(residual + at, left));
        store<Unit>(residual + at, left, x);
        if (at == own) first = x;
        float segment = sum_of_squares<T>(x);
        if (threadIdx.x % 32 == 0) segments[threadIdx.x / 32] = segment;
        __syncthreads();
        squares = add_in_order(squares, segments, blockDim.x / 32);
        __syncthreads();
    }
    const float scale = inverse_rms(squares, norm);
    store<Unit>(row + own, clamp(bytes - own), scaled<T>(first, scale, weight));
    for (i64 at = own + stride; at < bytes; at += stride) {
        const int left = clamp(bytes - at);
        weight = load<Unit>(norm.weight + at, left);
        store<Unit>(row + at, left, scaled<T>(load<Unit>(residual + at, left), scale, weight));
    }
}
