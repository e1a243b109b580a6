#include "headrace/graph/eviction.h"

#include <algorithm>

namespace headrace::graph {
namespace {

// As under autocast. A graph that is still being traced has no `is_weight_cast` marks.
bool is_cast_of_state(const Graph& graph, const Node& node) {
  return node.name() == "aten::_to_copy" && !graph.values[node.output()].depends_on_batch;
}

}  // namespace

void Eviction::begin(const Graph& graph, const std::set<NodeId>& nodes) {
  pending_reads_.resize(graph.values.size());
  is_held_.resize(graph.values.size());
  const auto expect = [&](size_t node) {
    is_pending_[node] = true;
    for (const ValueId input : graph.nodes[node].inputs()) ++pending_reads_[input];
  };
  for (size_t node = is_pending_.size(); node < graph.nodes.size(); ++node) {
    is_pending_.push_back(false);
    if (!graph.nodes[node].backward) expect(node);
  }
  bool has_missed = false;
  for (const NodeId node : nodes) {
    if (is_pending_[node]) continue;
    has_missed |= !graph.nodes[node].backward && !is_cast_of_state(graph, graph.nodes[node]);
    expect(node);
  }
  if (has_missed && window_ * largest_ < 2 * peak_) window_ *= 2;
}

std::vector<ValueId> Eviction::after(const Graph& graph, NodeId node) {
  const auto bytes_of = [&](ValueId value) { return graph.type(value).extent_bytes(); };
  std::vector<ValueId> evicted;
  const auto evict = [&](ValueId value) {
    is_held_[value] = false;
    bytes_ -= bytes_of(value);
    evicted.push_back(value);
  };
  const auto note_if_unread = [&](ValueId value) {
    if (!is_held_[value] || pending_reads_[value] > 0) return;
    if (is_cast_of_state(graph, *graph.producer(value))) {
      evict(value);
      return;
    }
    if (std::erase(unread_, value) == 0) unread_bytes_ += bytes_of(value);
    unread_.push_back(value);
  };
  for (const ValueId output : graph.nodes[node].outputs()) {
    if (!graph.values[output].depends_on_weights || is_held_[output]) continue;
    is_held_[output] = true;
    bytes_ += bytes_of(output);
    if (!is_cast_of_state(graph, graph.nodes[node]))
      largest_ = std::max(largest_, bytes_of(output));
  }
  peak_ = std::max(peak_, bytes_);
  is_pending_[node] = false;
  for (const ValueId input : graph.nodes[node].inputs()) {
    --pending_reads_[input];
    note_if_unread(input);
  }
  std::ranges::for_each(graph.nodes[node].outputs(), note_if_unread);
  for (; unread_bytes_ > window_ * largest_; unread_.pop_front()) {
    unread_bytes_ -= bytes_of(unread_.front());
    if (pending_reads_[unread_.front()] == 0) evict(unread_.front());
  }
  return evicted;
}

}  // namespace headrace::graph
