// A model is captured as if it were all on one device. This fits that capture to each stage's own.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "headrace/compile/partition.h"
#include "headrace/graph/interpreter.h"

namespace headrace::pipeline {

struct StageDevices {
  c10::Device captured = c10::kCPU;
  std::vector<c10::Device> by_stage;  // empty if the model stays where it is
  std::vector<bool> is_remote;        // by stage: another process runs it

  /// Where a stage holds what the capture saw on `device`. A value that the model keeps on the CPU
  /// beside an accelerator stays there.
  [[nodiscard]] c10::Device of(size_t stage, c10::Device device) const {
    return !by_stage.empty() && device == captured ? by_stage[stage] : device;
  }
};

/// Throws `CaptureError` if a value is on another accelerator than `device`.
void check_on_one_device(const graph::Capture& capture, c10::Device device);

/// These two replace `from` with `to` in what programs read. The first also replaces a device of
/// their type that has no index.
void retarget(graph::Capture& capture, c10::Device from, c10::Device to);
void retarget(compile::Sections& sections, c10::Device from, c10::Device to);

/// By name, for the state that the capture reads or writes: the first stage that does. A buffer
/// goes with the parameters of its own module, if that has any.
std::map<std::string, int> home_stages(const graph::Capture& capture, const graph::Cut& cut);

}  // namespace headrace::pipeline
