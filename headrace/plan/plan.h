// How a pipeline has laid out its model, or would.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>
#include <iosfwd>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "headrace/schedule/costs.h"
#include "headrace/schedule/schedule.h"

namespace headrace {

struct StagePlan {
  int rank = 0;
  c10::Device device = c10::kCPU;
  /// Those it reads, under the model's own names. A tied weight is in several stages.
  std::vector<std::string> parameters;
  /// Its estimated share of the work, from 0 to 1.
  double share = 0;
  /// What its forward pass saves of one micro-batch. Unknown for an eager stage.
  std::optional<int64_t> saved_bytes;
  /// Below 1, it saves only that share, or as little as it can, and computes the rest again.
  double memory_budget = 1;
};

/// A rank's peak, in bytes.
struct MemoryUse {
  int64_t weights = 0;  // with their casts and gathered copies, and the buffers
  int64_t gradients = 0;
  int64_t optimizer = 0;    // AdamW's state, if the limit has to hold it
  int64_t activations = 0;  // and the batch

  [[nodiscard]] int64_t total() const { return weights + gradients + optimizer + activations; }
};

/// What the planner adds if it has picked the mesh, or made a dry run.
struct LayoutChoice {
  std::string cluster;
  bool fully_shard = false;
  std::vector<std::string> experts;  // the parameters that are sharded over "dp", and stay there
  int64_t memory_limit = 0;          // or 0 for none
  int64_t batch = 0;                 // tokens if it `has_tokens`, and else rows
  bool has_tokens = false;
  /// The next best layouts, each with why it loses.
  std::vector<std::string> alternatives;
  /// Python that runs this one, given `model`.
  std::string code;
};

struct Plan {
  std::vector<StagePlan> stages;
  Schedule schedule;
  /// The estimated share of a step for which a rank is idle.
  double bubble = 0;
  /// For the latest call, each place where the micro-batches must wait for each other: the
  /// operator, its line in the model's code, and the cost.
  std::vector<std::string> barriers;
  /// Each axis with its size, in order.
  std::vector<std::pair<std::string, int>> mesh;

  // The rest are predictions, of which eager stages have none.

  /// By rank of the mesh, for the latest step: weights, gradients, activations and the batch, and
  /// AdamW's state if there is a `choice`.
  std::vector<int64_t> peak_bytes;
  /// These three for the batch that it was made for. The first is by rank of one pipeline.
  std::vector<MemoryUse> memory;
  double seconds = 0;     // of a step, without the optimizer's
  schedule::Costs costs;  // in seconds
  std::optional<LayoutChoice> choice;

  /// Takes the peaks of one pipeline's ranks, which the mesh's other axes repeat.
  void set_peaks(const std::vector<int64_t>& bytes);
  /// Draws the predicted timeline and memory, as `schedule::write_trace` does.
  void trace(const std::filesystem::path& path) const;
  /// For each stage, the first and the last of the modules whose parameters it reads.
  [[nodiscard]] std::vector<std::string> labels_of_stages() const;
};

/// A table with a row per stage. With a `choice`, one with a row per rank, and all else about that.
std::ostream& operator<<(std::ostream& out, const Plan& plan);

}  // namespace headrace
