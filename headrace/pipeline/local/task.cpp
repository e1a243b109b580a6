#include "headrace/pipeline/local/task.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include <algorithm>
#include <iterator>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/modes.h"
#include "headrace/dispatch/tensor_type.h"
#include "headrace/pipeline/eager/observer.h"
#include "headrace/pipeline/local/loss.h"

namespace headrace::pipeline {

// The message's text is a byte of flags for each tensor, and then the structure.

namespace {

constexpr unsigned kNeedsGradient = 1;
constexpr unsigned kOverlapsAnother = 2;

graph::Tensors pick_wanted(const StageValue& value, const StageSource& wanted) {
  if (wanted.takes_all) return value.tensors;
  graph::Tensors picked;
  const auto pick = [&](const graph::Tensors& from, const std::vector<size_t>& places) {
    for (const size_t place : places) {
      if (place >= from.size()) {
        fail("Stage ", wanted.stage, " does not give the tensors that a later stage reads. Build ",
             "all stages with build_stage, from the same pipe.");
      }
      picked.push_back(from[place]);
    }
  };
  pick(value.tensors, wanted.outputs);
  pick(value.arguments, wanted.arguments);
  return picked;
}

std::string flags_for_handover(const graph::Tensors& tensors) {
  std::vector<unsigned> flags(tensors.size());
  graph::Tensors defined;
  std::vector<size_t> places;
  for (size_t i = 0; i < tensors.size(); ++i) {
    if (!tensors[i].defined()) continue;
    if (tensors[i].requires_grad() && c10::GradMode::is_enabled()) flags[i] = kNeedsGradient;
    defined.push_back(tensors[i]);
    places.push_back(i);
  }
  for (const std::vector<size_t>& group : dispatch::overlapping_groups(defined)) {
    for (const size_t i : group) flags[places[i]] |= group.size() > 1 ? kOverlapsAnother : 0;
  }
  return {flags.begin(), flags.end()};
}

// Gives `input` a history, and returns the leaf at which that ends. The leaf holds no memory.
at::Tensor root_input(const at::Tensor& input) {
  at::Tensor leaf = dispatch::is_plain(input)
                        ? at::empty({}, input.options()).expand(input.sizes()).variable_data()
                        : input.variable_data();
  leaf.set_requires_grad(true);
  dispatch::attach_backward("StageInputBackward", {leaf}, {input},
                            [](const graph::Tensors& gradients) { return gradients; });
  return leaf;
}

at::Tensor with_version(const at::Tensor& tensor) {
  if (!tensor.is_inference()) return tensor;
  const c10::InferenceMode versioned(false);
  return tensor.clone();
}

}  // namespace

comm::Message hand_over(const StageValue& value, const StageSource& wanted,
                        graph::Tensors& originals) {
  const graph::Tensors tensors = pick_wanted(value, wanted);
  comm::Message message{.text = flags_for_handover(tensors)};
  if (wanted.takes_all) message.text += value.structure;
  for (const at::Tensor& tensor : tensors) {
    message.tensors.push_back(tensor.defined() ? tensor.detach() : tensor);
    originals.push_back(tensor);
  }
  return message;
}

StageValue StageInputs::admit(const comm::Message& message, c10::Device device) {
  StageValue value{.structure = message.text.substr(message.tensors.size())};
  for (const at::Tensor& sent : message.tensors) {
    const unsigned flags = static_cast<unsigned char>(message.text[value.tensors.size()]);
    at::Tensor input = sent.defined() ? dispatch::bring_to(sent, device).detach() : sent;
    if ((flags & kOverlapsAnother) != 0) {
      input = with_version(input);
      overlapping_.emplace_back(input, input._version());
    }
    ends_.push_back((flags & kNeedsGradient) != 0 ? root_input(input) : at::Tensor());
    value.tensors.push_back(std::move(input));
  }
  return value;
}

void StageInputs::check_writes(int stage) const {
  for (const auto& [input, version] : overlapping_) {
    if (input._version() == version) continue;
    fail("Stage ", stage, " writes in place to an input that shares memory with another, and ",
         "each arrived on its own. Have it write to a clone().");
  }
}

// It changes no operator, so random numbers come from the default generator as in plain PyTorch.
class LocalTask::Watcher final : public dispatch::Observer {
 public:
  Watcher(bool follows_scalars, int64_t rows) : scalars(rows), follows_scalars_(follows_scalars) {}

  void observe(const dispatch::Operator& op, dispatch::Stack& stack,
               dispatch::Proceed proceed) override {
    saw_saved_tensor_hooks |= dispatch::has_saved_tensor_hooks();
    if (!computes_plainly(stack)) {
      const dispatch::Unobserved unobserved;
      proceed();
      return;
    }
    follows_scalars_ ? scalars.observe(op, stack, proceed) : proceed();
  }

  ReductionTracker scalars;
  bool saw_saved_tensor_hooks = false;

