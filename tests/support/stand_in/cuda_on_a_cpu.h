// Enough of CUDA to run the generated kernels on a CPU. The lanes of a warp take turns, and change at each shuffle.
#define __global__
#define __device__
struct Place { unsigned x; };
static thread_local Place threadIdx, blockIdx, blockDim;

#define MATH(name) \
  inline float name(float x) { return __builtin_##name##f(x); } \
  inline double name(double x) { return __builtin_##name(x); }
#define MATH2(name) \
  inline float name(float x, float y) { return __builtin_##name##f(x, y); } \
  inline double name(double x, double y) { return __builtin_##name(x, y); }
MATH(exp) MATH(log) MATH(log1p) MATH(sqrt) MATH(sin) MATH(cos) MATH(tanh) MATH(erf)
MATH(floor) MATH(ceil) MATH(rint) MATH(fabs) MATH2(pow) MATH2(fmod)
inline float __int_as_float(int bits) { return __builtin_bit_cast(float, bits); }

template <class Bits, int EXPONENT, int MANTISSA, bool HAS_INFINITY> struct Narrow {
  static constexpr int BIAS = (1 << (EXPONENT - 1)) - 1, SIGN = 1 << (EXPONENT + MANTISSA), ONE = 1 << MANTISSA;
  static constexpr int BEYOND = HAS_INFINITY ? SIGN - ONE : SIGN - 1;
  Bits bits;
  Narrow() = default;
  explicit Narrow(float x) {
    int power = x == 0 ? 1 - BIAS : __builtin_ilogbf(x);
    power = power < 1 - BIAS ? 1 - BIAS : power > 200 ? 200 : power;
    const double code = (power + BIAS - 1) * ONE + rint(__builtin_ldexp(fabs(x), MANTISSA - power));
    const int largest = HAS_INFINITY ? BEYOND : BEYOND - 1;
    bits = (x != x ? SIGN - 1 : code > largest ? largest : (int)code) | (__builtin_signbit(x) ? SIGN : 0);
  }
  explicit operator float() const {
    const int code = bits & (SIGN - 1), field = code / ONE;
    const float size = code < BEYOND ? __builtin_ldexpf(code % ONE + (field ? ONE : 0), (field ? field : 1) - BIAS - MANTISSA)
                       : HAS_INFINITY && code == BEYOND ? __builtin_inff() : __builtin_nanf("");
    return bits & SIGN ? -size : size;
  }
};
using __half = Narrow<unsigned short, 5, 10, true>;
using __nv_bfloat16 = Narrow<unsigned short, 8, 7, true>;
using __nv_fp8_e4m3 = Narrow<unsigned char, 4, 3, false>;

static void call(void** arguments);

#ifdef HAS_SHUFFLES
#include <ucontext.h>
static thread_local struct {
  ucontext_t main, lanes[32];
  char stacks[32][1 << 16];
  double offered[2][32];
  int shuffles[32];
  bool done[32];
  void** arguments;
} warp;

template <class T> T __shfl_xor_sync(unsigned, T x, int mask) {
  const int lane = threadIdx.x % 32, turn = warp.shuffles[lane]++ % 2;
  warp.offered[turn][lane] = x;
  swapcontext(&warp.lanes[lane], &warp.main);
  if (warp.shuffles[lane ^ mask] < warp.shuffles[lane]) __builtin_trap();
  return (T)warp.offered[turn][lane ^ mask];
}

static void run_warp(unsigned first, void** arguments) {
  warp.arguments = arguments;
  for (int lane = 0; lane < 32; ++lane) {
    getcontext(&warp.lanes[lane]);
    warp.lanes[lane].uc_stack = {warp.stacks[lane], 0, sizeof warp.stacks[lane]};
    warp.lanes[lane].uc_link = &warp.main;
    warp.shuffles[lane] = warp.done[lane] = 0;
    makecontext(&warp.lanes[lane], [] { call(warp.arguments); warp.done[threadIdx.x % 32] = true; }, 0);
  }
  while (!warp.done[0])
    for (int lane = 0; lane < 32; ++lane)
      if (!warp.done[lane]) threadIdx.x = first + lane, swapcontext(&warp.main, &warp.lanes[lane]);
}
#else
template <class T> T __shfl_xor_sync(unsigned, T, int) { __builtin_trap(); }
static void run_warp(unsigned first, void** arguments) {
  for (threadIdx.x = first; threadIdx.x < first + 32; ++threadIdx.x) call(arguments);
}
#endif

extern "C" void launch(unsigned blocks, unsigned threads, void** arguments) {
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
    for (unsigned first = 0; first < threads; first += 32) run_warp(first, arguments);
}
