// The message's text is a byte of flags for each tensor, and then the structure.
#include "headrace/pipeline/local/handover.h"

#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>

#include "headrace/base/error.h"
#include "headrace/dispatch/autograd.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::pipeline {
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

StageValue Intake::admit(const comm::Message& message, c10::Device device) {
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

void Intake::check_writes(int stage) const {
  for (const auto& [input, version] : overlapping_) {
    if (input._version() == version) continue;
    fail("Stage ", stage, " writes in place to an input that shares memory with another, and ",
         "each arrived on its own. Have it write to a clone().");
  }
}

}  // namespace headrace::pipeline
