#include "headrace/pipeline/verification.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/seeding.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/tape.h"
#include "headrace/graph/relocation.h"
#include "headrace/graph/side_effects.h"
#include "headrace/pipeline/sharded.h"

namespace headrace::pipeline {
namespace {

// Runs the model for real, gathered on the first rank's device, and undoes what it writes.
class PlainModel {
 public:
  PlainModel(const Call& call, Batch& batch, Gradients& gradients, bool retain_graph)
      : call_(call), batch_(batch), gradients_(gradients), retain_graph_(retain_graph) {}

  /// With no weight, a (sum, count) is divided out.
  void add_gradients(const graph::Tensors& arguments, std::optional<double> weight,
                     dispatch::Seeding* seeding) {
    const auto undo = c10::make_scope_exit([&] { batch_.rewind(); });
    const std::vector<c10::Device>& devices = batch_.site().settings.devices;
    const auto device = devices.empty() ? std::nullopt : std::optional(devices[0]);
    const c10::OptionalDeviceGuard current(device);
    const graph::Relocation relocation(call_.subject.state, device, dispatch::Twin::copy);
    const graph::StateKeeper keeper(call_.subject.state);
    const dispatch::GradientShelter shelter(weights_of(call_.subject));
    graph::Tensors copies;
    for (const at::Tensor& argument : arguments) {
      copies.push_back(
          dispatch::bring_to(independent_copy(argument), device.value_or(argument.device())));
    }
    const graph::Tensors outputs = batch_.run_unsplit(call_, copies);
    const double factor = weight.value_or(outputs.size() == 2 ? 1 / outputs[1].item<double>() : 1);
    if (seeding != nullptr) seeding->begin_backward(seeding->next_stream());
    const auto add = [&](const at::Tensor& tensor, const at::Tensor& term) {
      if (term.defined()) gradients_.add(tensor, 0, 0, term);
    };
    dispatch::Tape tape({outputs[0]}, {});
    tape.retain_graph(retain_graph_);
    tape.backward({filled(graph::TensorType::of(outputs[0]), factor)}, add);
    for (const at::Tensor& tensor : weights_of(call_.subject)) add(tensor, tensor.grad());
  }

 private:
  const Call& call_;
  Batch& batch_;
  Gradients& gradients_;
  bool retain_graph_;
};

void run_plain(PlainModel& plain, const Call& call, const Batch& batch, const Loss& loss) {
  if (!batch.is_random()) {
    graph::Tensors whole;
    for (const Input& input : call.inputs) whole.push_back(input.tensor);
    const bool is_sum = loss.reduction() == Reduction::sum;
    plain.add_gradients(whole, is_sum ? std::optional(1.0) : std::nullopt, nullptr);
    return;
  }
  // Only the same micro-batches can be given the same random numbers.
  if (batch.pieces) {
    fail<ArgumentError>(call.name, ": the model is sharded and draws random numbers, so no ",
                        "unsplit run can repeat them. Call eval() first.");
  }
  if (batch.site().settings.mixes_device_types()) {
    fail<ArgumentError>(call.name, ": the model draws random numbers, and each type of device ",
                        "draws others, so no unsplit run can repeat them. Call eval() first.");
  }
  const std::vector<double> weights = loss.weights();
  const std::vector<Chunk> chunks = split(call, static_cast<int>(weights.size()));
  for (size_t i = 0; i < weights.size(); ++i) {
    dispatch::Seeding seeding(batch.chunks()[i].seed);
    seeding.begin_forward(0);
    const dispatch::Interception interception(seeding);
    if (weights[i] != 0) plain.add_gradients(chunks[i].arguments, weights[i], &seeding);
  }
}

at::Tensor dense(const at::Tensor& tensor) { return tensor.defined() ? tensor.to_dense() : tensor; }

double norm_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  const at::Tensor exact = tensor.to(c10::promoteTypes(tensor.scalar_type(), c10::kFloat));
  return at::linalg_vector_norm(exact).item<double>();
}

at::Tensor take_whole(const Call& call, const Batch& batch, size_t entry, Gradients& gradients) {
  const at::Tensor& tensor = call.subject.state[entry].tensor;
  const dispatch::Payload* payload = dispatch::payload_of(tensor);
  if (payload == nullptr) return gradients.take(tensor);
  const at::Tensor piece = gradients.take(batch.pieces.value().subject.state[entry].tensor);
  return piece.defined() ? dispatch::whole_of(payload->distribution()->assemble(piece)) : piece;
}

std::vector<Need> everything_everywhere(const Call& call, int ranks) {
  std::vector<Need> needs;
  for (size_t i = 0; i < call.subject.parameters; ++i) {
    for (int rank = 0; rank < ranks; ++rank) needs.push_back({.entry = i, .rank = rank});
  }
  return needs;
}

}  // namespace

at::Tensor independent_copy(const at::Tensor& argument) {
  return argument.detach().requires_grad_(argument.requires_grad()).clone();
}

void compare_with_unsplit(const Call& call, Batch& batch, const Loss& loss, Gradients& gradients) {
  const Site& site = batch.site();
  batch.rewind();
  std::optional<Loan> loan;
  if (site.crew) {
    loan.emplace(*site.crew, site.residence.holdings(), call.subject.state,
                 everything_everywhere(call, site.crew->ranks()));
  }
  GradientBuffers buffers;
  Gradients plain_gradients(buffers);
  PlainModel plain(call, batch, plain_gradients, /*retain_graph=*/gradients.carry_to_leaves());
  run_plain(plain, call, batch, loss);
  const double tolerance = batch.uses_half_precision() ? 3e-2 : 1e-4;
  const std::vector<graph::NamedTensor>& state = call.subject.state;
  graph::Tensors unsplit;
  double largest = 0;
  for (const graph::NamedTensor& entry : state) {
    unsplit.push_back(dense(dispatch::whole_of(plain_gradients.take(entry.tensor))));
    largest = std::max(largest, norm_of(unsplit.back()));
  }
  for (size_t i = 0; i < state.size(); ++i) {
    if (!state[i].tensor.is_leaf() || !site.residence.holds(state[i].name)) continue;
    const at::Tensor& expected = unsplit[i];
    at::Tensor error = dense(take_whole(call, batch, i, gradients));
    if (error.defined()) error = error.mul(loss.correction());
    if (expected.defined()) error = error.defined() ? error.sub(expected) : expected;
    // A gradient that is zero but for rounding, as an attention key's bias has, is all error.
    const double size = std::max(norm_of(expected), 1e-2 * largest);
    if (norm_of(error) <= tolerance * size) continue;
    fail(call.name, ": the gradient of \"", state[i].name,
         "\" differs from the unsplit model's by ", norm_of(error), " in a norm of ",
         norm_of(expected), ". Look for what mixes the rows of a ",
         "batch, such as BatchNorm, a loss that needs reduction=\"sum\" or (sum, count), or state ",
         "that changed since the capture and needs recapture().");
  }
  if (site.crew) site.crew->meet({.topic = "finishing"});
}

}  // namespace headrace::pipeline
