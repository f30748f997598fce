// The arithmetic of every element type, bit for bit as in allcomm-reduce.
//
// The kernels are bound by memory, so the operator is a run-time value: that keeps the PTX small,
// and with it the time that the driver takes to compile it on first use.

typedef unsigned long long u64;

enum Op { SUM, PROD, MIN, MAX, AVG, AND, OR, XOR };  // as `Op` in allcomm-types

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

// As `ElementType` in allcomm-types.
#define FOR_EACH_ELEMENT(X)                    \
  X(0, i8, Integer<signed char, unsigned>)     \
  X(1, i16, Integer<short, unsigned>)          \
  X(2, i32, Integer<int, unsigned>)            \
  X(3, i64, Integer<long long, u64>)           \
  X(4, u8, Integer<unsigned char, unsigned>)   \
  X(5, u16, Integer<unsigned short, unsigned>) \
  X(6, u32, Integer<unsigned, unsigned>)       \
  X(7, u64, Integer<u64, u64>)                 \
  X(8, f16, Half)                              \
  X(9, bf16, Brain)                            \
  X(10, f32, Real<float>)                      \
  X(11, f64, Real<double>)                     \
  X(12, complex32, Complex<float>)             \
  X(13, complex64, Complex<double>)
