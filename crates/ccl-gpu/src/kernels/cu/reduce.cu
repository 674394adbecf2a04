// The ordered reduction of shards that have arrived, and the dtypes that only it has: FP8, and the
// integers of bitwise operators and pre-multiplied sums.

// An FP8 encoding, as `Format` in `ccl_core::fp8` defines it. LARGEST is the largest finite number.
template <u32 MANTISSA, u32 BIAS, u32 LARGEST, bool HAS_INFINITY, bool IS_FNUZ> struct Fp8 {
    typedef u8 Unit;
    typedef float Wide;
    static constexpr u32 DROPPED = 23 - MANTISSA, REBIAS = (127 - BIAS) << 23;
    // The bits of the least positive number as an f32, and of f32's infinity.
    static constexpr u32 STEP = (128 - BIAS - MANTISSA) << 23, WIDE_INFINITY = 0x7f800000;

    static DEVICE float widen(const u32* words, int i) {
        const u32 code = words[i / 4] >> i % 4 * 8 & 0xff, magnitude = code & 0x7f;
        const u32 subnormal = __float_as_uint(multiply((float)magnitude, __uint_as_float(STEP)));
        u32 wide = magnitude < 1u << MANTISSA ? subnormal : (magnitude << DROPPED) + REBIAS;
        if (HAS_INFINITY && magnitude == 0x7c) wide = WIDE_INFINITY;
        const bool is_nan = IS_FNUZ ? code == 0x80 : magnitude > (HAS_INFINITY ? 0x7c : 0x7e);
        return __uint_as_float(is_nan ? 0x7fc00000 : (code & 0x80) << 24 | wide);
    }
    static DEVICE u32 narrow(float x) {
        const u32 bits = __float_as_uint(x), whole = bits & 0x7fffffff;
        const u32 largest = __float_as_uint((float)LARGEST), carrier = STEP + (23 << 23);
        const u32 magnitude = whole < largest ? whole : largest;
        // The last place of the carrier is the subnormals' step, so adding it rounds to one of them.
        const float carried = add(__uint_as_float(magnitude), __uint_as_float(carrier));
        const u32 half = (1u << (DROPPED - 1)) - 1 + (magnitude >> DROPPED & 1);
        u32 code = magnitude < REBIAS + (1 << 23) ? __float_as_uint(carried) - carrier
                                                  : (magnitude - REBIAS + half) >> DROPPED;
        if (HAS_INFINITY && whole == WIDE_INFINITY) code = 0x7c;
        if (whole > WIDE_INFINITY) return IS_FNUZ ? 0x80 : 0x7f;
        return IS_FNUZ && code == 0 ? 0 : code | (bits >> 24 & 0x80);
    }
    static DEVICE u32 word(const float* all, int i) {
        u32 codes = 0;
        UNROLL for (int byte = 0; byte < 4; byte++) codes |= narrow(all[4 * i + byte]) << 8 * byte;
        return codes;
    }
};
typedef Fp8<3, 7, 448, false, false> f8e4m3;
typedef Fp8<2, 15, 57344, true, false> f8e5m2;
typedef Fp8<3, 8, 240, false, true> f8e4m3fnuz;
typedef Fp8<2, 16, 57344, false, true> f8e5m2fnuz;

// Integers of each size. Their operators here do not depend on a sign, and no low bit of a result
// depends on a higher bit of an operand.
struct bits8 {
    typedef u8 Unit;
    typedef u32 Wide;
    static DEVICE u32 widen(const u32* words, int i) { return words[i / 4] >> i % 4 * 8; }
    static DEVICE u32 word(const u32* all, int i) {
        u32 bytes = 0;
        UNROLL for (int byte = 0; byte < 4; byte++) bytes |= (all[4 * i + byte] & 0xff) << 8 * byte;
        return bytes;
    }
};
struct bits32 {
    typedef u32 Unit;
    typedef u32 Wide;
    static DEVICE u32 widen(const u32* words, int i) { return words[i]; }
    static DEVICE u32 word(const u32* all, int i) { return all[i]; }
};
struct bits64 {
    typedef u64 Unit;
    typedef u64 Wide;
    static DEVICE u64 widen(const u32* words, int i) {
        return words[2 * i] | (u64)words[2 * i + 1] << 32;
    }
    static DEVICE u32 word(const u64* all, int i) { return (u32)(all[i / 2] >> i % 2 * 32); }
};

// The GPU's side of `FactorRecord` in reducer.rs. In a pre-multiplied sum it precedes a peer's shard.
struct FactorRecord {
    u64 bits;
    u32 is_element, padding;
};

