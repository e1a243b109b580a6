#include "headrace/pipeline/verification.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/random.h"
#include "headrace/graph/side_effects.h"
#include "headrace/pipeline/updates.h"

namespace headrace::pipeline {
namespace {

// Runs the model for real, and undoes what it writes.
class PlainModel {
 public:
  PlainModel(const Call& call, Batch& batch) : subject_(call.subject) {
    for (const graph::NamedTensor& entry : subject_.state) {
      if (!entry.tensor.requires_grad() || !entry.tensor.is_leaf()) continue;
      names.push_back(entry.name);
      parameters.push_back(entry.tensor);
    }
    gradients.resize(parameters.size());
    for (MicroBatch& microbatch : batch.microbatches) {
      for (const graph::Update& update : microbatch.capture().updates) {
        if (microbatch.capture().sources[update.source].kind == graph::Source::Kind::argument)
          continue;
        undo_.push_back({.target = microbatch.origins()[update.source],
                         .contents = microbatch.sources()[update.source]});
      }
    }
  }

  /// With no weight, a (sum, count) is divided out.
  void add_gradients(const graph::Tensors& arguments, std::optional<double> weight) {
    const auto undo = c10::make_scope_exit([&] { apply_updates(undo_); });
    const graph::StateKeeper keeper(subject_.state);
    graph::Tensors copies;
    for (const at::Tensor& argument : arguments) copies.push_back(argument.detach().clone());
    const graph::Tensors outputs = subject_.run(copies).outputs;
    const double factor = weight.value_or(outputs.size() == 2 ? 1 / outputs[1].item<double>() : 1);
    const graph::Tensors terms = dispatch::differentiate({outputs[0].mul(factor)}, {}, parameters);
    for (size_t i = 0; i < terms.size(); ++i) {
      if (terms[i].defined())
        gradients[i] = gradients[i].defined() ? gradients[i].add(terms[i]) : terms[i];
    }
  }

  std::vector<std::string> names;
  graph::Tensors parameters;
  graph::Tensors gradients;

 private:
  const graph::Subject& subject_;
  std::vector<Write> undo_;
};

void run_plain(PlainModel& plain, const Call& call, const Batch& batch, const Loss& loss) {
  const dispatch::GeneratorRewind rewind(dispatch::default_generator());
  const std::vector<double> weights = loss.weights();
  if (!batch.is_random()) {
    graph::Tensors whole;
    for (const Input& input : call.inputs) whole.push_back(input.tensor);
    plain.add_gradients(whole,
                        loss.reduction() == Reduction::sum ? std::optional(1.0) : std::nullopt);
    return;
  }
  // Only the same micro-batches can be given the same random numbers.
  for (size_t i = 0; i < weights.size(); ++i) {
    dispatch::SeededRandomness randomness(batch.microbatches[i].seed());
    const dispatch::Interception interception(randomness);
    if (weights[i] != 0) plain.add_gradients(batch.microbatches[i].chunk().arguments, weights[i]);
  }
}

double tolerance_for(const graph::Graph& graph) {
  const auto is_half = [](const graph::Value& value) {
    return value.type.dtype == c10::kHalf || value.type.dtype == c10::kBFloat16;
  };
  return std::ranges::any_of(graph.values, is_half) ? 3e-2 : 1e-4;
}

double norm_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  const at::Tensor exact = tensor.to(c10::promoteTypes(tensor.scalar_type(), c10::kFloat));
  return at::linalg_vector_norm(exact).item<double>();
}

}  // namespace

void compare_with_unsplit(const Call& call, Batch& batch, const Loss& loss, Gradients& gradients) {
  PlainModel plain(call, batch);
  if (plain.parameters.empty()) return;
  run_plain(plain, call, batch, loss);
  const double tolerance = tolerance_for(batch.microbatches[0].capture().graph);
  double largest = 0;
  for (const at::Tensor& gradient : plain.gradients) largest = std::max(largest, norm_of(gradient));
  for (size_t i = 0; i < plain.parameters.size(); ++i) {
    const at::Tensor& expected = plain.gradients[i];
    at::Tensor error = gradients.take(plain.parameters[i]);
    if (error.defined()) error = error.mul(loss.correction());
    if (expected.defined()) error = error.defined() ? error.sub(expected) : expected;
    // A gradient that is zero but for rounding, as an attention key's bias has, is all error.
    const double size = std::max(norm_of(expected), 1e-2 * largest);
    if (norm_of(error) <= tolerance * size) continue;
    fail(call.name, ": the gradient of \"", plain.names[i],
         "\" differs from the unsplit model's by ", norm_of(error), " in a norm of ",
         norm_of(expected), ". Look for what mixes the rows of a ",
         "batch, such as BatchNorm, a loss that needs reduction=\"sum\" or (sum, count), or state ",
         "that changed since the capture and needs recapture().");
  }
}

}  // namespace headrace::pipeline
