// The PTX primitives. This is the one file that the emulator replaces.
//
// CuPy compiles with -ftz=true whatever it is told, so every float32 operation is inline PTX, which
// the flag does not reach. Elsewhere a float is only copied, or compared as an integer.

#define INLINE __device__ __forceinline__

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// The threads that a processor can hold. Launch bounds that ask for more are ignored.
#if __CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000 || __CUDA_ARCH__ == 1030
#define PROCESSOR_THREADS 2048
#elif __CUDA_ARCH__ == 750
#define PROCESSOR_THREADS 1024
#else
#define PROCESSOR_THREADS 1536
#endif

// Whether float64 is nearly as fast as float32. Elsewhere it is 32 times as slow or more.
#define FAST_FLOAT64 (__CUDA_ARCH__ == 800 || __CUDA_ARCH__ == 900 || __CUDA_ARCH__ == 1000)

// Polls and publishes. A pointer reaches shared and global memory alike, in the device's scope,
// which includes the block's. An offset reaches shared memory alone, and does so faster.
#define RELAXED_LOAD(type, Word, constraint, space, Address, address_constraint)                   \
    INLINE void load_relaxed(Address address, Word &word) {                                        \
        asm volatile("ld.relaxed." space "." #type " %0, [%1];"                                    \
                     : "=" constraint(word)                                                        \
                     : address_constraint(address)                                                 \
                     : "memory");                                                                  \
    }
#define RELAXED_STORE(type, Word, constraint, space, Address, address_constraint)                  \
    INLINE void store_relaxed(Address address, Word word) {                                        \
        asm volatile("st.relaxed." space "." #type " [%0], %1;"                                    \
                     :                                                                             \
                     : address_constraint(address), constraint(word)                               \
                     : "memory");                                                                  \
    }
#define IN_BOTH_MEMORIES(ACCESS, type, Word, constraint)                                           \
    ACCESS(type, Word, constraint, "gpu", const void *, "l")                                       \
    ACCESS(type, Word, constraint, "cta.shared", u32, "r")
enum Extended : int {};  // 16 bits in a whole register, which their sign bit fills up.
IN_BOTH_MEMORIES(RELAXED_LOAD, s16, Extended, "r")
IN_BOTH_MEMORIES(RELAXED_LOAD, u32, u32, "r")
IN_BOTH_MEMORIES(RELAXED_LOAD, u64, u64, "l")
IN_BOTH_MEMORIES(RELAXED_STORE, u16, u16, "h")
IN_BOTH_MEMORIES(RELAXED_STORE, u32, u32, "r")
IN_BOTH_MEMORIES(RELAXED_STORE, u64, u64, "l")

#define BINARY(name, instruction, To, to, From, from)                                              \
    INLINE To name(From a, From b) {                                                               \
        To result;                                                                                 \
        asm(instruction " %0, %1, %2;" : "=" to(result) : from(a), from(b));                       \
        return result;                                                                             \
    }
#define UNARY(name, instruction, To, to, From, from)                                               \
    INLINE To name(From a) {                                                                       \
        To result;                                                                                 \
        asm(instruction " %0, %1;" : "=" to(result) : from(a));                                    \
        return result;                                                                             \
    }
#define ARITHMETIC(Real, type, constraint)                                                         \
    BINARY(sum, "add.rn." type, Real, constraint, Real, constraint)                                \
    BINARY(product, "mul.rn." type, Real, constraint, Real, constraint)                            \
    BINARY(quotient, "div.rn." type, Real, constraint, Real, constraint)                           \
    UNARY(inverse, "rcp.rn." type, Real, constraint, Real, constraint)                             \
    UNARY(negated, "neg." type, Real, constraint, Real, constraint)                                \
    INLINE Real fused(Real a, Real b, Real c) {                                                    \
        Real result;                                                                               \
        asm("fma.rn." type " %0, %1, %2, %3;"                                                      \
            : "=" constraint(result)                                                               \
            : constraint(a), constraint(b), constraint(c));                                        \
        return result;                                                                             \
    }
ARITHMETIC(float, "f32", "f")
ARITHMETIC(double, "f64", "d")
UNARY(square_root, "sqrt.rn.f64", double, "d", double, "d")
UNARY(float_to_double, "cvt.f64.f32", double, "d", float, "f")
UNARY(double_to_float, "cvt.rn.f32.f64", float, "f", double, "d")
UNARY(half_to_float, "cvt.f32.f16", float, "f", u16, "h")

// From sm_80 on, two numbers can be rounded at once, and sooner than one. The first goes on top.
#if __CUDA_ARCH__ >= 800
#define ROUNDS_PAIRS
BINARY(floats_to_halves, "cvt.rn.f16x2.f32", u32, "r", float, "f")
BINARY(floats_to_bfloats, "cvt.rn.bf16x2.f32", u32, "r", float, "f")
#else
UNARY(float_to_half, "cvt.rn.f16.f32", u16, "h", float, "f")
#endif

// Opaque, or the optimiser turns work on these bits back into floating-point operations. Those
// flush a float32, and abs.f64 leaves a NaN's sign alone.
UNARY(bits_of, "mov.b32", u32, "r", float, "f")
UNARY(bits_of, "mov.b64", u64, "l", double, "d")

// Opaque too, or a minimum with a constant near all ones becomes a comparison and a selection.
BINARY(smaller, "min.u32", u32, "r", u32, "r")

// The block's shared memory. A kernel asks for one type.
template <class T> INLINE T &shared_memory() {
    __shared__ T contents;
    return contents;
}

INLINE u32 shared_offset(const void *pointer) { return __cvta_generic_to_shared(pointer); }

// The value itself, computed by now. Left alone, the optimiser moves work to where it is used,
// which is inside or after a wait.
INLINE u32 pinned(u32 value) {
    asm volatile("" : "+r"(value));
    return value;
}
template <class T> INLINE T *pinned(T *pointer) {
    asm volatile("" : "+l"(pointer));
    return pointer;
}

// A pinned pointer to global memory. Each address that is reached from it takes one instruction.
template <class T> INLINE const T *pinned_global(const T *pointer) {
    pointer = pinned(pointer);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

// A hint that the cache line at this global address will soon be read.
INLINE void prefetch(const void *address) {
    asm volatile("prefetch.global.L2 [%0];" : : "l"(address));
}
