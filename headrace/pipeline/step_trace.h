// A step's measured timeline, and its picture.
#pragma once

#include <filesystem>

#include "headrace/pipeline/plan.h"
#include "headrace/schedule/simulate.h"

namespace headrace::pipeline {

struct StepTrace {
  schedule::Timeline timeline;
  int microbatches = 0;  // a small batch has fewer than its schedule

  /// As `schedule::write_trace`, with each stage named for its parameters.
  void write(const std::filesystem::path& path, const Plan& plan) const;
};

}  // namespace headrace::pipeline
