// The stages between a model's `pipe_split()` markers, each as a function of its own: from the
// tensors that it reads of the arguments and of earlier stages, to those that later stages or the
// caller read. A marker that would leave a stage with no operator does not count.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::graph {

struct StageInput {
  std::optional<int> stage;  // nothing for one of the model's arguments
  size_t index = 0;          // among that stage's outputs, or those arguments
  std::vector<int64_t> sizes;
};

struct StageSignature {
  std::vector<StageInput> inputs;  // in the order of their first use
  std::set<std::string> state;     // the parameters and buffers that it reads
  std::set<std::string> marks;
};

/// `examples` are dense arguments for the whole model.
std::vector<StageSignature> find_stages(const Subject& subject,
                                        const std::vector<NamedTensor>& examples);

/// One stage, with its backward pass, as it runs when the model is given `examples`. `inputs` are
/// its arguments. Throws `ArgumentError` if their shapes or dtypes are not those of that run.
Trace trace_stage(const Subject& subject, const std::vector<NamedTensor>& examples, int stage,
                  const std::vector<NamedTensor>& inputs, uint64_t seed);

}  // namespace headrace::graph
