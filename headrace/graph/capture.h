// Records a model's forward and backward pass as one graph. It changes no weight or buffer.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/graph/graph.h"
#include "headrace/graph/subject.h"
#include "headrace/graph/survivors.h"

namespace headrace::graph {

/// A value that comes from outside the graph.
struct Source {
  enum class Kind : std::uint8_t {
    argument,   // a tensor of the batch
    state,      // a parameter or buffer, looked up anew for each step
    constant,   // any other tensor that the model reached
    cotangent,  // the gradient of an output
  };
  Kind kind = Kind::argument;
  size_t index = 0;  // into the arguments, the subject's state, the constants or the outputs
  ValueId value = kBlank;
  std::string name;
  bool is_parameter = false;
  bool requires_grad = false;
  bool is_temporary = false;  // a constant that the model made, and nothing else holds
  bool is_gathered = false;   // from the replicas' shards, for each step that reads it
};

/// What the model's code has read. Without that code, a graph holds only while each of its guards
/// evaluates, to the same shape as when captured.
struct Guard {
  Ref ref;
  at::Tensor expected;  // if defined, it must have these contents too
  std::string reason;
};

struct Output {
  Ref ref;
  bool requires_grad = false;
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
  /// The values of the tensors that the model keeps, as far as they follow the batch or its state.
  std::vector<ValueId> kept;
  /// The shape of autograd's graph, from which and the forward pass the backward one follows.
  std::vector<int64_t> history;

  [[nodiscard]] const Source& source_of(ValueId value) const;
  [[nodiscard]] bool is_random() const;
  [[nodiscard]] int64_t parameter_bytes() const;
};

/// The tensors behind a capture's sources in one call.
struct Inputs {
  const std::vector<NamedTensor>& state;
  const Tensors& arguments;
  const Tensors& constants;

  /// For a source that is no cotangent.
  [[nodiscard]] const at::Tensor& operator[](const Source& source) const;
};

/// One run of the model's code.
struct Trace {
  Capture capture;
  Tensors constants;
  std::shared_ptr<const void> structure;  // as in `Result`
  std::vector<Survivor> survivors;        // one for each of `capture.kept`
  /// Its backward pass ran code of the model's or read a value, so the next one may differ.
  bool backward_varies = false;
  bool drew_numbers = false;  // from a generator of the model's. They are among the constants.
  /// Where the model first read a value that depends on a weight, if it did.
  std::string weight_read;
  int64_t computed_bytes = 0;  // the peak of the activations that such reads took
};

/// The model would be no more right if its micro-batches ran eagerly.
class CarriedState : public CaptureError {
 public:
  using CaptureError::CaptureError;
};

/// The model reads a value that depends on a weight, and `Tracing::has_weights` is false.
class NeedsWeights : public CaptureError {
 public:
  using CaptureError::CaptureError;
};

enum class Goal : std::uint8_t {
  loss,     // one scalar, or (sum, count), and its gradients
  outputs,  // any tensors, and in grad mode the gradients for any cotangents
};

struct Tracing {
  Goal goal = Goal::outputs;
  uint64_t seed = 0;  // of the graph's random operators, in case the model reads a result of one
  uint64_t first_stream = 0;
  /// Shows the model and its arguments as they would be there, with no memory for the weights.
  std::optional<c10::Device> device;
  bool has_weights = true;  // that are current, all of them
  /// A mean cross-entropy counts its targets apart, so that the count waits for no micro-batch.
  bool counts_targets = false;
  /// Asked after the forward pass, unless the backward one may vary. If so, that is not recorded.
  std::function<bool(const Capture&)> knows_backward;
  const Graph* earlier = nullptr;  // of the same model, which saves looking up the source lines
};

/// `arguments` are dense. Throws `CaptureError` for a model that no graph can reproduce.
Trace trace(const Subject& subject, const std::vector<NamedTensor>& arguments,
            const Tracing& tracing);

/// Throws `ArgumentError` unless they are a differentiable loss, or a sum and a count.
void check_loss(const Tensors& outputs);

}  // namespace headrace::graph
