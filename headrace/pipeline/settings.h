// A pipeline's options, checked and with their defaults filled in.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "headrace/pipeline/options.h"

namespace headrace::pipeline {

enum class Checkpoint : std::uint8_t { never, except_last, always };
enum class Reduction : std::uint8_t { mean, sum };

struct Settings {
  /// Throws `ArgumentError` for options that are out of range or contradict each other.
  explicit Settings(const PipelineOptions& options);

  [[nodiscard]] bool recomputes(size_t microbatch, size_t count) const {
    return checkpoint == Checkpoint::always ||
           (checkpoint == Checkpoint::except_last && microbatch + 1 < count);
  }

  /// Whether messages between ranks may have to change their device.
  [[nodiscard]] bool spans_devices() const;
  [[nodiscard]] bool mixes_device_types() const;

  int ranks = 0;
  std::vector<c10::Device> devices;  // by rank, or empty if the model stays where it is
  bool takes_all_gpus = false;       // for want of `ranks` and `devices`
  int microbatches = 0;
  std::vector<std::string> split;
  std::optional<Schedule> schedule;  // nothing for "auto"
  std::optional<double> memory;
  bool compile = true;
  Checkpoint checkpoint = Checkpoint::never;
  Reduction reduction = Reduction::mean;
  bool deferred_batch_norm = false;
};

}  // namespace headrace::pipeline
