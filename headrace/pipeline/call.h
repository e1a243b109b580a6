// One call of a pipeline, in the form that the C++ and the Python front ends both give it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/graph/subject.h"
#include "headrace/pipeline/chain.h"

namespace headrace::graph {
struct Trace;
}

namespace headrace::pipeline {

struct Input {
  std::string name;
  at::Tensor tensor;
  std::optional<int64_t> dim;  // along which it is split, if it is
  bool is_given = false;       // by the user. Otherwise a trace may show another.
};

struct Call {
  std::string name;  // for errors: "Pipeline.step"
  /// Its `run` takes each input, or one micro-batch's part of it.
  graph::Subject subject;
  std::vector<Input> inputs;
  /// For a static pipeline: the other arguments, and the modules' training flags.
  std::string key;
  /// Of `accumulate`: a call for each micro-batch. This one then has the first one's inputs.
  std::vector<const Call*> batches;
  bool joins_replicas = false;      // their rows are one batch
  bool is_on_all_replicas = false;  // each was given all of that, or all of the batches
  bool has_even_shares = true;      // as far as it knows, all replicas run as many batches
  bool has_loss_fn = false;
  /// The model as layers to run eagerly. If it is not made of such, this is empty and `unchained`
  /// says why.
  std::function<detail::Chain()> chain;
  std::string unchained;
  /// The modules' types and training flags, in the same words in every process.
  std::function<std::string()> outline;
  /// The state as a checkpoint names it: a tied weight under each of its names.
  std::function<detail::NamedTensors()> stored;

  // The rest is for adapters, and must be alike in all the calls of one engine.

  /// No input has a `dim`, and together they are one micro-batch.
  bool is_whole = false;
  /// The stages run the model's own ATen operators, and so round as it does.
  bool is_verbatim = false;
  /// If set, it gives the graph for a micro-batch, in place of a capture of the subject.
  std::function<graph::Trace(const std::vector<graph::NamedTensor>&, uint64_t seed)> trace;
};

}  // namespace headrace::pipeline
