#include "headrace/linalg/routines.h"

#include <array>
#include <vector>

namespace headrace::linalg {

#ifdef __x86_64__
extern const Routines kAvx2Routines;
extern const Routines kAvx512Routines;

const Routines* routines() {
  if (__builtin_cpu_supports("avx512f")) return &kAvx512Routines;
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") ? &kAvx2Routines : nullptr;
}
#else
const Routines* routines() { return nullptr; }
#endif

float* scratch(size_t floats) {
  constexpr size_t kFloats = 16;
  struct alignas(kFloats * sizeof(float)) Line {
    std::array<float, kFloats> floats;
  };
  thread_local std::vector<Line> lines;
  if (lines.size() * kFloats < floats) lines.resize((floats / kFloats) + 1);
  return reinterpret_cast<float*>(lines.data());
}

}  // namespace headrace::linalg
