// Keeps an evaluator of the whole batch within about one layer's activations.
#pragma once

#include <cstdint>
#include <deque>
#include <set>
#include <vector>

#include "headrace/graph/graph.h"

namespace headrace::graph {

/// Decides which activations an evaluator lets go of: those that no node of the forward pass has
/// still to read. The graph may be growing, so the latest of them stay, and more do once one has
/// been missed.
class Eviction {
 public:
  void begin(const Graph& graph, const std::set<NodeId>& nodes);
  /// For each of those nodes, once it has run. Returns the values to let go of.
  std::vector<ValueId> after(const Graph& graph, NodeId node);
  [[nodiscard]] int64_t peak_bytes() const { return peak_; }

 private:
  std::vector<bool> is_pending_;  // by node
  std::vector<int> pending_reads_;
  std::vector<bool> is_held_;
  std::deque<ValueId> unread_;  // the oldest first
  int64_t unread_bytes_ = 0;
  int64_t largest_ = 0;
  int64_t window_ = 8;  // times the largest
  int64_t bytes_ = 0;
  int64_t peak_ = 0;
};

}  // namespace headrace::graph
