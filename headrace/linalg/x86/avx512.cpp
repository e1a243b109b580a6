// Compiled for AVX-512, which has 32 registers.
#include "headrace/linalg/instruction_set.h"

namespace headrace::linalg {
namespace {

struct Avx512 {
  using Floats = float __attribute__((vector_size(64)));
  using Bits = unsigned __attribute__((vector_size(64)));
  static constexpr int64_t kVectors = 4;
};

}  // namespace

extern const Routines kAvx512Routines = routines_for<Avx512>();

}  // namespace headrace::linalg
