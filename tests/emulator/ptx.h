// Stands in for ptx.cuh, and for the names that CUDA C++ has built in.
#include "machine.h"

#define INLINE inline
#define FAST_FLOAT64 true
#define PROCESSOR_THREADS 2048
#define __global__
#define __launch_bounds__(...)
#define threadIdx machine::thread_index()
#define blockIdx machine::block_index()
#define blockDim machine::block_size()
#define gridDim machine::grid_size()
#define memcpy __builtin_memcpy

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

template <class T> T &shared_memory() {
    machine::use_shared(sizeof(T));
    return *reinterpret_cast<T *>(machine::shared_memory());
}
inline u32 shared_offset(const void *pointer) {
    return static_cast<const char *>(pointer) - machine::shared_memory();
}
template <class T> T pinned(T value) { return value; }
template <class T> T pinned_global(T pointer) { return pointer; }
inline void prefetch(const void *address) { machine::touch(address); }

template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a < b ? b : a; }

inline void *located(const void *pointer) { return const_cast<void *>(pointer); }
inline void *located(u32 offset) { return machine::shared_memory() + offset; }
template <class Address, class Word> void load_relaxed(Address address, Word &word) {
    machine::load(&word, located(address), sizeof word);
}
enum Extended : int {};
template <class Address> void load_relaxed(Address address, Extended &word) {
    short narrow;
    load_relaxed(address, narrow);
    word = Extended(narrow);
}
template <class Address, class Word> void store_relaxed(Address address, Word word) {
    machine::store(located(address), &word, sizeof word);
}

template <class T, class Change> T atomic(T *address, Change change) {
    machine::begin_atomic(address, sizeof(T));
    const T before = *address;
    *address = change(before);
    return before;
}
template <class T> T atomicAdd(T *address, T value) {
    return atomic(address, [=](T own) { return own + value; });
}
template <class T> T atomicMin(T *address, T value) {
    return atomic(address, [=](T own) { return min(own, value); });
}
template <class T> T atomicMax(T *address, T value) {
    return atomic(address, [=](T own) { return max(own, value); });
}
inline u32 atomicOr(u32 *address, u32 value) {
    return atomic(address, [=](u32 own) { return own | value; });
}
inline int atomicCAS(int *address, int expected, int value) {
    return atomic(address, [=](int own) { return own == expected ? value : own; });
}

inline void __nanosleep(u32) { machine::pause(); }
inline void __syncthreads() { machine::sync_block(); }
inline void __threadfence() {}  // The machine keeps every access in order.
inline int __popc(u32 bits) { return __builtin_popcount(bits); }
inline int __popcll(u64 bits) { return __builtin_popcountll(bits); }
inline int __clz(u32 bits) { return bits ? __builtin_clz(bits) : 32; }
inline u32 __ballot_sync(u32 mask, int vote) {
    return machine::collective(machine::BALLOT, mask, vote != 0, 0);
}
inline int __any_sync(u32 mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline void __syncwarp() { __ballot_sync(~0u, 0); }
template <class T> T shuffled(machine::Collective kind, u32 mask, T value, int operand) {
    u64 word = 0;
    memcpy(&word, &value, sizeof value);
    word = machine::collective(kind, mask, word, operand);
    memcpy(&value, &word, sizeof value);
    return value;
}
template <class T> T __shfl_xor_sync(u32 mask, T value, int distance) {
    return shuffled(machine::EXCHANGE, mask, value, distance);
}
template <class T> T __shfl_sync(u32 mask, T value, int lane) {
    return shuffled(machine::SHUFFLE, mask, value, lane);
}

// The host's arithmetic keeps a NaN's payload; the other model replaces it, as NVIDIA's float32
// does.
template <class T, class Word> T modelled(T value, Word canonical) {
    return value != value && machine::canonical_nans() ? __builtin_bit_cast(T, canonical) : value;
}
inline double modelled(double value) { return modelled(value, 0xFFF8000000000000ull); }
inline float modelled(float value) { return modelled(value, 0x7FFFFFFFu); }
inline _Float16 modelled(_Float16 value) { return modelled(value, u16(0x7FFF)); }

#define ARITHMETIC(Real, fma)                                                                      \
    inline Real sum(Real a, Real b) { return modelled(a + b); }                                    \
    inline Real product(Real a, Real b) { return modelled(a * b); }                                \
    inline Real quotient(Real a, Real b) { return modelled(a / b); }                               \
    inline Real inverse(Real a) { return modelled(1 / a); }                                        \
    inline Real negated(Real a) { return modelled(-a); }                                           \
    inline Real fused(Real a, Real b, Real c) { return modelled(fma(a, b, c)); }
ARITHMETIC(float, __builtin_fmaf)
ARITHMETIC(double, __builtin_fma)
inline double square_root(double a) { return modelled(__builtin_sqrt(a)); }
inline u32 bits_of(float a) { return __builtin_bit_cast(u32, a); }
inline u64 bits_of(double a) { return __builtin_bit_cast(u64, a); }
inline double float_to_double(float a) { return modelled(double(a)); }
inline float double_to_float(double a) { return modelled(float(a)); }
inline float half_to_float(u16 a) { return modelled(float(__builtin_bit_cast(_Float16, a))); }
inline u16 float_to_half(float a) { return __builtin_bit_cast(u16, modelled(_Float16(a))); }
inline u32 smaller(u32 a, u32 b) { return min(a, b); }

// By a comparison of distances, so that it shares nothing with the rounding in formats.cuh.
inline u16 float_to_bfloat(float a) {
    if (a != a) return machine::canonical_nans() ? 0x7FFF : bits_of(a) >> 16 | 0x40;
    const u32 toward_zero = bits_of(a) >> 16, beyond = bits_of(a) & 0xFFFF;
    return toward_zero + (beyond > 0x8000 || (beyond == 0x8000 && toward_zero % 2));
}
#define ROUNDS_PAIRS
inline u32 floats_to_halves(float a, float b) { return float_to_half(a) << 16 | float_to_half(b); }
inline u32 floats_to_bfloats(float a, float b) {
    return float_to_bfloat(a) << 16 | float_to_bfloat(b);
}

// The way in: a kernel called with the driver's array of pointers to its arguments, and a
// description of each parameter: its kind and its size, or for a pointer the size pointed at.
template <class T> struct Parameter {
    static constexpr int kind = T(0.5) ? 'f' : 'i', size = sizeof(T);
};
template <class T> struct Parameter<T *> {
    static constexpr int kind = 'p', size = sizeof(T);
};
template <> struct Parameter<void *> {
    static constexpr int kind = 'p', size = 0;
};
template <> struct Parameter<const void *> : Parameter<void *> {};

template <class... T> const int *describe(void (*)(T...)) {
    static const int description[] = {Parameter<T>::kind << 8 | Parameter<T>::size..., 0};
    return description;
}

template <unsigned long... at> struct Sequence {};
template <class... T, unsigned long... at>
__attribute__((no_sanitize("kernel-address"), noipa)) void
enter(void (*kernel)(T...), void **arguments, Sequence<at...>) {
    kernel(*static_cast<T *>(arguments[at])...);
}
template <class... T> void enter(void (*kernel)(T...), void **arguments) {
    enter(kernel, arguments, Sequence<__integer_pack(sizeof...(T))...>());
}

#define EXPORT(kernel, threads)                                                                    \
    extern "C" int most_threads() { return threads; }                                              \
    extern "C" const int *signature() { return describe(kernel); }                                 \
    extern "C" void entry(void **arguments) { enter(kernel, arguments); }
