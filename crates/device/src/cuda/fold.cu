// The left fold on the GPU, bit for bit as in allcomm-reduce, and packing. After a change, run `cargo xtask codegen`.
//
// The kernels are bound by memory, so the operator is a run-time value: that keeps the PTX small,
// and with it the time that the driver takes to compile it on first use.

typedef unsigned long long u64;

enum Op { SUM, PROD, MIN, MAX, AVG, AND, OR, XOR };  // as `Op` in allcomm-types

struct Operands {  // as `Operands` in kernels.rs
  const char* sources[64];
  char* destinations[64];
  u64 stride;  // if not 0, source i is sources[0] + i * stride
  u64 bytes;
  u64 vector_bytes;  // this prefix moves 16 bytes at a time
  unsigned source_count, destination_count, op;
};

__device__ inline float either(float a, float b) {
  return __uint_as_float(__float_as_uint(a) | __float_as_uint(b));
}
__device__ inline double either(double a, double b) {
  return __longlong_as_double(__double_as_longlong(a) | __double_as_longlong(b));
}
__device__ inline float both(float a, float b) {
  return __uint_as_float(__float_as_uint(a) & __float_as_uint(b));
}
__device__ inline double both(double a, double b) {
  return __longlong_as_double(__double_as_longlong(a) & __double_as_longlong(b));
}
__device__ inline float canonical(float x) { return x != x ? __uint_as_float(0x7fc00000u) : x; }
__device__ inline double canonical(double x) {
  return x != x ? __longlong_as_double(0x7ff8000000000000ll) : x;
}

// Each rule names a type in memory and a type to accumulate in. `Bits` is unsigned, so it wraps.
template <typename T, typename Bits> struct Integer {
  typedef T Stored;
  typedef T Wide;
  __device__ static T widen(T x) { return x; }
  __device__ static T narrow(T x, unsigned, unsigned) { return x; }
  __device__ static T combine(T a, T b, unsigned op) {
    switch (op) {
      case SUM: return (T)((Bits)a + (Bits)b);
      case PROD: return (T)((Bits)a * (Bits)b);
      case MIN: return a < b ? a : b;
      case MAX: return a < b ? b : a;
      case AND: return a & b;
      case OR: return a | b;
      default: return a ^ b;
    }
  }
};

template <typename T> struct Real {
  typedef T Stored;
  typedef T Wide;
  __device__ static T widen(T x) { return x; }
  __device__ static T narrow(T x, unsigned op, unsigned ranks) {
    return canonical(op == AVG ? x / (T)ranks : x);
  }
  __device__ static T combine(T a, T b, unsigned op) {
    if (op == SUM || op == AVG) return a + b;
    if (op == PROD) return a * b;
    if (a == b) return op == MIN ? either(a, b) : both(a, b);  // orders -0 below +0
    return a != a || (op == MIN ? a < b : a > b) ? a : b;
  }
};

struct Half : Real<float> {
  typedef unsigned short Stored;
  __device__ static float widen(Stored x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
  }
  __device__ static Stored narrow(float x, unsigned op, unsigned ranks) {
    x = Real::narrow(x, op, ranks);
    Stored bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
    return x != x ? 0x7e00 : bits;
  }
};

struct Brain : Real<float> {
  typedef unsigned short Stored;
  __device__ static float widen(Stored x) { return __uint_as_float((unsigned)x << 16); }
  __device__ static Stored narrow(float x, unsigned op, unsigned ranks) {
    unsigned bits = __float_as_uint(Real::narrow(x, op, ranks));
    return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // to nearest, ties to even
  }
};

template <typename T> struct Complex {
  struct Stored { T re, im; };
  typedef Stored Wide;
  __device__ static Wide widen(Stored z) { return z; }
  __device__ static Stored narrow(Wide z, unsigned op, unsigned ranks) {
    return {Real<T>::narrow(z.re, op, ranks), Real<T>::narrow(z.im, op, ranks)};
  }
  __device__ static Wide combine(Wide a, Wide b, unsigned op) {
    if (op == PROD) return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re};
    return {a.re + b.re, a.im + b.im};
  }
};

