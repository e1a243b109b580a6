// A pipeline's options, checked and with their defaults filled in.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "headrace/pipeline/options.h"
#include "headrace/plan/cluster.h"
#include "headrace/plan/planner.h"
#include "headrace/runtime/executor.h"

namespace headrace::pipeline {

enum class Checkpoint : std::uint8_t { never, except_last, always };
enum class Reduction : std::uint8_t { mean, sum };

inline constexpr std::array<std::string_view, 3> kCheckpointNames{"never", "except_last", "always"};
inline constexpr std::array<std::string_view, 2> kReductionNames{"mean", "sum"};

/// Whether that micro-batch's forward pass runs again before its backward pass.
inline bool recomputes(Checkpoint checkpoint, size_t microbatch, size_t count) {
  return checkpoint == Checkpoint::always ||
         (checkpoint == Checkpoint::except_last && microbatch + 1 < count);
}

/// Whether the options leave it to a launcher to say what the ranks are.
bool asks_launcher(const PipelineOptions& options);

struct Settings {
  /// Throws `ArgumentError` for options that are out of range or contradict each other.
  /// `launched` is the launcher's world, if the options ask for it and there is one.
  explicit Settings(const PipelineOptions& options, const std::optional<Group>& launched = {});

  [[nodiscard]] plan::Constraints constraints() const;
  [[nodiscard]] std::vector<std::pair<std::string, int>> axes() const;
  [[nodiscard]] runtime::Executor::Options executor_options() const;

  [[nodiscard]] bool has_replicas() const;
  /// Whether messages between ranks may have to change their device.
  [[nodiscard]] bool spans_devices() const;
  [[nodiscard]] bool mixes_device_types() const;

  int ranks = 0;             // of one pipeline
  std::optional<Mesh> mesh;  // nothing if they are threads of this pipeline's own
  /// By rank, or empty if the model stays where it is. With a mesh, all are this process's.
  std::vector<c10::Device> devices;
  bool takes_all_gpus = false;  // for want of `ranks` and `devices`
  int microbatches = 0;
  bool may_add_microbatches = false;  // to meet a limit, since the user has named no number
  std::vector<std::string> split;
  std::optional<Schedule> schedule;  // nothing for "auto"
  std::optional<double> memory;
  bool compile = true;
  Checkpoint checkpoint = Checkpoint::never;
  Reduction reduction = Reduction::mean;
  bool deferred_batch_norm = false;
  bool per_microbatch = false;
  bool is_static = false;
  bool fully_shard = false;  // over several replicas
  std::optional<int64_t> memory_limit;
  std::optional<std::filesystem::path> weights;
  double timeout = 0;
  /// These two if the planner has picked the mesh.
  std::optional<Cluster> cluster;
  std::optional<LayoutChoice> choice;

 private:
  void choose_threads(const PipelineOptions& options);
  void join_mesh(const PipelineOptions& options, const std::optional<Group>& launched);
};

}  // namespace headrace::pipeline
