// One call of a pipeline, in the form that the C++ and the Python front ends both give it.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/graph/subject.h"
#include "headrace/pipeline/chain.h"

namespace headrace::graph {
struct Capture;
}

namespace headrace::pipeline {

struct Input {
  std::string name;
  at::Tensor tensor;
  std::optional<int64_t> dim;  // along which it is split, if it is
};

struct Call {
  std::string name;  // for errors: "Pipeline.step"
  /// Its `run` takes one micro-batch's part of each input.
  graph::Subject subject;
  std::vector<Input> inputs;
  /// Two texts that must differ whenever the model might do something else with the same tensors:
  /// one for the other arguments, and one for the modules' own flags and numbers.
  std::string arguments;
  std::string attributes;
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
  std::function<graph::Capture(const std::vector<graph::NamedTensor>&, uint64_t seed)> capture;
};

}  // namespace headrace::pipeline
