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

// Reduces a capture of a whole model to one of its stages.

/// Of the nodes or guards of a capture: a stage has those from `begin` to `end`, and all from
/// `backward` on.
struct StageSpan {
  size_t begin = 0;
  size_t end = 0;
  size_t backward = 0;

  [[nodiscard]] bool has(size_t index) const {
    return (index >= begin && index < end) || index >= backward;
  }
};

struct StageExtent {
  StageSpan nodes;
  StageSpan guards;
  /// The capture's arguments are the model's, and then one that stands for each of `inputs`.
  size_t model_arguments = 0;
  std::vector<Ref> inputs;
};

/// The capture's outputs and gradients must be the stage's already. Afterwards its only arguments
/// are the stage's inputs. Throws `CaptureError` if the stage needs more than those.
void isolate_stage(Capture& capture, const StageExtent& stage);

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
