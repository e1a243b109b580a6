// What a `Pipeline` can be told. Python takes the same as keywords.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "headrace/comm/mesh.h"
#include "headrace/schedule/schedule.h"

namespace headrace {

/// By the names "pp", "dp" and "tp".
using AxisSizes = std::map<std::string, int>;

/// A mesh, none, or a request that the planner pick one.
struct MeshOption : std::optional<Mesh> {
  // NOLINTBEGIN(misc-explicit-constructor)
  using std::optional<Mesh>::optional;
  MeshOption(std::optional<Mesh> mesh) : std::optional<Mesh>(std::move(mesh)) {}
  /// Throws `ArgumentError` unless it is "auto".
  MeshOption(const char* word);
  MeshOption(AxisSizes sizes) : planned(std::move(sizes)) {}
  // NOLINTEND(misc-explicit-constructor)

  /// If the planner is to pick, the sizes that it must keep to.
  std::optional<AxisSizes> planned;
};

struct PipelineOptions {
  /// Threads of this process. By default as many as `devices` or a `Schedule` has. With none of
  /// `ranks`, `devices`, `group` and `mesh`, the ranks are the launcher's if there is one, else one
  /// on each of the machine's GPUs, else two.
  std::optional<int> ranks;
  /// One per rank, to which its stages' parameters and buffers move. They may repeat. With `ranks`
  /// alone, the model stays where it is. With `group` or `mesh`, this process's alone will do.
  std::vector<c10::Device> devices;
  /// Runs as one rank of this group, each of whose ranks makes the same calls.
  std::optional<Group> group;
  /// The same, with the stages along the axis "pp" and replicas of the pipeline along "dp".
  /// Other axes are for sharded parameters. With "auto" the planner picks the mesh, the sharding
  /// and the micro-batches, and every rank passes the same whole batch. `AxisSizes` fix some of
  /// that.
  MeshOption mesh;
  /// By default four per rank, or as many as a `Schedule` has, or one for a lone rank under
  /// `fully_shard`. A batch with fewer rows uses fewer.
  std::optional<int> microbatches;
  /// Submodules that each begin a stage. If empty, the model's `pipe_split()` markers if it has
  /// any, and else a cut balanced by cost.
  std::vector<std::string> split;
  /// "auto", a name that `make_schedule` knows, or a schedule.
  std::variant<std::string, Schedule> schedule = "auto";
  /// The activation limit for "auto", in micro-batches per rank. By default what 1F1B needs.
  std::optional<double> memory;
  /// Captured and fused stages. If false, the children of a `Sequential` run as they are.
  bool compile = true;
  /// Which micro-batches are computed again before their backward pass, in place of keeping their
  /// activations: "never", "except_last" or "always".
  std::string checkpoint = "never";
  /// Under `per_microbatch`, what the loss computes over the rows: "mean" or "sum".
  std::string reduction = "mean";
  /// The dimension along which to split an argument, or nothing to give it whole to each
  /// micro-batch, in place of what is found. In C++ the arguments are named "0", "1", ... and
  /// "target".
  std::map<std::string, std::optional<int64_t>> chunk_spec;
  /// Under `per_microbatch`, updates BatchNorm's running statistics once per step, from the whole
  /// batch.
  bool deferred_batch_norm = false;
  /// A checkpoint that fills the model, which may be on the meta device, once there is a plan. Each
  /// process reads only its own stages.
  std::optional<std::filesystem::path> weights;
  /// Seconds that a process waits for a silent peer before every rank throws.
  double timeout = 600;
  /// Makes each micro-batch a batch of its own, as other pipelines do: BatchNorm and a loss that
  /// mixes rows see only its rows.
  bool per_microbatch = false;
  /// Promises that the model's code does the same for the same shapes, so that it is not traced
  /// again until `recapture`. Python calls it `static`.
  bool is_static = false;
  /// Shards the parameters and their gradients over the axis "dp", which by default has all ranks.
  /// Off by default, unless the planner picks the mesh.
  std::optional<bool> fully_shard;
  /// For each rank's weights, gradients, activations and buffers: bytes, or a text such as "70GiB".
  /// The plan keeps to it at the least cost in time. By default nine tenths of a GPU's memory.
  std::optional<std::variant<double, std::string>> memory_limit;
};

}  // namespace headrace
