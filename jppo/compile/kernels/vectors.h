// Vectors and activations. What differs between instruction sets is all here.
//
// Everything has internal linkage, so that the linker never hands the portable kernel a function
// that was compiled for AVX. For the same reason no standard container is used.
#pragma once

#include <cstring>
#include <new>

#include "kernel.h"

#if defined(KERNEL_avx512) || defined(KERNEL_avx2)
#include <immintrin.h>
#elif defined(KERNEL_neon)
#include <arm_neon.h>
#endif

namespace jppo {
namespace {

#if defined(KERNEL_avx512)
constexpr int kLanes = 16, kRegisters = 32;
#elif defined(KERNEL_avx2)
constexpr int kLanes = 8, kRegisters = 16;
#elif defined(KERNEL_neon)
constexpr int kLanes = 4, kRegisters = 32;
#else
constexpr int kLanes = 4, kRegisters = 16;
#endif

inline Size smaller(Size a, Size b) { return a < b ? a : b; }
inline void copy(const float* from, Size count, float* to) { std::memcpy(to, from, 4 * count); }
inline void clear(float* x, Size count) { std::memset(x, 0, 4 * count); }

template <int Lanes>
struct Floats {
  typedef float Type __attribute__((vector_size(4 * Lanes), aligned(4), may_alias));
};
template <>
struct Floats<1> {
  typedef float Type;
};
typedef Floats<kLanes>::Type Vector;
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

template <int Lanes = kLanes>
inline auto load(const float* from) {
  return *reinterpret_cast<const typename Floats<Lanes>::Type*>(from);
}

template <int Lanes = kLanes>
inline void store(float* to, typename Floats<Lanes>::Type value) {
  *reinterpret_cast<typename Floats<Lanes>::Type*>(to) = value;
}

// Memory that starts on a cache line. A small array is on the stack, since an allocation takes as
// long as a small layer. AddressSanitizer gets allocations alone, whose exact ends it knows.
template <class T>
class Scratch {
#if defined(__SANITIZE_ADDRESS__)
  static constexpr Size kOnStack = 1;
#else
  static constexpr Size kOnStack = 20'000 / sizeof(T);
#endif
  static constexpr std::align_val_t kLine{64};
  alignas(64) T small_[kOnStack];

 public:
  explicit Scratch(Size count)
      : data(count > kOnStack ? static_cast<T*>(operator new(count * sizeof(T), kLine)) : small_) {}
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (data != small_) operator delete(data, kLine);
  }
  T* const data;
};

template <int Lanes = kLanes>
inline float add_lanes(typename Floats<Lanes>::Type x) {
  if constexpr (Lanes == 4) {
    return (x[0] + x[2]) + (x[1] + x[3]);
  } else {
    typename Floats<Lanes / 2>::Type halves[2];
    std::memcpy(halves, &x, sizeof x);
    return add_lanes<Lanes / 2>(halves[0] + halves[1]);
  }
}

inline float dot(const float* a, const float* b, Size count) {
  Vector sums = {};
  Size i = 0;
  for (; i + kLanes <= count; i += kLanes) sums += load(a + i) * load(b + i);
  float sum = add_lanes(sums);
  for (; i < count; i++) sum += a[i] * b[i];
  return sum;
}

// A place in several arrays. `at(array)` reads a vector there, and `at(array, vector)` writes one.
struct Whole {
  Size i;
  Vector operator()(const float* from) const { return load(from + i); }
  void operator()(float* to, Vector x) const { store(to + i, x); }
};

// The same for their last elements, which fill only `lanes`. The others are read as zeros.
struct Rest {
  Size i, lanes;
  Vector operator()(const float* from) const {
    Vector x = {};
    std::memcpy(&x, from + i, 4 * lanes);
    return x;
  }
  void operator()(float* to, Vector x) const { std::memcpy(to + i, &x, 4 * lanes); }
};

// `function(at)` for each place in arrays of `count` elements.
template <class Function>
inline void each_vector(Size count, Function function) {
  Size i = 0;
  for (; i + kLanes <= count; i += kLanes) function(Whole{i});
  if (i < count) function(Rest{i, count - i});
}

// out[i] = function(a[i], b[i]). `out` may be one of the inputs.
template <class Function>
inline void map(Size count, const float* a, const float* b, float* out, Function function) {
  each_vector(count, [=](auto at) { at(out, function(at(a), at(b))); });
}

inline bool all_finite(const float* x, Size count) {
  std::uint32_t found = 0, bits;
  for (Size i = 0; i < count; i++) {  // an exponent of all ones overflows into the sign
    std::memcpy(&bits, x + i, sizeof bits);
    found |= (bits & 0x7f800000) + 0x00800000;
  }
  return !(found >> 31);
}

// For each byte, the places of its set bits, and how many there are.
struct SetBits {
  std::uint8_t places[256][8] = {}, counts[256] = {};
  constexpr SetBits() {
    for (int byte = 0; byte < 256; byte++) {
      for (int bit = 0; bit < 8; bit++) {
        if (byte >> bit & 1) places[byte][counts[byte]++] = bit;
      }
    }
  }
};
constexpr SetBits kSetBits;

// Lists the positions where `x` is not 0, and returns their number. It may write 16 further.
inline Size find_nonzero(const float* x, Size count, std::int32_t* positions) {
  Size found = 0, i = 0;
#if defined(KERNEL_avx512)
  __m512i next = _mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15);
  for (; i + 16 <= count; i += 16, next = _mm512_add_epi32(next, _mm512_set1_epi32(16))) {
    const __mmask16 is_set = _mm512_cmpneq_ps_mask(_mm512_loadu_ps(x + i), _mm512_setzero_ps());
    _mm512_storeu_si512(positions + found, _mm512_maskz_compress_epi32(is_set, next));
    found += __builtin_popcount(is_set);
  }
#elif defined(KERNEL_avx2)
  for (__m256i at = {}; i + 8 <= count; i += 8, at = _mm256_add_epi32(at, _mm256_set1_epi32(8))) {
    const unsigned is_set = _mm256_movemask_ps(_mm256_cmp_ps(load(x + i), Vector{}, _CMP_NEQ_UQ));
    const __m256i places = _mm256_cvtepu8_epi32(_mm_loadl_epi64((__m128i*)kSetBits.places[is_set]));
    _mm256_storeu_si256((__m256i*)(positions + found), _mm256_add_epi32(at, places));
    found += __builtin_popcount(is_set);
  }
#elif defined(KERNEL_neon)
  for (const uint16x8_t bits = {1, 2, 4, 8, 16, 32, 64, 128}; i + 8 <= count; i += 8) {
    const uint16x8_t is_zero = vuzp1q_u16(vreinterpretq_u16_u32(vceqzq_f32(vld1q_f32(x + i))),
                                          vreinterpretq_u16_u32(vceqzq_f32(vld1q_f32(x + i + 4))));
    const unsigned is_set = vaddvq_u16(vbicq_u16(bits, is_zero));
    const int16x8_t places = vreinterpretq_s16_u16(vmovl_u8(vld1_u8(kSetBits.places[is_set])));
    vst1q_s32(positions + found, vaddw_s16(vdupq_n_s32(i), vget_low_s16(places)));
    vst1q_s32(positions + found + 4, vaddw_high_s16(vdupq_n_s32(i), places));
    found += kSetBits.counts[is_set];
  }
#endif
  for (; i < count; i++) {
    positions[found] = i;
    found += x[i] != 0;
  }
  return found;
}

