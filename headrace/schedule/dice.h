// Random numbers that are the same in every process, whatever its standard library.
#pragma once

#include <cstddef>
#include <random>

namespace headrace::schedule {

// NOLINTNEXTLINE(bugprone-random-generator-seed): every process must draw the same numbers.
class Dice {
 public:
  /// From 0 to `count` - 1.
  int below(size_t count) { return static_cast<int>(engine_() % count); }

  double between(double low, double high) {
    constexpr int kSteps = 1024;
    return low + (high - low) * below(kSteps + 1) / kSteps;
  }

 private:
  std::mt19937 engine_;
};

}  // namespace headrace::schedule
