// Puts a call to the search for layouts: for `mesh="auto"`, and for a dry run.
#pragma once

#include <string>

#include "headrace/graph/capture.h"
#include "headrace/pipeline/call.h"
#include "headrace/pipeline/settings.h"
#include "headrace/runtime/coordinator.h"

namespace headrace::pipeline {

/// Those of a pipeline whose ranks can talk, before its first batch says what the layout will be.
Settings provisional_settings(PipelineOptions options, const std::optional<Group>& launched);

/// What the ranks of a provisional pipeline go on with.
struct Decision {
  Settings settings;
  std::function<void()> shard = [] {};  // the model, in place. All ranks call it.
};

/// Within a call of the `coordinator`, which is null if the ranks are threads. A model that cannot
/// be traced gets a pipeline over all ranks.
Decision choose_layout(const Call& call, graph::Goal goal, const PipelineOptions& options,
                       const Settings& provisional, runtime::Coordinator* coordinator);

/// The call's subject returns the loss.
Plan plan_for_cluster(const Call& call, const Cluster& given, const PipelineOptions& options);

}  // namespace headrace::pipeline
