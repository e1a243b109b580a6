// The table of CUDA expressions, one for each opcode, and what they call.
#include "headrace/codegen/cuda_instructions.h"

#include <array>

#include "headrace/base/text.h"
#include "headrace/codegen/cuda_emitter.h"
#include "headrace/codegen/opcodes.h"
#include "headrace/codegen/source_writer.h"

namespace headrace::codegen {
namespace {

struct CudaSpelling {
  Opcode opcode;
  std::string_view pattern;
};

constexpr auto kCudaSpellings = std::to_array<CudaSpelling>({
    {Opcode::load, "load(inN)"},
    {Opcode::scalar, "to_V(__longlong_as_double(scalars[N]))"},
    {Opcode::cast, "to_V(A)"},
    {Opcode::neg, "negated(A)"},
    {Opcode::abs, "magnitude(A)"},
    {Opcode::sqrt, "sqrt(A)"},
    {Opcode::exp, "exp(A)"},
    {Opcode::expm1, "expm1(A)"},
    {Opcode::log, "log(A)"},
    {Opcode::log1p, "log1p(A)"},
    {Opcode::sin, "sin(A)"},
    {Opcode::cos, "cos(A)"},
    {Opcode::tanh, "tanh(A)"},
    {Opcode::erf, "erf(A)"},
    {Opcode::sigmoid, "1 / (1 + exp(-A))"},
    {Opcode::add, "wrapping(A) + wrapping(B)"},
    {Opcode::sub, "wrapping(A) - wrapping(B)"},
    {Opcode::mul, "wrapping(A) * wrapping(B)"},
    {Opcode::div, "A / B"},
    {Opcode::maximum, "A > B || A != A ? A : B"},
    {Opcode::minimum, "A < B || A != A ? A : B"},
    {Opcode::less, "A < B"},
    {Opcode::less_equal, "A <= B"},
    {Opcode::equal, "A == B"},
    {Opcode::not_equal, "A != B"},
    {Opcode::logical_not, "inverted(A)"},
    {Opcode::logical_and, "A & B"},
    {Opcode::logical_or, "A | B"},
    {Opcode::logical_xor, "A ^ B"},
    {Opcode::row_sum, "sum_of<V>()"},
    {Opcode::row_max, "max_of<V>()"},
    {Opcode::select, "A ? B : C"},
});
static_assert(lists_every_opcode(kCudaSpellings));

// A narrow type is held widened. Signed overflow is undefined, so integers compute as unsigned.
constexpr std::string_view kCudaValues = R"(
#define DEVICE __device__ __forceinline__
typedef long long int64;
typedef float f32, bf16, f16;
typedef double f64;
typedef bool boolean;
typedef int i32, i8, u8, i16;
typedef int64 i64;
struct bf16_bits { unsigned short bits; };
struct f16_bits { unsigned short bits; };
template <int count> struct Arguments { int64 words[count]; };

DEVICE int64 thread_in_grid() { return (int64)blockIdx.x * blockDim.x + threadIdx.x; }
DEVICE int64 grid_size() { return (int64)gridDim.x * blockDim.x; }

template <class T> DEVICE T load(T* p) { return *p; }
template <class T, class V> DEVICE void store(T* p, V x) { *p = (T)x; }
DEVICE float load(bf16_bits* p) { return __uint_as_float((unsigned)p->bits << 16); }
DEVICE void store(bf16_bits* p, float x) {
  const unsigned bits = __float_as_uint(x);
  p->bits = x == x ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : 0x7fc0;
}
DEVICE float load(f16_bits* p) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(p->bits));
  return x;
}
DEVICE void store(f16_bits* p, float x) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(p->bits) : "f"(x)); }

template <class T> DEVICE float rounded(float x) {
  T narrow;
  store(&narrow, x);
  return load(&narrow);
}
#define to_f32(x) (float)(x)
#define to_f64(x) (double)(x)
#define to_boolean(x) ((x) != 0)
#define to_i32(x) (int)(x)
#define to_i64(x) (int64)(x)
#define to_bf16(x) rounded<bf16_bits>((float)(x))
#define to_f16(x) rounded<f16_bits>((float)(x))
#define to_i8(x) (signed char)(int)(x)
#define to_u8(x) (unsigned char)(int)(x)
#define to_i16(x) (short)(int)(x)

template <class T> DEVICE T wrapping(T x) { return x; }
DEVICE unsigned wrapping(int x) { return x; }
DEVICE unsigned long long wrapping(int64 x) { return x; }
template <class T> DEVICE T negated(T x) { return -wrapping(x); }
template <class T> DEVICE T magnitude(T x) { return x < 0 ? negated(x) : x + 0; }
template <class T> DEVICE T inverted(T x) { return ~x; }
DEVICE bool inverted(bool x) { return !x; }
)";

// A thread keeps apart what its additions round away (Knuth's two-sum). The threads' results then
// meet as a tree.
constexpr std::string_view kCudaReductions = R"(
template <class T> struct sum_of {
  T total = 0, error = 0;
  DEVICE void add(T x) {
    const T sum = total + x, taken = sum - total;
    error += (total - (sum - taken)) + (x - taken);
    total = sum;
  }
  DEVICE T result() const { return error == error ? total + error : total; }
  static DEVICE T combine(T a, T b) { return a + b; }
};
template <class T> struct max_of {
  T most = __uint_as_float(0xff800000);
  DEVICE void add(T x) { most = combine(most, x); }
  DEVICE T result() const { return most; }
  static DEVICE T combine(T a, T b) { return a > b || a != a ? a : b; }
};
template <template <class> class R, class T> DEVICE T across_block(const R<T>& own) {
  __shared__ T parts[MOST_THREADS];
  parts[threadIdx.x] = own.result();
  __syncthreads();
  for (unsigned half = blockDim.x / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) parts[threadIdx.x] = R<T>::combine(parts[threadIdx.x], parts[threadIdx.x + half]);
    __syncthreads();
  }
  const T all = parts[0];
  __syncthreads();
  return all;
}
)";

}  // namespace

std::string_view cuda_element_type(Type type) {
  constexpr auto kElementTypes = std::to_array<std::string_view>({
      "float",
      "double",
      "bool",
      "int",
      "int64",
      "bf16_bits",
      "f16_bits",
      "signed char",
      "unsigned char",
      "short",
  });
  return kElementTypes.at(static_cast<size_t>(type));
}

std::string cuda_expression(const Instruction& instruction) {
  return spell(kCudaSpellings.at(static_cast<size_t>(instruction.opcode)).pattern, instruction,
               [](int value) { return concat("v", value); });
}

std::string cuda_prelude() {
  return concat("#define MOST_THREADS ", kCudaThreads, kCudaValues, kCudaReductions);
}

}  // namespace headrace::codegen
