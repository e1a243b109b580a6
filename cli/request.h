// The options that `headrace schedule` and `headrace check` share.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/simulate.h"

namespace headrace::cli {

struct TimingRequest {
  /// "F,I,W" or "F,I,W,LATENCY", as typed.
  std::string cost = "1,1,1,0";
  std::optional<double> memory;
  double kept_for_w = schedule::StageCost{}.kept_for_w;
  schedule::Objective objective = schedule::Objective::step;
};

enum class Format : std::uint8_t { timeline, csv, json, svg, trace };

struct OutputRequest {
  Format format = Format::timeline;
  /// For `svg` and `trace`.
  std::filesystem::path file;
};

}  // namespace headrace::cli
