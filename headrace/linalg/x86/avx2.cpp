// Compiled for AVX2 and FMA, which has 16 registers.
#include "headrace/linalg/instruction_set.h"

namespace headrace::linalg {
namespace {

struct Avx2 {
  using Floats = float __attribute__((vector_size(32)));
  using Bits = unsigned __attribute__((vector_size(32)));
  static constexpr int64_t kVectors = 2;
};

}  // namespace

extern const Routines kAvx2Routines = routines_for<Avx2>();

}  // namespace headrace::linalg
