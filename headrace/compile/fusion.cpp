#include "headrace/compile/fusion.h"

#include <algorithm>
#include <functional>
#include <iterator>
#include <ranges>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "headrace/compile/formulas.h"

namespace headrace::compile {
namespace {

// These bound the work per node.
constexpr size_t kMostFusedNodes = 64;
constexpr size_t kMostSiblings = 4;
// Groups further apart would keep their values alive for too long if they were to meet.
constexpr size_t kSiblingDistance = 128;

// Each node starts as a group, in a slot of its own. Two groups merge if one can move to the
// other's slot without passing a group that it feeds or reads, so no cycle can form, and if they
// make one kernel. Producers merge with their readers first, and then groups that read the same
// tensor.
class Fuser {
 public:
  Fuser(const graph::Graph& graph, std::span<const graph::NodeId> nodes,
        c10::function_ref<int(graph::ValueId)> count_reads)
      : graph_(graph), count_reads_(count_reads), slots_(nodes.size()) {
    members_.reserve(nodes.size());
    for (const graph::NodeId id : nodes) add(id);
  }

  std::vector<Group> run() && {
    for (size_t member = 0; member < members_.size(); ++member) merge_producers(member);
    for (size_t member = 0; member < members_.size(); ++member) merge_siblings(member);
    std::vector<Group> groups;
    for (Slot& slot : slots_) {
      if (slot.members.empty()) continue;
      Group& group = groups.emplace_back();
      for (const size_t member : slot.members) group.nodes.push_back(members_[member].id);
      group.plan = slot.plan ? std::move(slot.plan) : plan(slot.members);
    }
    return groups;
  }

 private:
  struct Member {
    graph::NodeId id;
    std::optional<Formula> formula;
    std::vector<graph::ValueId> inputs;
    size_t slot;
    std::vector<size_t> producers;
    std::vector<size_t> readers;
  };

  struct Slot {
    std::vector<size_t> members;     // in order
    std::optional<KernelPlan> plan;  // once there are several
  };

  void add(graph::NodeId id) {
    const graph::Node& node = graph_.nodes[id];
    const size_t index = members_.size();
    Member& member = members_.emplace_back(id, formula_of(graph_, node), node.inputs(), index);
    for (const graph::ValueId input : member.inputs) {
      const auto found = made_by_.find(input);
      if (found == made_by_.end()) continue;
      member.producers.push_back(found->second);
      members_[found->second].readers.push_back(index);
    }
    for (const graph::ValueId output : node.outputs()) made_by_[output] = index;
    slots_[index].members = {index};
  }

  // One merger can make way for another, so each is followed by a new look at the whole group's.
  void merge_producers(size_t member) {
    while (members_[member].formula) {
      std::set<size_t, std::greater<>> feeders;
      for (const size_t each : slots_[members_[member].slot].members) {
        for (const size_t producer : members_[each].producers)
          feeders.insert(members_[producer].slot);
      }
      if (std::ranges::none_of(feeders,
                               [&](size_t slot) { return merge(slot, members_[member].slot); }))
        return;
    }
  }

  void merge_siblings(size_t member) {
    const std::optional<Formula>& formula = members_[member].formula;
    if (!formula) return;
    for (const Walk& input : formula->inputs) {
      if (input.value == kPositions || 2 * graph_.type(input.value).numel() <= formula->points())
        continue;
      std::vector<size_t>& earlier = siblings_[input.value];
      for (const size_t sibling : earlier | std::views::reverse | std::views::take(kMostSiblings)) {
        if (member - sibling <= kSiblingDistance &&
            merge(members_[sibling].slot, members_[member].slot)) {
          merge_producers(member);
        }
      }
      if (earlier.empty() || earlier.back() != member) earlier.push_back(member);
    }
  }

  // Whether a member in `slot` has one of its `links` strictly between two slots.
  [[nodiscard]] bool is_tied(size_t slot, std::vector<size_t> Member::* links, size_t early,
                             size_t late) const {
    return std::ranges::any_of(slots_[slot].members, [&](size_t member) {
      return std::ranges::any_of(members_[member].*links, [&](size_t other) {
        return members_[other].slot > early && members_[other].slot < late;
      });
    });
  }