// `x` within plus or minus `limit`. NaN passes through. A compiler would take four instructions.
inline Vector clamp(Vector x, float limit) {
#if defined(KERNEL_avx512)
  return _mm512_min_ps(_mm512_set1_ps(limit), _mm512_max_ps(_mm512_set1_ps(-limit), x));
#elif defined(KERNEL_avx2)
  return _mm256_min_ps(_mm256_set1_ps(limit), _mm256_max_ps(_mm256_set1_ps(-limit), x));
#elif defined(KERNEL_neon)
  return vminq_f32(vdupq_n_f32(limit), vmaxq_f32(vdupq_n_f32(-limit), x));
#else
  x = x < -limit ? -limit : x;
  return x > limit ? limit : x;
#endif
}

inline Vector square_root(Vector x) {
#if defined(KERNEL_avx512)
  return _mm512_sqrt_ps(x);
#elif defined(KERNEL_avx2)
  return _mm256_sqrt_ps(x);
#elif defined(KERNEL_neon)
  return vsqrtq_f32(x);
#else
  for (int i = 0; i < kLanes; i++) x[i] = __builtin_sqrtf(x[i]);
  return x;
#endif
}

// exp(x) - 1, with x held within [-87, 87].
//
// With x = n log 2 + r for a whole n, it is 2^n (exp(r) - 1) + 2^n - 1. Since r is small, seven
// terms of its series are exact to the last bit.
inline Vector expm1(Vector x) {
  x = clamp(x, 87);
  constexpr float kRound = 0x1.8p23f + 127;  // leaves n + 127, the exponent of 2^n, in the low bits
  const Vector rounded = x * 0x1.715476p0f + kRound, n = rounded - kRound;
  const Vector r = x - n * 0x1.62e4p-1f - n * 0x1.7f7d1cp-20f;  // log 2, in two parts
  const Vector power = (Vector)((Bits)rounded << 23);
  const Vector rest =
      1 / 2.f +
      r * (1 / 6.f + r * (1 / 24.f + r * (1 / 120.f + r * (1 / 720.f + r * (1 / 5040.f)))));
  return power * (r + r * r * rest) + (power - 1);
}

// A ratio of polynomials, fitted for the least relative error. With rounding that is below 4e-7.
inline Vector tanh(Vector x) {
  x = clamp(x, 8.118014f);  // where the ratio first rounds to 1
  const Vector s = x * x;
  const Vector above =
      ((1.43330317e-8f * s + 2.12993891e-5f) * s + 3.53707885e-3f) * s + 0.134158596f;
  const Vector below =
      ((8.17189118e-7f * s + 3.35377292e-4f) * s + 2.60344930e-2f) * s + 0.467491865f;
  return x * (above * s + 1) / (below * s + 1);
}

inline Vector sigmoid(Vector x) { return x < -87.f ? 0.f : 1 / (2 + expm1(-x)); }

}  // namespace
}  // namespace jppo
