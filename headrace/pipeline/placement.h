// The devices of a call's stages, and copies there of what they read.
#pragma once

#include <map>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "headrace/pipeline/call.h"
#include "headrace/pipeline/settings.h"
#include "headrace/plan/plan.h"
#include "headrace/runtime/parameters.h"

namespace headrace::pipeline {

/// The ranks' devices and those of the call's tensors, without the CPU.
std::vector<c10::Device> accelerators_of(const Call& call, const Settings& settings);

/// Gives the plan its mesh, and each stage its rank's device or, where ranks have none, that of its
/// parameters.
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