// Folds bytes [begin, end), each thread taking N elements at a time in one access of type Access.
template <typename Rule, int N, typename Access>
__device__ __forceinline__ void fold_range(const Operands& operands, u64 begin, u64 end) {
  union Group { Access access; typename Rule::Stored elements[N]; };
  const u64 first = blockIdx.x * (u64)blockDim.x + threadIdx.x, threads = gridDim.x * (u64)blockDim.x;
  for (u64 at = begin + first * sizeof(Access); at < end; at += threads * sizeof(Access)) {
    Group group;
    typename Rule::Wide totals[N];
    group.access = *(const Access*)(operands.sources[0] + at);
#pragma unroll
    for (int i = 0; i < N; i++) totals[i] = Rule::widen(group.elements[i]);
#pragma unroll 1
    for (unsigned s = 1; s < operands.source_count; s++) {
      const char* source = operands.stride ? operands.sources[0] + s * operands.stride : operands.sources[s];
      group.access = *(const Access*)(source + at);
#pragma unroll
      for (int i = 0; i < N; i++)
        totals[i] = Rule::combine(totals[i], Rule::widen(group.elements[i]), operands.op);
    }
#pragma unroll
    for (int i = 0; i < N; i++) group.elements[i] = Rule::narrow(totals[i], operands.op, operands.source_count);
#pragma unroll 1
    for (unsigned d = 0; d < operands.destination_count; d++)
      *(Access*)(operands.destinations[d] + at) = group.access;
  }
}

#define KERNEL(name, ...)                                                                   \
  extern "C" __global__ void fold_##name(const Operands operands) {                         \
    typedef __VA_ARGS__ Rule;                                                               \
    fold_range<Rule, 16 / sizeof(Rule::Stored), uint4>(operands, 0, operands.vector_bytes); \
    fold_range<Rule, 1, Rule::Stored>(operands, operands.vector_bytes, operands.bytes);     \
  }

KERNEL(i8, Integer<signed char, unsigned>)
KERNEL(i16, Integer<short, unsigned>)
KERNEL(i32, Integer<int, unsigned>)
KERNEL(i64, Integer<long long, u64>)
KERNEL(u8, Integer<unsigned char, unsigned>)
KERNEL(u16, Integer<unsigned short, unsigned>)
KERNEL(u32, Integer<unsigned, unsigned>)
KERNEL(u64, Integer<u64, u64>)
KERNEL(f16, Half)
KERNEL(bf16, Brain)
KERNEL(f32, Real<float>)
KERNEL(f64, Real<double>)
KERNEL(complex32, Complex<float>)
KERNEL(complex64, Complex<double>)

struct Listed {  // as `Listed` in driver.rs
  char* scattered;
  const u64* indices;
  char* packed;
  u64 count;
  unsigned size;
  bool packs;
};

template <typename Word> __device__ __forceinline__ void copy_words(const Listed& listed) {
  const u64 first = blockIdx.x * (u64)blockDim.x + threadIdx.x, threads = gridDim.x * (u64)blockDim.x;
  for (u64 at = first; at < listed.count; at += threads) {
    Word* scattered = (Word*)(listed.scattered + listed.indices[at] * listed.size);
    Word* packed = (Word*)(listed.packed + at * listed.size);
    Word *src = listed.packs ? scattered : packed, *dst = listed.packs ? packed : scattered;
#pragma unroll 1
    for (unsigned word = 0; word < listed.size / sizeof(Word); word++) dst[word] = src[word];
  }
}

extern "C" __global__ void copy_listed(const Listed listed) {
  const u64 bits = (u64)listed.scattered | (u64)listed.packed | listed.size;
  if (bits % 8 == 0) copy_words<u64>(listed);
  else if (bits % 4 == 0) copy_words<unsigned>(listed);
  else copy_words<char>(listed);
}
