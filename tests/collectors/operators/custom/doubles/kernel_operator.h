// A stand-in for Ascend C, enough to run the suite's generated code on the host. It follows the vendor's description
// of each instruction and knows nothing of pipelines. Fresh buffers hold 0xFF, which is NaN in both float types.
#include <stdint.h>

#define __global__
#define __aicore__
#define __gm__
using half = _Float16;
enum { PIPE_V };
inline void set_ffts_base_addr(uint64_t) {}
int64_t stand_in_core, stand_in_cores;

namespace AscendC {
enum class TPosition { VECIN, VECOUT };
enum class RoundMode { CAST_NONE, CAST_RINT, CAST_FLOOR, CAST_CEIL, CAST_ROUND, CAST_TRUNC, CAST_ODD };
struct UnaryRepeatParams { uint16_t dstBlock, srcBlock; uint8_t dstRepeat, srcRepeat; };
struct GatherMaskParams { uint8_t srcBlock; uint16_t repeats, srcRepeat; uint8_t patternRepeat; };
constexpr int defaultGatherMaskMode = 0;
static char unified[192 * 1024];
static float deqScale, deqOffset;
static uint64_t remaining;

inline int64_t GetBlockIdx() { return stand_in_core; }
inline int64_t GetBlockNum() { return stand_in_cores; }
template <int> void PipeBarrier() {}
inline void need(bool condition) { if (!condition) __builtin_trap(); }

template <class T> struct GlobalTensor {
    T* data;
    void SetGlobalBuffer(T* address) { data = address; }
    GlobalTensor operator[](int offset) { return {data + offset}; }
};
template <class T> struct LocalTensor {
    T* data;
    int64_t bytes;
    T& at(int64_t index) { need((index + 1) * sizeof(T) <= bytes); return data[index]; }
    template <class U> LocalTensor<U> ReinterpretCast() { return {(U*)data, bytes}; }
};
template <TPosition, int> struct TQue {
    char* data;
    int64_t bytes;
    int state = 0;
    void go(int from) { need(state == from); state = (from + 1) % 4; }
    template <class T> LocalTensor<T> AllocTensor() { go(0); __builtin_memset(data, 0xFF, bytes); return {(T*)data, bytes}; }
    template <class L> void EnQue(L) { go(1); }
    template <class T> LocalTensor<T> DeQue() { go(2); return {(T*)data, bytes}; }
    template <class L> void FreeTensor(L) { go(3); }
};
struct TPipe {
    int64_t used = 0;
    template <class Q> void InitBuffer(Q& queue, int copies, int bytes) {
        queue.data = unified + used, queue.bytes = bytes, used += copies * bytes;
        need(used <= sizeof unified);
    }
};
template <class T> void DataCopy(LocalTensor<T> to, GlobalTensor<T> from, int n) { while (n--) to.at(n) = from.data[n]; }
template <class T> void DataCopy(GlobalTensor<T> to, LocalTensor<T> from, int n) { while (n--) to.data[n] = from.at(n); }
template <class T> void Duplicate(LocalTensor<T> to, T value, int n) { while (n--) to.at(n) = value; }
template <class T, int> void Adds(LocalTensor<T> to, LocalTensor<T> from, T value, int n) { while (n--) to.at(n) = from.at(n) + value; }

// The three forms. Each gives `apply` the positions of a result and of its operand.
template <class T, class U, class F> void each(F apply, int count) { while (count--) apply(count, count); }
template <class T, class U, class F> void each(F apply, uint64_t* bits, uint8_t repeats, UnaryRepeatParams strides) {
    need(strides.dstBlock == 1 && strides.srcBlock == 1);
    for (int repeat = 0; repeat < repeats; repeat++)
        for (int lane = 0; lane < 256 / (sizeof(T) > sizeof(U) ? sizeof(T) : sizeof(U)); lane++)
            if (bits[lane / 64] >> lane % 64 & 1)
                apply(repeat * strides.dstRepeat * 32 / sizeof(T) + lane, repeat * strides.srcRepeat * 32 / sizeof(U) + lane);
}
template <class T, class U, class F> void each(F apply, uint64_t mask, uint8_t repeats, UnaryRepeatParams strides) {
    uint64_t bits[2] = {};
    while (mask--) bits[mask / 64] |= 1ull << mask % 64;
    each<T, U>(apply, bits, repeats, strides);
}

#define UNARY(Name, formula) \
    template <class T, int = 1, class... Form> void Name(LocalTensor<T> to, LocalTensor<T> from, Form... form) { \
        each<T, T>([&](int i, int j) { double x = from.at(j); to.at(i) = T(formula); }, form...); \
    }
UNARY(Abs, __builtin_fabs(x))
UNARY(Exp, __builtin_exp(x))
UNARY(Ln, __builtin_log(x))
UNARY(Not, ~int(x))
UNARY(Reciprocal, 1 / x)
UNARY(Relu, x > 0 ? x : 0)
UNARY(Rsqrt, 1 / __builtin_sqrt(x))
UNARY(Sqrt, __builtin_sqrt(x))

// Chooses between the two results that enclose x: the one towards zero, and the next bit pattern.
template <class T> T convert(double x, RoundMode mode, bool whole) {
    double inner = __builtin_trunc(x), outer = inner + (x < 0 ? -1 : 1);
    bool odd = int64_t(inner) & 1;
    if (!whole) {
        union { uint64_t bits = 0; T value; } near;
        near.value = T(x);
        near.bits -= __builtin_fabs(near.value) > __builtin_fabs(x);
        inner = near.value, odd = near.bits++ & 1, outer = near.value;
    }
    double share = (x - inner) / (outer - inner);
    bool even = share > 0.5 || (share == 0.5 && odd);
    bool away[] = {even, even, x < 0, x > 0, share >= 0.5, false, !odd};
    return T(share > 0 && away[int(mode)] ? outer : inner);
}
template <class T, class U, int = 1, class... Form> void Cast(LocalTensor<T> to, LocalTensor<U> from, RoundMode mode, Form... form) {
    each<T, U>([&](int i, int j) { to.at(i) = convert<T>(from.at(j), mode, T(0.5) == 0 || __is_same(T, U)); }, form...);
}

inline void SetDeqScale(float scale, int16_t offset, bool isSigned) { need(isSigned); deqScale = scale, deqOffset = offset; }
template <class T, class U, int..., class... Form> void CastDeq(LocalTensor<T> to, LocalTensor<U> from, Form... form) {
    each<U, U>([&](int i, int j) { to.at(i / 16 * 32 + i % 16) = T(from.at(j) * deqScale + deqOffset); }, form...);
}

template <class T, int> void GatherMask(LocalTensor<T> to, LocalTensor<T> from, uint8_t pattern, bool counter,
                                        uint32_t mask, GatherMaskParams params, uint64_t& kept) {
    const int nibbles[] = {0, 0b0101, 0b1010, 0b0001, 0b0010, 0b0100, 0b1000, 0b1111};
    kept = 0;
    for (int repeat = 0; repeat < params.repeats; repeat++)
        for (int lane = 0; lane < (counter ? mask : 256 / sizeof(T)); lane++)
            if (nibbles[pattern] >> lane % 4 & 1) to.at(kept++) = from.at(repeat * params.srcRepeat * 32 / sizeof(T) + lane);
    remaining = kept;
}
inline uint64_t GetGatherMaskRemainCount() { return remaining; }
}
