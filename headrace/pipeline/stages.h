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

  /// Plans and places the model if need be.
  virtual std::shared_ptr<Batch> bind(const Call& call, graph::Goal goal,
                                      std::vector<Chunk> chunks) = 0;

  /// Adds the outputs' shapes for another number of rows, if they are needed and missing.
  virtual void add_probe(const Call& /*call*/, Gathered& /*gathered*/) {}

  /// Null before the first batch.
  [[nodiscard]] virtual const Plan* plan() const = 0;
};

}  // namespace headrace::pipeline
