// Stages that only their own process knows, as in `headrace.compat.pipelining`, and one call's work
// for them. No rank has the whole model, so each tells the others what its stages receive.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "headrace/graph/graph.h"
#include "headrace/graph/subject.h"

namespace headrace::pipeline {

/// What a stage takes from an earlier one.
struct StageSource {
  int stage = 0;
  /// Its outputs with their structure. Otherwise these of its outputs, and then of its arguments.
  bool takes_all = true;
  std::vector<size_t> outputs;
  std::vector<size_t> arguments;
};

/// Any of the tensors may be undefined.
struct StageValue {
  graph::Tensors tensors;
  std::string structure;     // in the front end's own form
  graph::Tensors arguments;  // of the model, which the first stage offers to later ones
};

struct LocalStage {
  int index = 0;
  c10::Device device = c10::kCPU;
  std::vector<StageSource> sources;  // of distinct stages
  /// Takes a value per source. What the last stage returns is ignored.
  std::function<StageValue(int microbatch, std::vector<StageValue>)> forward;
  /// If set, it is called after each backward pass, which then runs whole. It returns the W pass,
  /// which writes to `.grad` itself.
  std::function<std::function<void()>()> defer_weights;
  /// Its operators run out of sight, and its backward pass is one node.
  bool is_opaque = false;
};

struct LocalBatch {
  std::vector<LocalStage> stages;
  /// Into how many this rank has split its inputs. Nothing if it has none to split.
  std::optional<int> microbatches;
  /// By micro-batch, the caller's tensors that the stages or the loss may read.
  std::vector<graph::Tensors> given;
  /// By micro-batch. Only the last stage's rank needs these and `loss`.
  std::vector<int64_t> rows;
  /// After the last stage's `forward`. Without a backward pass, its result is ignored.
  std::function<at::Tensor(int microbatch)> loss;
  /// Whether the gradients are those of the losses' mean, not of their sum.
  bool averages = true;
  /// After this rank's row, while the step can still fail.
  std::function<void()> finish;

  // Of this rank's stages, each list with no repeats:

  graph::Tensors weights;
  /// Those that another rank may hold too, under the same name.
  std::vector<graph::NamedTensor> named;
  /// Those whose gradients are averaged over the replicas.
  std::vector<graph::NamedTensor> replicated;
};

/// What a rank tells the others before each call.
struct Declaration {
  std::vector<std::pair<int, std::vector<StageSource>>> sources;  // by the stage that takes them
  std::optional<int> microbatches;
  std::vector<std::string> names;
  bool has_replicas = false;
};

}  // namespace headrace::pipeline
