// One capture of a model, compiled into stages.
#pragma once

#include <array>
#include <deque>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "headrace/compile/binding.h"
#include "headrace/compile/partition.h"
#include "headrace/compile/program.h"
#include "headrace/graph/interpreter.h"

namespace headrace::pipeline {

// A model is captured as if it were all on one device. This fits that capture to each stage's own.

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

class Variant final : public compile::Variant {
 public:
  /// A step reads a weight that is gathered, or adds to a gradient of the state.
  struct Use {
    size_t entry = 0;
    std::optional<c10::ScalarType> dtype;  // of a weight
    int collectives_before = 0;            // in its pass
  };

  struct Stage {
    compile::Program program;
    std::array<std::vector<int>, 3> senders;  // by pass
    std::array<std::vector<int>, 3> receivers;
    std::map<int, std::vector<graph::TensorType>> sent_types;  // by receiver
    /// These two by pass. The collectives are with its shards, and the exchanges of tokens.
    std::array<std::vector<const graph::Node*>, 3> collectives;
    std::array<std::vector<Use>, 3> uses;
  };

  struct Options {
    StageDevices devices;
    bool is_verbatim = false;     // as in `Call`
    std::vector<size_t> experts;  // the sources that stay in their replicas' shards
    std::vector<double> budgets;  // by stage, as in `StagePlan`
    bool can_run = true;          // or else it serves a prediction
  };

  Variant(graph::Capture capture, const graph::Cut& cut, Options options);

  [[nodiscard]] const std::vector<size_t>& experts() const { return options_.experts; }
  [[nodiscard]] const std::vector<Stage>& stages() const { return stages_; }
  /// Where a stage needs one of the capture's sources, and sums its gradient.
  [[nodiscard]] c10::Device device_of(size_t source, size_t stage) const {
    return options_.devices.of(stage, capture_.graph.type(capture_.sources[source].value).device);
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

  Options options_;
  std::deque<graph::Capture> retargeted_;  // one for each of the stages' other devices
  std::vector<Stage> stages_;
  uint64_t serial_;
  mutable std::string checksum_;
  mutable std::map<std::vector<bool>, std::unique_ptr<const Variant>> narrowed_;
};

}  // namespace headrace::pipeline
