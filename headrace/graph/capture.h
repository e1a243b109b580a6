// Records a model's forward and backward pass as one graph. It changes no weight or buffer, and
// reads none of the weights.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/graph/graph.h"
#include "headrace/graph/losses.h"
#include "headrace/graph/subject.h"

namespace headrace::graph {

/// A value that comes from outside the graph.
struct Source {
  enum class Kind : std::uint8_t {
    argument,   // a tensor of the micro-batch
    state,      // a parameter or buffer, looked up anew for each step
    constant,   // any other tensor that the model reached
    cotangent,  // the gradient of an output
  };
  Kind kind = Kind::argument;
  size_t index = 0;  // into the arguments, the subject's state, or the outputs
  ValueId value = kBlank;
  std::string name;
  at::Tensor constant;
  bool is_parameter = false;
  bool requires_grad = false;
};

/// A graph holds only while each of its guards evaluates, to the same shape as when captured.
struct Guard {
  Ref ref;
  at::Tensor expected;  // if defined, it must have these contents too
  std::string reason;
};

using Reduced = Reducing<Ref>;

struct Output {
  Ref ref;
  bool requires_grad = false;
  Reduced reduced;

  [[nodiscard]] std::vector<ValueId> counts() const;
};

/// One of the terms that add up to a source's gradient.
struct Term {
  size_t source = 0;
  Ref ref;
};

/// The new contents of a source that the model writes to.
struct Update {
  size_t source = 0;
  Ref ref;
  /// Each micro-batch starts from the last one's result, as running statistics do. Otherwise
  /// all start from the same contents.
  bool chained = false;
};

/// What one call of a BatchNorm adds to its running statistics.
struct Statistics {
  size_t running_mean = 0;  // sources
  size_t running_variance = 0;
  ValueId mean = kBlank;
  ValueId variance = kBlank;  // biased
  double count = 0;
};

/// A place in the forward pass: a `pipe_split()`, with no name, or the start of a submodule.
struct Mark {
  std::string name;
  int position = 0;
};

struct Capture {
  Graph graph;
  std::vector<Source> sources;
  std::vector<Guard> guards;
  std::vector<Output> outputs;
  std::vector<Term> gradients;
  std::vector<Update> updates;
  std::vector<Statistics> statistics;
  std::vector<Mark> marks;
  std::shared_ptr<const void> structure;  // as in `Result`
  bool repeatable = true;                 // as in `Result`
  /// The loss is the first output, a sum, and its count came from the model.
  bool returns_count = false;
  /// A buffer that follows the batch and also feeds the outputs, so that the batch cannot be split.
  std::string feedback;
  std::vector<std::string> warnings;

  [[nodiscard]] const Source& source_of(ValueId value) const;
  [[nodiscard]] bool is_random() const;
  /// The loss's count cannot be had before the step, so the graph multiplies the cotangent by it.
  [[nodiscard]] bool weighs_own_loss() const;
};

/// The model would be no more right if its micro-batches ran eagerly.
class CarriedState : public CaptureError {
 public:
  using CaptureError::CaptureError;
};

enum class Goal : std::uint8_t {
  loss,     // one scalar, or (sum, count), and its gradients
  outputs,  // any tensors, and in grad mode the gradients for any cotangents
};

/// `arguments` are dense. `seed` is the micro-batch's, in case the model branches on a random
/// number. Throws `CaptureError` for a model that no graph can reproduce.
Capture capture(const Subject& subject, const std::vector<NamedTensor>& arguments, Goal goal,
                uint64_t seed);

/// The tensor behind a source that is no cotangent.
const at::Tensor& tensor_of(const Source& source, const std::vector<NamedTensor>& state,
                            const Tensors& arguments);

}  // namespace headrace::graph
