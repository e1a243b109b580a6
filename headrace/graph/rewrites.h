// Operators that capture records as others, because their schema hides what they do or because a
// guard on them would be needlessly strict.
#pragma once

#include "headrace/graph/capture.h"

namespace headrace::graph {

class Recorder;

/// Returns true if the stack now holds the results. Otherwise the operator is still to be recorded,
/// with the arguments that the stack now holds.
bool rewrite(const Operator& op, Stack& stack, Recorder& recorder);

/// Above autograd, calls other operators in this one's place. Returns whether it did.
bool decompose(const Operator& op, Stack& stack, const Tracing& tracing);

}  // namespace headrace::graph