// The ranks' shards lie `stride` apart in `shards`, except for this rank's, which is `input`. This rank's
// factor is at `factor_element`, or if that is null it is `factor_bits`.
struct ReduceArguments {
    const u8 *input, *shards;
    u8* output;
    u64 bytes, stride, factor_bits;
    const u8* factor_element;
    u32 rank, world, op;
};

// Returns the minimum. A NaN wins, and -0 is below +0.
template <class F> DEVICE F ieee_min(F a, F b) {
    return a != a || a < b || (a == b && __double_as_longlong(a) < 0) ? a : b;
}

// The arithmetic of `ccl_core::scalar::Accumulator`, for floats and for integers.
template <class F> struct FloatAccumulator {
    static DEVICE F combine(u32 op, F a, F b) {
        return op == OP_PROD ? multiply(a, b)
             : op == OP_MIN  ? ieee_min(a, b)
             : op == OP_MAX  ? -ieee_min(-a, -b)
                             : add(a, b);
    }
    static constexpr bool HAS_AVERAGE = true;
};
template <class I> struct Accumulator {
    static DEVICE I combine(u32 op, I a, I b) {
        return op == OP_AND ? a & b : op == OP_OR ? a | b : op == OP_XOR ? a ^ b : a + b;
    }
    static DEVICE I from_factor(u64 bits) { return (I)bits; }
    static constexpr bool HAS_AVERAGE = false;
};
template <> struct Accumulator<float> : FloatAccumulator<float> {
    static DEVICE float from_factor(u64 bits) { return __uint_as_float((u32)bits); }
};
template <> struct Accumulator<double> : FloatAccumulator<double> {
    static DEVICE double from_factor(u64 bits) { return __longlong_as_double(bits); }
};

template <class T> DEVICE typename T::Wide factor_of(const ReduceArguments& f, u32 rank) {
    u64 bits = f.factor_bits;
    bool is_element = f.factor_element != nullptr;
    if (rank != f.rank) {
        const FactorRecord* record = (const FactorRecord*)(f.shards + rank * f.stride) - 1;
        bits = record->bits;
        is_element = record->is_element != 0;
    } else if (is_element) {
        bits = *(const typename T::Unit*)f.factor_element;
    }
    const u32 words[2] = {(u32)bits, (u32)(bits >> 32)};
    return is_element ? T::widen(words, 0) : Accumulator<typename T::Wide>::from_factor(bits);
}

// Returns the pack at `at` in the shard of `rank`, times that rank's factor in a pre-multiplied sum.
template <class T> DEVICE Elements<T> term(const ReduceArguments& f, u32 rank, u64 at, int left) {
    const u8* shard = rank == f.rank ? f.input : f.shards + rank * f.stride;
    Elements<T> values = load<typename T::Unit>(shard + at, left);
    if (f.op == OP_PREMUL_SUM) {
        const typename T::Wide factor = factor_of<T>(f, rank);
        UNROLL for (int i = 0; i < values.COUNT; i++) values.at[i] = multiply(values.at[i], factor);
    }
    return values;
}

template <class T> DEVICE void ordered_reduce(const ReduceArguments& f) {
    typedef Accumulator<typename T::Wide> Arithmetic;
    const u64 at = ((u64)blockIdx.x * blockDim.x + threadIdx.x) * 16;
    const int left = clamp(f.bytes - at);
    Elements<T> total = term<T>(f, 0, at, left);
    NO_UNROLL for (u32 rank = 1; rank < f.world; rank++) {
        Elements<T> next = term<T>(f, rank, at, left);
        UNROLL for (int i = 0; i < total.COUNT; i++) {
            total.at[i] = Arithmetic::combine(f.op, total.at[i], next.at[i]);
        }
    }
    if (Arithmetic::HAS_AVERAGE && f.op == OP_AVG) {
        UNROLL for (int i = 0; i < total.COUNT; i++) total.at[i] /= f.world;
    }
    store<typename T::Unit>(f.output + at, left, total.narrow());
}

#define ORDERED_REDUCE(T) \
    extern "C" __global__ void ordered_reduce_##T(ReduceArguments f) { ordered_reduce<T>(f); }
ORDERED_REDUCE(f32) ORDERED_REDUCE(f16) ORDERED_REDUCE(bf16) ORDERED_REDUCE(f64)
ORDERED_REDUCE(f8e4m3) ORDERED_REDUCE(f8e5m2) ORDERED_REDUCE(f8e4m3fnuz) ORDERED_REDUCE(f8e5m2fnuz)
ORDERED_REDUCE(bits8) ORDERED_REDUCE(bits32) ORDERED_REDUCE(bits64)