 private:
  bool follows_scalars_;
};

std::span<const int> LocalTask::senders(Pass pass) const {
  if (pass == Pass::weight_gradient) return {};
  return pass == Pass::forward ? stage_.earlier : stage_.later;
}

std::span<const int> LocalTask::receivers(Pass pass) const {
  if (pass == Pass::weight_gradient) return {};
  return pass == Pass::forward ? stage_.later : stage_.earlier;
}

runtime::Messages LocalTask::run(Pass pass, runtime::Messages received) {
  if (pass == Pass::forward) return forward(received);
  if (pass == Pass::input_gradient) return input_gradients(std::move(received));
  weight_gradients();
  return {};
}

bool LocalTask::follows_loss() const {
  return is_last() && context_.gradients != nullptr && context_.batch.averages;
}

// The tape's inputs are what the earlier stages sent, in order, and then the origins.
runtime::Messages LocalTask::forward(const runtime::Messages& received) {
  StageInputs intake;
  std::vector<StageValue> inputs;
  for (const comm::Message& message : received) {
    inputs.push_back(intake.admit(message, stage_.own->device));
    received_counts_.push_back(message.tensors.size());
  }
  for (const at::Tensor& given : context_.batch.given.at(microbatch_)) {
    if (!given.is_leaf()) origins_.push_back(dispatch::history_of(given));
  }
  Watcher watcher(follows_loss(), follows_loss() ? context_.batch.rows.at(microbatch_) : 1);
  const StageValue value = run_stage(std::move(inputs), watcher);
  intake.check_writes(stage_.own->index);
  graph::Tensors outputs;
  runtime::Messages sent;
  for (const StageSource& wanted : stage_.wanted) sent.push_back(hand_over(value, wanted, outputs));
  if (is_last()) outputs.push_back(run_loss(watcher));
  if (context_.gradients == nullptr) return sent;
  for (const at::Tensor& output : outputs) {
    output_devices_.push_back(output.defined() ? output.device() : stage_.own->device);
  }
  // Saved tensors that hooks bring back, as a checkpoint's are, would be brought back twice.
  is_whole_ |= watcher.saw_saved_tensor_hooks;
  graph::Tensors ends = intake.ends();
  ends.insert(ends.end(), origins_.begin(), origins_.end());
  tape_.emplace(outputs, ends);
  return sent;
}

// A model may compute its own loss.
StageValue LocalTask::run_stage(std::vector<StageValue> inputs, Watcher& watcher) {
  std::optional<dispatch::Interception> interception;
  if (!stage_.own->is_opaque && (!is_whole_ || follows_loss())) interception.emplace(watcher);
  return stage_.own->forward(microbatch_, std::move(inputs));
}

at::Tensor LocalTask::run_loss(Watcher& watcher) {
  std::optional<dispatch::Interception> interception;
  if (!is_whole_ || follows_loss()) interception.emplace(watcher);
  at::Tensor loss = context_.batch.loss(microbatch_);
  interception.reset();
  if (context_.gradients == nullptr) return {};
  if (loss.numel() != 1) {
    fail<ArgumentError>("loss_fn returned a tensor of the shape ", loss.sizes(),
                        ". Reduce it to one number.");
  }
  if (!loss.requires_grad()) {
    fail<ArgumentError>("loss_fn returned a tensor that does not require grad. Compute it from ",
                        "the output without detaching, or call eval.");
  }
  loss_cotangent_ = context_.weighing.cotangent(loss, context_.batch.rows.at(microbatch_),
                                                watcher.scalars.find(loss).value_or(Reduced()));
  return loss;
}

runtime::Messages LocalTask::input_gradients(runtime::Messages received) {
  graph::Tensors cotangents;
  for (comm::Message& message : received) {
    std::ranges::move(message.tensors, std::back_inserter(cotangents));
  }
  if (is_last()) cotangents.push_back(std::move(loss_cotangent_));
  for (size_t i = 0; i < cotangents.size(); ++i) {
    cotangents[i] = dispatch::bring_to(cotangents[i], output_devices_.at(i));
  }
  dispatch::Tape& tape = tape_.value();
  const graph::Tensors gradients =
      is_whole_ ? tape.backward(cotangents, std::bind_front(&LocalTask::collect, this))
                : tape.input_gradients(cotangents);
  if (stage_.own->defer_weights) deferred_ = stage_.own->defer_weights();
  return send_back(gradients);
}

runtime::Messages LocalTask::send_back(const graph::Tensors& gradients) {
  runtime::Messages sent;
  auto next = gradients.begin();
  for (const size_t count : received_counts_) {
    const auto end = next + static_cast<ptrdiff_t>(count);
    sent.push_back({.tensors = {std::exchange(next, end), end}, .may_compact = true});
  }
  for (const at::Tensor& origin : origins_) {
    if (const at::Tensor& gradient = *next++; gradient.defined()) collect(origin, gradient);
  }
  return sent;
}

void LocalTask::weight_gradients() {
  if (!is_whole_) tape_.value().weight_gradients(std::bind_front(&LocalTask::collect, this));
  tape_.reset();
  if (deferred_) std::exchange(deferred_, nullptr)();
}

void LocalTask::collect(const at::Tensor& tensor, const at::Tensor& term) const {
  context_.gradients->add(tensor, stage_.own->index, /*rank=*/0, term);
}

}  // namespace headrace::pipeline
