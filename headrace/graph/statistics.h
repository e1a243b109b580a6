// BatchNorm's running statistics, updated apart from the operator that normalises.
#pragma once

#include <optional>
#include <span>

#include "headrace/graph/graph.h"

namespace headrace::graph {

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

}  // namespace headrace::graph
