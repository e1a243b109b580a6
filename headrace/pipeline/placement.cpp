#include "headrace/pipeline/placement.h"

#include <algorithm>

#include "headrace/graph/relocation.h"
#include "headrace/pipeline/microbatch.h"

namespace headrace::pipeline {
namespace {

// All copies come first, so that running out of memory parts no tensor from its gradient.
void move_together(graph::Tensors tensors, c10::Device device) {
  graph::Tensors twins = dispatch::twins_on(tensors, device, dispatch::Twin::copy);
  for (size_t i = 0, count = tensors.size(); i < count; ++i) {
    if (!tensors[i].is_leaf() || !tensors[i].grad().defined()) continue;
    tensors.push_back(tensors[i].grad());
    twins.push_back(dispatch::twins_on({tensors.back()}, device, dispatch::Twin::copy)[0]);
  }
  for (size_t i = 0; i < tensors.size(); ++i) tensors[i].set_data(twins[i]);
}

std::optional<c10::Device> device_of_parameters(const StagePlan& stage, const Call& call) {
  for (const graph::NamedTensor& entry : call.subject.state) {
    if (!stage.parameters.empty() && entry.name == stage.parameters[0]) {
      return entry.tensor.device();
    }
  }
  return std::nullopt;
}

}  // namespace

void place(const std::vector<graph::NamedTensor>& state, const Homes& homes) {
  bool is_placed = true;
  for (size_t i = 0; i < state.size(); ++i) {
    if (!homes[i] || state[i].tensor.device() == *homes[i]) continue;
    is_placed = false;
    if (!state[i].tensor.is_meta()) continue;
    fail<ArgumentError>("Pipeline: \"", state[i].name, "\" is on the meta device, so it cannot be ",
                        "moved to ", *homes[i], ". Load its values first, or pass weights.");
  }
  if (is_placed) return;
  for (const std::vector<size_t>& group : graph::movable_groups(state)) {
    const auto first = std::ranges::find_if(group, [&](size_t i) { return homes[i].has_value(); });
    if (first == group.end() || homes[*first] == state[*first].tensor.device()) continue;
    move_together(graph::tensors_at(state, group), homes[*first].value());
  }
}

std::vector<c10::Device> accelerators_of(const Call& call, const Settings& settings) {
  std::vector<c10::Device> devices;
  const auto add = [&](c10::Device device) {
    if (!device.is_cpu() && !device.is_meta() && std::ranges::count(devices, device) == 0)
      devices.push_back(device);
  };
  std::ranges::for_each(settings.devices, add);
  for (const graph::NamedTensor& entry : call.subject.state) add(entry.tensor.device());
  for (const Input& input : call.inputs) add(input.tensor.device());
  return devices;
}

void assign_devices(Plan& plan, const Call& call, const Settings& settings) {
  c10::Device device = c10::kCPU;
  if (!call.is_whole) {
    device = first_split(call).tensor.device();
  } else if (!call.inputs.empty()) {
    device = call.inputs[0].tensor.device();
  }
  for (StagePlan& stage : plan.stages) {
    device = settings.devices.empty() ? device_of_parameters(stage, call).value_or(device)
                                      : settings.devices[stage.rank];
    stage.device = device;
  }
}

at::Tensor Copies::on(c10::Device device, const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.device() == device) return tensor;
  auto& [original, copy] = copies_[{tensor.unsafeGetTensorImpl(), device.type(), device.index()}];
  if (!copy.defined()) {
    original = tensor;
    copy = dispatch::copy_to(tensor, device);
  }
  return copy;
}

}  // namespace headrace::pipeline
