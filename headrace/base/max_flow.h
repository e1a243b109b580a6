// The minimum cut of a directed graph, by maximum flow.
#pragma once

#include <cstdint>
#include <vector>

namespace headrace {

class FlowNetwork {
 public:
  static constexpr int kSource = 0;
  static constexpr int kSink = 1;
  /// The capacity of an edge that must not be cut. Some cut must cost less.
  static constexpr int64_t kUnlimited = INT64_MAX / 4;

  struct Cut {
    int64_t capacity = 0;
    std::vector<bool> with_sink;  // by vertex
  };

  int add_vertex();
  void add_edge(int from, int to, int64_t capacity = kUnlimited);

  /// Of all the cheapest cuts, the one that leaves the fewest vertices with the sink. It does not
  /// recurse, and a long chain with many ways to the sink takes linear time.
  Cut minimum_cut() &&;

 private:
  struct Arc {
    int to;
    int next;  // of those that leave the same vertex
    int64_t room;
  };

  [[nodiscard]] std::vector<int> distances(int start, bool backwards) const;
  int64_t saturate(const std::vector<int>& level);

  std::vector<int> first_{-1, -1};
  std::vector<Arc> arcs_;  // in pairs, each the reverse of the other
};

}  // namespace headrace
