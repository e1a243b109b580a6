#include "headrace/base/max_flow.h"

#include <algorithm>
#include <utility>

#include "headrace/base/error.h"

namespace headrace {
namespace {

int reverse_of(int arc) { return arc % 2 == 0 ? arc + 1 : arc - 1; }

}  // namespace

int FlowNetwork::add_vertex() {
  first_.push_back(-1);
  return static_cast<int>(first_.size()) - 1;
}

void FlowNetwork::add_edge(int from, int to, int64_t capacity) {
  const int arc = static_cast<int>(arcs_.size());
  arcs_.push_back({.to = to, .next = std::exchange(first_.at(from), arc), .room = capacity});
  arcs_.push_back({.to = from, .next = std::exchange(first_.at(to), arc + 1), .room = 0});
}

// Along arcs with room, and -1 where there is no way. No way leads on from the sink.
std::vector<int> FlowNetwork::distances(int start, bool backwards) const {
  std::vector<int> distance(first_.size(), -1);
  distance[start] = 0;
  std::vector<int> queue{start};
  for (size_t head = 0; head < queue.size(); ++head) {
    const int from = queue[head];
    for (int arc = first_[from]; arc >= 0; arc = arcs_[arc].next) {
      const int to = arcs_[arc].to;
      if (distance[to] >= 0 || arcs_[backwards ? reverse_of(arc) : arc].room == 0) continue;
      distance[to] = distance[from] + 1;
      if (to != kSink) queue.push_back(to);
    }
  }
  return distance;
}

// A phase of Dinic's algorithm, with two changes that keep long chains linear: the sink takes flow
// from every level, and a vertex passes on all that it can before it reports back.
int64_t FlowNetwork::saturate(const std::vector<int>& level) {
  struct Visit {
    int vertex;
    int64_t offered;
    int64_t passed = 0;
  };
  std::vector<int> current = first_;
  std::vector<Visit> path{{.vertex = kSource, .offered = kUnlimited}};
  while (true) {
    const Visit visit = path.back();
    int& arc = current[visit.vertex];
    if (visit.vertex != kSink && arc >= 0 && visit.passed < visit.offered) {
      const Arc& way = arcs_[arc];
      if (way.room > 0 && (way.to == kSink || level[way.to] == level[visit.vertex] + 1)) {
        path.push_back(
            {.vertex = way.to, .offered = std::min(way.room, visit.offered - visit.passed)});
      } else {
        arc = way.next;
      }
      continue;
    }
    const int64_t passed = visit.vertex == kSink ? visit.offered : visit.passed;
    path.pop_back();
    if (path.empty()) return passed;
    int& taken = current[path.back().vertex];
    arcs_[taken].room -= passed;
    arcs_[reverse_of(taken)].room += passed;
    path.back().passed += passed;
    if (passed < visit.offered) taken = arcs_[taken].next;
  }
}

FlowNetwork::Cut FlowNetwork::minimum_cut() && {
  Cut cut;
  for (auto level = distances(kSource, false); level[kSink] >= 0;
       level = distances(kSource, false)) {
    cut.capacity += saturate(level);
    if (cut.capacity >= kUnlimited) fail("FlowNetwork: every cut crosses an unlimited edge.");
  }
  for (const int distance : distances(kSink, true)) cut.with_sink.push_back(distance >= 0);
  return cut;
}

}  // namespace headrace
