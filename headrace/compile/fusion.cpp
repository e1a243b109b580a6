#include "headrace/compile/fusion.h"

#include <algorithm>
#include <iterator>
#include <set>
#include <unordered_map>
#include <utility>

#include "headrace/compile/pointwise.h"

namespace headrace::compile {
namespace {

// Beyond this a kernel takes long to build and spills its registers.
constexpr size_t kMostFusedNodes = 32;

// Each node starts a group, and takes in the groups that feed it element by element. A group runs
// where its last node stood, so it closes once any other reads from it: then none can form a cycle.
class Fuser {
 public:
  explicit Fuser(const graph::Graph& graph) : graph_(graph) {}

  void add(graph::NodeId id) {
    const graph::Node& node = graph_.nodes[id];
    Group group{.nodes = {id}};
    std::set<size_t> feeders;
    for (const graph::ValueId input : node.inputs()) {
      if (const auto found = open_.find(input); found != open_.end()) feeders.insert(found->second);
    }
    if (std::optional<Pointwise> code = lower_pointwise(graph_, node)) {
      group.nest.emplace(*code);
      group.code.push_back(std::move(*code));
    }
    for (const size_t feeder : feeders) {
      for (const Pointwise& code : groups_[feeder].code) open_.erase(code.output.value);
      if (group.nest) absorb(groups_[feeder], group);
    }
    for (const Pointwise& code : group.code) open_[code.output.value] = groups_.size();
    groups_.push_back(std::move(group));
  }

  std::vector<Group> finish() && {
    std::erase_if(groups_, [](const Group& group) { return group.nodes.empty(); });
    return std::move(groups_);
  }

 private:
  static bool feeds_in_step(const Group& feeder, const Pointwise& reader) {
    return std::ranges::all_of(reader.inputs, [&](const graph::Ref& input) {
      return std::ranges::all_of(feeder.code, [&](const Pointwise& writer) {
        return writer.output.value != input.value ||
               (writer.output.type.dtype == input.type.dtype &&
                reads_in_step(input.type, reader.output.type));
      });
    });
  }

  static void absorb(Group& feeder, Group& group) {
    std::optional<LoopNest> nest = feeder.nest->joined(*group.nest);
    if (!nest || feeder.nodes.size() + group.nodes.size() > kMostFusedNodes ||
        !feeds_in_step(feeder, group.code.back())) {
      return;
    }
    std::ranges::move(group.nodes, std::back_inserter(feeder.nodes));
    std::ranges::move(group.code, std::back_inserter(feeder.code));
    group = std::exchange(feeder, {});
    group.nest = std::move(nest);
  }

  const graph::Graph& graph_;
  std::vector<Group> groups_;
  std::unordered_map<graph::ValueId, size_t> open_;  // the values of groups that can still grow
};

}  // namespace

bool fuses_cheaply(const graph::Graph& graph, const graph::Node& node) {
  return lower_pointwise(graph, node).has_value();
}

std::vector<Group> fuse(const graph::Graph& graph, std::span<const graph::NodeId> nodes) {
  Fuser fuser(graph);
  for (const graph::NodeId id : nodes) fuser.add(id);
  return std::move(fuser).finish();
}

}  // namespace headrace::compile
