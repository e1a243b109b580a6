// A pipeline's stages, of either kind: they plan the model and bind each call to it.
#pragma once

#include <memory>
#include <vector>

#include "headrace/graph/capture.h"
#include "headrace/pipeline/batch.h"
#include "headrace/pipeline/plan.h"

namespace headrace::pipeline {

class Stages {
 public:
  Stages() = default;
  Stages(const Stages&) = delete;
  Stages& operator=(const Stages&) = delete;
  virtual ~Stages() = default;

  // These two plan and place the model if need be.

  /// The model's code sees the whole batch.
  virtual std::shared_ptr<Batch> bind_whole(const Call& call, graph::Goal goal, uint64_t seed) = 0;
  /// Each chunk is a batch of its own.
  virtual std::shared_ptr<Batch> bind_separate(const Call& call, graph::Goal goal,
                                               std::vector<Chunk> chunks) = 0;

  /// The outputs' shapes for the batch's first `rows`. It runs the model's code.
  virtual OutputShapes probe(const Call& call, int64_t rows) = 0;

  /// Null before the first batch.
  [[nodiscard]] virtual const Plan* plan() const = 0;
};

}  // namespace headrace::pipeline
