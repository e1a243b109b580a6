#include "headrace/pipeline/verification.h"

#include <ATen/ops/linalg_vector_norm.h>
#include <c10/core/DeviceGuard.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <map>
#include <utility>

#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/random.h"
#include "headrace/dispatch/sharded.h"
#include "headrace/dispatch/tape.h"
#include "headrace/graph/passes.h"
#include "headrace/graph/relocation.h"
#include "headrace/graph/side_effects.h"
#include "headrace/pipeline/sharded.h"

namespace headrace::pipeline {
namespace {

// Turns each dtype that an operator is asked for into float32, if it is a shorter float.
class Widening final : public dispatch::Observer {
 public:
  explicit Widening(dispatch::Seeding& seeding) : seeding_(seeding) {}

  void observe(const dispatch::Operator& op, dispatch::Stack& stack,
               dispatch::Proceed proceed) override {
    const std::optional<int> index = op.schema().argumentIndexWithName("dtype");
    if (index && stack[*index].isInt() && graph::is_half_precision(stack[*index].toScalarType()))
      stack[*index] = c10::kFloat;
    seeding_.observe(op, stack, proceed);
  }

 private:
  dispatch::Seeding& seeding_;
};

at::Tensor widened(const at::Tensor& tensor) {
  return graph::is_half_precision(tensor.scalar_type()) ? tensor.to(c10::kFloat) : tensor;
}

enum class Precision : std::uint8_t { own, float32 };

struct PlainStep {
  double loss = 0;
  graph::Tensors gradients;  // by entry of the state
};

at::Tensor dense(const at::Tensor& tensor) { return tensor.defined() ? tensor.to_dense() : tensor; }

// Runs the model for real, gathered on the first rank's device, and undoes what it writes.
PlainStep run_plain(const Call& call, Batch& batch, uint64_t seed, Precision precision,
                    bool retain_graph) {
  const std::vector<graph::NamedTensor>& state = call.subject.state;
  call.subject.rewind();
  const auto undo = c10::make_scope_exit([&] { batch.rewind(); });
  const std::vector<c10::Device>& devices = batch.settings().devices;
  const auto device = devices.empty() ? std::nullopt : std::optional(devices[0]);
  const c10::OptionalDeviceGuard current(device);
  const graph::Relocation relocation(state, device, dispatch::Twin::copy);
  const dispatch::GradientShelter shelter(weights_of(call.subject));
  std::deque<graph::Swap> wide;
  std::optional<dispatch::NoAutocast> no_autocast;
  if (precision == Precision::float32) {
    no_autocast.emplace();
    for (const graph::NamedTensor& entry : state) {
      if (entry.tensor.is_leaf() && graph::is_half_precision(entry.tensor.scalar_type()))
        wide.emplace_back(entry.tensor, entry.tensor.detach().to(c10::kFloat));
    }
  }
  const graph::StateKeeper keeper(state);
  graph::Tensors copies;
  for (const Input& input : call.inputs) {
    const at::Tensor copy =
        dispatch::bring_to(independent_copy(input.tensor), device.value_or(input.tensor.device()));
    copies.push_back(precision == Precision::float32 ? widened(copy) : copy);
  }
  dispatch::Seeding seeding = batch.seeding(seed);
  Widening widening(seeding);
  seeding.begin_forward(0);
  std::optional<dispatch::Interception> interception;
  if (precision == Precision::float32) {
    interception.emplace(widening);
  } else if (batch.is_random()) {
    interception.emplace(seeding);
  }
  const at::Tensor loss = divide_by_count(batch.run_unsplit(call, copies))[0];
  seeding.begin_backward(seeding.next_stream());
  runtime::GradientBuffers buffers;
  runtime::Gradients gradients(buffers);
  const auto add = [&](const at::Tensor& tensor, const at::Tensor& term) {
    if (term.defined()) gradients.add(tensor, 0, 0, term);
  };
  dispatch::Tape tape({loss}, {});
  tape.retain_graph(retain_graph);
  tape.backward({filled(graph::TensorType::of(loss), 1)}, add);
  interception.reset();
  for (const at::Tensor& tensor : weights_of(call.subject)) add(tensor, tensor.grad());
  PlainStep step{.loss = loss.item<double>()};
  for (const graph::NamedTensor& entry : state)
    step.gradients.push_back(dense(dispatch::whole_of(gradients.take_sum(entry.tensor))));
  return step;
}

void check_repeatable(const Call& call, const Batch& batch) {
  if (!batch.is_random()) return;
  if (batch.local_shards) {
    fail<ArgumentError>(call.name, ": the model is sharded and draws random numbers, so no ",
                        "unsplit run can repeat them. Call eval() first.");
  }
  if (batch.settings().mixes_device_types()) {
    fail<ArgumentError>(call.name, ": the model draws random numbers, and each type of device ",
                        "draws others, so no unsplit run can repeat them. Call eval() first.");
  }
}

double norm_of(const at::Tensor& tensor) {
  if (!tensor.defined()) return 0;
  const at::Tensor exact = tensor.to(c10::promoteTypes(tensor.scalar_type(), c10::kFloat));
  return at::linalg_vector_norm(exact).item<double>();
}

at::Tensor take_whole(const Call& call, const Batch& batch, size_t entry,
                      runtime::Gradients& gradients) {
  const at::Tensor& tensor = call.subject.state[entry].tensor;
  const dispatch::Payload* payload = dispatch::payload_of(tensor);
  if (payload == nullptr) return gradients.take(tensor);
  const at::Tensor local_shard =
      gradients.take(batch.local_shards.value().subject.state[entry].tensor);
  return local_shard.defined() ? dispatch::whole_of(payload->distribution()->assemble(local_shard))
                               : local_shard;
}

// An expert's shard has the gradient of all replicas' tokens. So this cuts theirs down to it, and
// adds them up. Returns the actual gradients, by entry.
std::map<size_t, at::Tensor> take_experts(const Batch& batch, runtime::Gradients& gradients,
                                          graph::Tensors& expected) {
  std::map<size_t, at::Tensor> actual;
  if (!batch.buckets) return actual;
  runtime::Coordinator::SyncPoint point{.topic = "verifying the experts"};
  for (size_t i = 0; i < expected.size(); ++i) {
    const runtime::ReplicaShards::Shard* shard = batch.buckets->entries()[i].shard;
    const at::Tensor gradient = shard != nullptr ? gradients.take(shard->local) : at::Tensor();
    if (!gradient.defined()) continue;
    actual[i] = gradient;
    point.to_replicas.tensors.push_back(std::exchange(expected[i], {}));
  }
  runtime::Coordinator& coordinator = *batch.executor().coordinator();
  const runtime::Messages heard = coordinator.sync_all(std::move(point)).replicas;
  for (const comm::Message& message : heard) {
    auto whole = message.tensors.begin();
    for (const auto& [i, gradient] : actual) {
      const at::Tensor term = batch.buckets->entries()[i].shard->chunked.value().shard_in(
          *whole++, coordinator.replica(), static_cast<int>(heard.size()));
      expected[i] = expected[i].defined() ? expected[i].add(term) : term;
    }
  }
  return actual;
}

// NaN only if one has it where the other has not.
double distance(const at::Tensor& left, const at::Tensor& right) {
  if (!left.defined() || !right.defined()) return norm_of(left.defined() ? left : right);
  const at::Tensor other = widened(right.to(left.device()));
  const at::Tensor is_alike = left.eq(other).logical_or(left.isnan().logical_and(other.isnan()));
  return norm_of(widened(left).sub(other).masked_fill(is_alike, 0));
}

std::string_view advice_for(const Settings& settings, bool is_random) {
  if (settings.per_microbatch)
    return ". Under per_microbatch=True, what mixes the rows sees only one micro-batch's.";
  if (settings.is_static)
    return ". Under static=True, call recapture() when the model's code would do otherwise.";
  if (!settings.compile && is_random) {
    return ". If a layer draws random numbers for a selection of the rows, no unsplit run can "
           "repeat them: call eval() first.";
  }
  return ". Look for code that gives another result each time it runs.";
}

}  // namespace

at::Tensor independent_copy(const at::Tensor& argument) {
  return argument.detach().requires_grad_(argument.requires_grad()).clone();
}

// In half precision the plain model has errors of its own, which can be the larger ones. So what
// differs from it may still pass, if it is about as near to the same model in float32.
void compare_with_unsplit(const Call& call, Batch& batch, const runtime::Parameters& parameters,
                          uint64_t seed, const Loss& loss, runtime::Gradients& gradients,
                          std::optional<double> tolerance) {
  constexpr double kRoundingFactor = 3;
  check_repeatable(call, batch);
  batch.rewind();
  const auto fetched = parameters.fetch_all(call.subject);
  const bool retain_graph = gradients.carry_to_leaves();
  PlainStep plain = run_plain(call, batch, seed, Precision::own, retain_graph);
  const std::map<size_t, at::Tensor> experts = take_experts(batch, gradients, plain.gradients);
  const bool may_round = !tolerance && batch.uses_half_precision() && !batch.local_shards;
  const double most = tolerance.value_or(batch.uses_half_precision() ? 3e-2 : 1e-4);
  const std::string_view advice = advice_for(batch.settings(), batch.is_random());
  const std::vector<graph::NamedTensor>& state = call.subject.state;
  double largest = 0;
  for (const at::Tensor& gradient : plain.gradients)
    largest = std::fmax(largest, norm_of(gradient));
  std::optional<PlainStep> exact;
  for (size_t i = 0; i < state.size(); ++i) {
    if (!state[i].tensor.is_leaf() || !parameters.holds(state[i].name)) continue;
    const at::Tensor& expected = plain.gradients[i];
    at::Tensor actual =
        experts.contains(i) ? experts.at(i) : dense(take_whole(call, batch, i, gradients));
    if (actual.defined()) actual = actual.mul(loss.correction);
    // A gradient that is zero but for rounding, as an attention key's bias has, is all error.
    const double allowed = most * std::fmax(norm_of(expected), 1e-2 * largest);
    const double error = distance(actual, expected);
    if (error <= allowed) continue;
    if (may_round && !experts.contains(i)) {
      if (!exact) exact = run_plain(call, batch, seed, Precision::float32, retain_graph);
      const at::Tensor& truth = exact->gradients[i];
      if (distance(actual, truth) <= std::max(allowed, kRoundingFactor * distance(expected, truth)))
        continue;
    }
    fail(call.name, ": the gradient of \"", state[i].name,
         "\" differs from the unsplit model's by ", error, " in a norm of ", norm_of(expected),
         advice);
  }
  const auto value = loss.value.item<double>();
  if (std::abs(value - plain.loss) > most * std::max(std::abs(plain.loss), 1.0) ||
      std::isnan(value) != std::isnan(plain.loss))
    fail(call.name, ": the loss is ", value, ", and the unsplit model's ", plain.loss, advice);
}

}  // namespace headrace::pipeline
