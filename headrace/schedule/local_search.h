// Searches for a shorter schedule: over placements and policies, and by moving single actions.
#pragma once

#include <cstddef>
#include <random>
#include <vector>

#include "headrace/schedule/problem.h"

namespace headrace::schedule {

// Random numbers that are the same in every process, whatever its standard library.

// NOLINTNEXTLINE(bugprone-random-generator-seed): every process must draw the same numbers.
class SeededRandom {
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

// Searches over placements and the list scheduler's policy.

/// The best of up to `runs` runs of the list scheduler. Starts from `placements`, and from `model`
/// if it has one of them. Stops on reaching the length `enough`.
Draft tune(const Problem& problem, const std::vector<StageRanks>& placements, Draft model, int runs,
           double enough);

// Shortens a schedule by moving single actions along its critical path.

/// The best draft found in up to `runs` timings, never worse than `draft`. It runs I and W apart.
/// Stops once no order on the placement can be shorter.
Draft polish(const Problem& problem, Draft draft, int runs);

}  // namespace headrace::schedule
