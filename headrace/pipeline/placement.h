// Puts a model's state, and copies of what else its stages read, on the stages' devices.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "headrace/pipeline/call.h"
#include "headrace/pipeline/plan.h"
#include "headrace/pipeline/settings.h"

namespace headrace::pipeline {

/// By entry of a model's state, the device on which it lives. Nothing for one that no stage reads.
using Homes = std::vector<std::optional<c10::Device>>;

/// Moves each tensor and its gradient home, under their own identities. Tensors that share memory
/// go on doing so, at the home of the first.
void place(const std::vector<graph::NamedTensor>& state, const Homes& homes);

/// The ranks' devices and those of the call's tensors, without the CPU.
std::vector<c10::Device> accelerators_of(const Call& call, const Settings& settings);

/// Gives each stage its rank's device or, where ranks have none, that of its parameters.
void assign_devices(Plan& plan, const Call& call, const Settings& settings);

/// Copies each tensor to each device at most once.
class Copies {
 public:
  /// The tensor itself if it is there already.
  at::Tensor on(c10::Device device, const at::Tensor& tensor);

 private:
  using Key = std::tuple<const void*, c10::DeviceType, c10::DeviceIndex>;
  std::map<Key, std::pair<at::Tensor, at::Tensor>> copies_;  // each after its original
};

}  // namespace headrace::pipeline
