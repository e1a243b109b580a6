// The first sync point of a call, at which the processes compare what each has been given.
#pragma once

#include <cstdint>

#include "headrace/pipeline/call.h"
#include "headrace/runtime/coordinator.h"

namespace headrace::pipeline {

struct Start {
  uint64_t seed = 0;                  // replicas whose rows are not one batch each get another
  runtime::Messages replicas_inputs;  // if they are
};

/// Throws on all ranks unless they have the same model, modes, arguments and `more` facts.
Start agree_on(const Call& call, runtime::Facts more, runtime::Coordinator& coordinator);

}  // namespace headrace::pipeline
