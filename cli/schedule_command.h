// `headrace schedule`: builds, times and prints one schedule.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/simulate.h"

namespace headrace::cli {

enum class Format : std::uint8_t { timeline, csv, json };

struct ScheduleRequest {
  std::string name;
  int ranks = 0;
  int microbatches = 0;
  /// "F,I,W" or "F,I,W,LATENCY", as typed.
  std::string cost = "1,1,1,0";
  std::optional<double> memory;
  double kept_for_w = schedule::StageCost{}.kept_for_w;
  schedule::Objective objective = schedule::Objective::step;
  Format format = Format::timeline;
};

/// What to print. Throws `ArgumentError` for a request that cannot be met.
std::string run_schedule(const ScheduleRequest& request);

}  // namespace headrace::cli
