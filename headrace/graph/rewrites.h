// Operators that capture records as others, because their schema hides what they do or because a
// guard on them would be needlessly strict.
#pragma once

#include <optional>
#include <span>

#include "headrace/graph/capture.h"
#include "headrace/graph/graph.h"

namespace headrace::graph {

// BatchNorm's running statistics, updated apart from the operator that normalises.

/// By channel.
struct Moments {
  at::Tensor mean;
  at::Tensor variance;  // biased
  double count = 0;
};

Moments moments_of(const at::Tensor& input);

/// Those of all the parts together, in double precision.
Moments pooled(std::span<const Moments> parts);

struct RunningStatistics {
  at::Tensor mean;  // either may be undefined
  at::Tensor variance;
  double momentum = 0;

  void update(const Moments& moments) const;
};

/// Those that the call would update, if it is to one of BatchNorm's kernels.
std::optional<RunningStatistics> running_statistics(const Operator& op, const Stack& arguments);

void drop_running_statistics(const Operator& op, Stack& arguments);

class Recorder;

/// Returns true if the stack now holds the results. Otherwise the operator is still to be recorded,
/// with the arguments that the stack now holds.
bool rewrite(const Operator& op, Stack& stack, Recorder& recorder);

/// Above autograd, calls other operators in this one's place. Returns whether it did.
bool decompose(const Operator& op, Stack& stack, const Tracing& tracing);

}  // namespace headrace::graph
