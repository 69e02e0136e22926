// The PTX primitives. This is the one file that the emulator replaces.
//
// CuPy compiles with -ftz=true whatever it is told, so every float32 operation is inline PTX, which
// the flag does not reach. Elsewhere a float is only copied, or compared as an integer.

#define INLINE __device__ __forceinline__

typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// A generic address reaches shared and global memory alike, so lanes that wait on either stay
// together. The device's scope includes the block's.
#define RELAXED_ACCESS(Word, type, constraint)                                                     \
    INLINE Word load_relaxed(const Word *address) {                                                \
        Word word;                                                                                 \
        asm volatile("ld.relaxed.gpu." type " %0, [%1];"                                           \
                     : "=" constraint(word)                                                        \
                     : "l"(address)                                                                \
                     : "memory");                                                                  \
        return word;                                                                               \
    }                                                                                              \
    INLINE void store_relaxed(Word *address, Word word) {                                          \
        asm volatile("st.relaxed.gpu." type " [%0], %1;"                                           \
                     :                                                                             \
                     : "l"(address), constraint(word)                                              \
                     : "memory");                                                                  \
    }
RELAXED_ACCESS(u16, "u16", "h")
RELAXED_ACCESS(u32, "u32", "r")
RELAXED_ACCESS(u64, "u64", "l")

#define BINARY(name, instruction, Real, constraint)                                                \
    INLINE Real name(Real a, Real b) {                                                             \
        Real result;                                                                               \
        asm(instruction " %0, %1, %2;" : "=" constraint(result) : constraint(a), constraint(b));   \
        return result;                                                                             \
    }
#define UNARY(name, instruction, To, to, From, from)                                               \
    INLINE To name(From a) {                                                                       \
        To result;                                                                                 \
        asm(instruction " %0, %1;" : "=" to(result) : from(a));                                    \
        return result;                                                                             \
    }
#define ARITHMETIC(Real, type, constraint)                                                         \
    BINARY(sum, "add.rn." type, Real, constraint)                                                  \
    BINARY(product, "mul.rn." type, Real, constraint)                                              \
    BINARY(quotient, "div.rn." type, Real, constraint)                                             \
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
UNARY(float_to_double, "cvt.f64.f32", double, "d", float, "f")
UNARY(double_to_float, "cvt.rn.f32.f64", float, "f", double, "d")
UNARY(half_to_float, "cvt.f32.f16", float, "f", u16, "h")
UNARY(float_to_half, "cvt.rn.f16.f32", u16, "h", float, "f")

// Opaque, or the optimiser turns a test of these bits back into a float32 operation, which flushes.
UNARY(bits_of, "mov.b32", u32, "r", float, "f")

// The block's dynamic shared memory.
INLINE void *shared_memory() {
    extern __shared__ u64 shared_words[];
    return shared_words;
}