  bool merge(size_t one, size_t other) {
    const auto [early, late] = std::minmax(one, other);
    const auto is_fusible = [&](size_t slot) {
      return members_[slots_[slot].members[0]].formula.has_value();
    };
    if (early == late || !is_fusible(early) || !is_fusible(late) ||
        slots_[early].members.size() + slots_[late].members.size() > kMostFusedNodes) {
      return false;
    }
    const bool can_sink = !is_tied(early, &Member::readers, early, late);
    if (!can_sink && is_tied(late, &Member::producers, early, late)) return false;
    Slot merged;
    std::ranges::merge(slots_[early].members, slots_[late].members,
                       std::back_inserter(merged.members));
    merged.plan = plan(merged.members);
    if (!merged.plan) return false;
    const size_t slot = can_sink ? late : early;
    for (const size_t member : merged.members) members_[member].slot = slot;
    slots_[early] = slots_[late] = {};
    slots_[slot] = std::move(merged);
    return true;
  }

  [[nodiscard]] std::optional<KernelPlan> plan(const std::vector<size_t>& group) const {
    std::vector<const Formula*> formulas;
    std::unordered_map<graph::ValueId, int> inside;
    for (const size_t index : group) {
      const Member& member = members_[index];
      if (!member.formula) return std::nullopt;
      formulas.push_back(&*member.formula);
      for (const graph::ValueId input : member.inputs) ++inside[input];
    }
    return plan_kernel(graph_, formulas,
                       [&](graph::ValueId value) { return count_reads_(value) > inside[value]; });
  }

  const graph::Graph& graph_;
  c10::function_ref<int(graph::ValueId)> count_reads_;
  std::vector<Member> members_;
  std::vector<Slot> slots_;
  std::unordered_map<graph::ValueId, size_t> made_by_;
  std::unordered_map<graph::ValueId, std::vector<size_t>> siblings_;  // the members that read it
};

// Each comes as soon as its operands exist, so that they can be freed.
std::vector<Group> with_matmuls(const graph::Graph& graph, std::vector<Group> groups,
                                std::span<const graph::NodeId> matmuls) {
  std::unordered_map<graph::ValueId, size_t> groups_before;
  for (size_t i = 0; i < groups.size(); ++i) {
    for (const graph::NodeId id : groups[i].nodes) {
      for (const graph::ValueId output : graph.nodes[id].outputs()) groups_before[output] = i + 1;
    }
  }
  std::vector<std::vector<graph::NodeId>> ready(groups.size() + 1);
  for (const graph::NodeId id : matmuls) {
    size_t place = 0;
    for (const graph::ValueId input : graph.nodes[id].inputs())
      place = std::max(place, groups_before[input]);
    ready[place].push_back(id);
  }
  std::vector<Group> all;
  for (size_t i = 0; i < ready.size(); ++i) {
    if (i > 0) all.push_back(std::move(groups[i - 1]));
    for (const graph::NodeId id : ready[i]) all.push_back({.nodes = {id}});
  }
  return all;
}

}  // namespace

std::vector<Group> fuse(const graph::Graph& graph, std::span<const graph::NodeId> nodes,
                        c10::function_ref<int(graph::ValueId)> count_reads) {
  std::unordered_set<graph::ValueId> read;
  for (const graph::NodeId id : nodes) {
    for (const graph::ValueId input : graph.nodes[id].inputs()) read.insert(input);
  }
  // A weight's gradient would keep the kernel that makes its operand again from joining a later
  // one.
  std::vector<graph::NodeId> loose;
  std::vector<graph::NodeId> others;
  for (const graph::NodeId id : nodes) {
    const graph::Node& node = graph.nodes[id];
    const bool is_loose =
        node.backward && node.name() == "aten::mm" && !read.contains(node.outputs().at(0));
    (is_loose ? loose : others).push_back(id);
  }
  return with_matmuls(graph, Fuser(graph, others, count_reads).run(), loose);
}

// A sum's rounding depends on the loops that it shares.
bool fuses_cheaply(const graph::Graph& graph, const graph::Node& node) {
  const std::optional<Formula> formula = formula_of(graph, node);
  return formula && formula->reduced.none() &&
         std::ranges::none_of(formula->results, &Formula::Result::sums_columns);
}

}  // namespace headrace::compile
