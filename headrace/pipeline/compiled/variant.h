// One capture of a model, compiled into stages.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <vector>

#include "headrace/compile/program.h"
#include "headrace/compile/variant.h"
#include "headrace/pipeline/compiled/devices.h"

namespace headrace::pipeline {

class Variant final : public compile::Variant {
 public:
  struct Stage {
    compile::Program program;
    std::array<std::vector<int>, 3> senders;  // by pass
    std::array<std::vector<int>, 3> receivers;
    std::map<int, std::vector<graph::TensorType>> sent_types;    // by receiver
    std::array<std::vector<const graph::Node*>, 3> collectives;  // by pass
  };

  /// `is_verbatim` is as in `Call`.
  Variant(graph::Capture capture, const graph::Cut& cut, StageDevices devices,
          bool is_verbatim = false);

  [[nodiscard]] const std::vector<Stage>& stages() const { return stages_; }
  /// Where a stage needs one of the capture's sources, and sums its gradient.
  [[nodiscard]] c10::Device device_of(size_t source, size_t stage) const {
    return devices_.of(stage, capture_.graph.type(capture_.sources[source].value).device);
  }

  /// No other variant has had it.
  [[nodiscard]] uint64_t serial() const { return serial_; }
  /// Of its operators, whichever device of their type they are on.
  [[nodiscard]] const std::string& checksum() const;

  /// The same, for a backward pass in which the outputs that are `unused` get no gradient.
  [[nodiscard]] const Variant& without(const std::vector<bool>& unused,
                                       const graph::Cut& cut) const;

 private:
  std::vector<compile::Program> compile_stages(std::vector<compile::Sections> stages);

  StageDevices devices_;
  std::deque<graph::Capture> retargeted_;  // one for each of the stages' other devices
  std::vector<Stage> stages_;
  bool is_verbatim_;
  uint64_t serial_;
  mutable std::string checksum_;
  mutable std::map<std::vector<bool>, std::unique_ptr<const Variant>> narrowed_;
};

}  // namespace headrace::pipeline
