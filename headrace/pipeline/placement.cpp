#include "headrace/pipeline/placement.h"

#include <algorithm>

#include "headrace/dispatch/copies.h"
#include "headrace/pipeline/microbatch.h"

namespace headrace::pipeline {
namespace {

std::optional<c10::Device> device_of_parameters(const StagePlan& stage, const Call& call) {
  for (const graph::NamedTensor& entry : call.subject.state) {
    if (!stage.parameters.empty() && entry.name == stage.parameters[0]) {
      return entry.tensor.device();
    }
  }
  return std::nullopt;
}

}  // namespace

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
  plan.mesh = settings.axes();
  plan.choice = settings.choice;
  for (const char* axis : {"dp", "tp"}) {
    if (plan.choice &&
        std::ranges::count(plan.mesh, std::string(axis), &std::pair<std::string, int>::first) == 0)
      plan.mesh.emplace_back(axis, 1);
  }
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
