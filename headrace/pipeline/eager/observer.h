// Watches one micro-batch in one eager stage: seeds its random operators, follows its rows and
// sets BatchNorm's statistics aside.
#pragma once

#include <optional>
#include <unordered_set>
#include <vector>

#include "headrace/dispatch/random.h"
#include "headrace/graph/rewrites.h"
#include "headrace/pipeline/eager/access.h"
#include "headrace/pipeline/eager/arguments.h"
#include "headrace/pipeline/eager/dry_run.h"
#include "headrace/pipeline/eager/recomputation.h"
#include "headrace/pipeline/eager/rows.h"

namespace headrace::pipeline {

/// Whether an observer may look at an operator with these arguments. torch.compile's stand-ins and
/// tensor subclasses answer even a question about their shape with an operator.
bool computes_plainly(const dispatch::Stack& stack);

struct DeferredStatistics {
  graph::RunningStatistics running;
  graph::Moments moments;
};

class StageObserver final : public dispatch::Observer {
 public:
  /// `deferred` holds the identities of the running means that are updated after the step.
  StageObserver(uint64_t seed, const std::unordered_set<const void*>& deferred)
      : seeding(seed), deferred_(deferred) {}

  void observe(const dispatch::Operator& op, dispatch::Stack& stack,
               dispatch::Proceed proceed) override;

  dispatch::Seeding seeding;
  Replicas* replicas = nullptr;
  const ParameterAccess* access = nullptr;
  StageArguments* arguments = nullptr;
  RowTracker* rows = nullptr;
  LargeResults* large_results = nullptr;  // only with `rows`
  std::optional<RunDigest> digest;        // while a checkpointed stage's layers run
  bool is_first_forward = false;          // the only pass that fills the members below
  std::vector<DeferredStatistics> statistics;
  bool saw_saved_tensor_hooks = false;
  bool saw_half_precision = false;

 private:
  void defer_statistics(const dispatch::Operator& op, dispatch::Stack& stack);

  const std::unordered_set<const void*>& deferred_;
};

}  // namespace headrace::pipeline
