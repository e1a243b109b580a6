// One stage of a model, called on its own. graph/stage_capture.h says what it takes and returns.
#pragma once

#include <vector>

#include "headrace/graph/stage_capture.h"
#include "headrace/pipeline/call.h"

namespace headrace::pipeline {

// In both, `example` is a call of the whole model, which is one micro-batch.

std::vector<graph::StageSignature> find_stages(const Call& example);

/// For `Engine::forward`, on an engine of one rank that serves no other stage.
Call stage_call(const Call& example, int stage, const graph::Tensors& inputs);

}  // namespace headrace::pipeline
