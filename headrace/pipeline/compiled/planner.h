// Chooses the cut and the schedule from a model's first capture.
#pragma once

#include "headrace/graph/cut.h"
#include "headrace/pipeline/compiled/devices.h"
#include "headrace/pipeline/compiled/memory.h"
#include "headrace/pipeline/plan.h"
#include "headrace/pipeline/settings.h"

namespace headrace::pipeline {

struct CompiledLayout {
  graph::Cut cut;
  Plan plan;
  StageDevices devices;
  std::shared_ptr<MemoryPlans> memory;
};

/// Throws `ArgumentError` if the model cannot give the stages that the ranks need.
CompiledLayout make_layout(const graph::Capture& capture, const Settings& settings);

}  // namespace headrace::pipeline
