// How long a rank's operators, messages and collectives take.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "headrace/graph/capture.h"
#include "headrace/graph/cost.h"
#include "headrace/plan/cluster.h"
#include "headrace/plan/measurements.h"
#include "headrace/schedule/program.h"

namespace headrace::plan {

/// The sizes of the axes "pp", "dp" and "tp". Ranks fill them with the last fastest.
struct MeshSizes {
  int pp = 1;
  int dp = 1;
  int tp = 1;

  auto operator<=>(const MeshSizes&) const = default;
};

/// Some ranks that issue collectives together.
struct Peers {
  int ranks = 1;
  Link link{1, 0};

  /// `bytes` are those of the whole tensor, or in an all-to-all those of one rank.
  [[nodiscard]] double seconds(schedule::Collective::Kind kind, double bytes) const;
};

struct Rates {
  /// Of a GPU that is not here. Otherwise operators are timed.
  std::optional<Throughput> gpu;
  /// A larger operator's time is worked out from the device's rates.
  int64_t most_timed_bytes = 1'000'000'000;
  /// Whether a rank computes while its messages travel. A CPU's cores must copy them.
  bool overlaps = false;
  Link stages{graph::kBytesPerSecond, graph::kMessageLatency};
  Peers replicas;
  Peers experts;  // the same ranks, in an all-to-all
  Peers shards;

  /// So that timing never takes much of that limit. 0 is none.
  void limit_timing(int64_t memory_limit) {
    constexpr int64_t kAlwaysTimed = 16'000'000;
    if (memory_limit > 0)
      most_timed_bytes = std::clamp(memory_limit / 2, kAlwaysTimed, most_timed_bytes);
  }
};

Rates rates_on(const Cluster& cluster, const MeshSizes& mesh);

/// In seconds, and 0 for a node that does not run for each micro-batch.
std::vector<double> node_times(const graph::Capture& capture, const Rates& rates);

/// Of one pass over so many bytes of a device's memory.
double memory_time(double bytes, c10::Device device, const Rates& rates);

}  // namespace headrace::plan
