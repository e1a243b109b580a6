// `Pipeline.save` and `Pipeline.load`, behind either front end.
#pragma once

#include <cstdint>

#include "headrace/checkpoint/checkpoint.h"
#include "headrace/pipeline/engine.h"

namespace headrace::pipeline {

void save(Engine& engine, checkpoint::Request request);

/// Returns the steps, from which the engine counts on.
int64_t load(Engine& engine, checkpoint::Request request);

}  // namespace headrace::pipeline
