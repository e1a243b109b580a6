#include "headrace/compile/fusion.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <functional>
#include <iterator>
#include <ranges>
#include <utility>

#include "headrace/compile/formulas.h"
#include "headrace/dispatch/random.h"

namespace headrace::compile {
namespace {

// These bound the work per node.
constexpr size_t kMostFusedNodes = 64;
constexpr size_t kMostSiblings = 4;
// Groups further apart would keep their values alive for too long if they were to meet.
constexpr size_t kSiblingDistance = 128;

using Indices = c10::SmallVector<size_t, 4>;

// Of all that decides whether it fits into a kernel, but for which values it reads and writes.
size_t hash_of(const graph::Graph& graph, const graph::Node& node, const Formula& formula) {
  size_t hash = std::hash<graph::Operator>()(node.op);
  const auto mix = [&](c10::IntArrayRef numbers) {
    for (const int64_t number : numbers) hash = dispatch::mix_seed(hash, number);
  };
  const auto add = [&](const Walk& walk) {
    mix(walk.strides);
    mix({walk.offset, walk.value < 0 ? -1 : static_cast<int>(graph.type(walk.value).dtype)});
  };
  mix(formula.sizes);
  mix({static_cast<int64_t>(formula.reduced.to_ulong()), std::ssize(formula.body)});
  mix(formula.bounds);
  std::ranges::for_each(formula.inputs, add);
  std::ranges::for_each(formula.results, add, &Formula::Result::walk);
  return hash;
}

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
    for (const Indices& slot : slots_) {
      std::optional<KernelPlan> kernel = slot.size() > 1 ? plan(slot) : std::nullopt;
      if (!kernel) {
        for (const size_t member : slot) groups.push_back({{members_[member].id}, plan({member})});
        continue;
      }
      Group& group = groups.emplace_back(Group{.plan = std::move(kernel)});
      for (const size_t member : slot) group.nodes.push_back(members_[member].id);
    }
    return groups;
  }

 private:
  struct Member {
    graph::NodeId id;
    std::optional<Formula> formula;
    graph::ValueIds inputs;
    size_t slot;
    size_t hash = 0;
    Indices producers;
    Indices readers;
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
    if (member.formula) member.hash = hash_of(graph_, node, *member.formula);
    slots_[index].push_back(index);
  }

  // One merger can make way for another, so each is followed by a new look at the whole group's.
  void merge_producers(size_t member) {
    while (members_[member].formula) {
      c10::SmallVector<size_t, 16> feeders;
      for (const size_t each : slots_[members_[member].slot]) {
        for (const size_t producer : members_[each].producers) {
          if (std::ranges::count(feeders, members_[producer].slot) == 0)
            feeders.push_back(members_[producer].slot);
        }
      }
      std::ranges::sort(feeders, std::greater());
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
      Indices& earlier = siblings_[input.value];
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
  [[nodiscard]] bool is_tied(size_t slot, Indices Member::* links, size_t early,
                             size_t late) const {
    return std::ranges::any_of(slots_[slot], [&](size_t member) {
      return std::ranges::any_of(members_[member].*links, [&](size_t other) {
        return members_[other].slot > early && members_[other].slot < late;
      });
    });
  }

  bool merge(size_t one, size_t other) {
    const auto [early, late] = std::minmax(one, other);
    const auto is_fusible = [&](size_t slot) {
      return members_[slots_[slot][0]].formula.has_value();
    };
    if (early == late || !is_fusible(early) || !is_fusible(late) ||
        slots_[early].size() + slots_[late].size() > kMostFusedNodes) {
      return false;
    }
    const bool can_sink = !is_tied(early, &Member::readers, early, late);
    if (!can_sink && is_tied(late, &Member::producers, early, late)) return false;
    Indices merged;
    std::ranges::merge(slots_[early], slots_[late], std::back_inserter(merged));
    if (!makes_kernel(merged)) return false;
    const size_t slot = can_sink ? late : early;
    for (const size_t member : merged) members_[member].slot = slot;
    slots_[early].clear();
    slots_[late].clear();
    slots_[slot] = std::move(merged);
    return true;
  }

  [[nodiscard]] graph::ValueIds inputs_of(const Indices& group) const {
    graph::ValueIds inputs;
    for (const size_t member : group) inputs.append(members_[member].inputs);
    return inputs;
  }

  [[nodiscard]] bool is_needed(graph::ValueId value, const graph::ValueIds& inside) const {
    return count_reads_(value) > std::ranges::count(inside, value);
  }

  // A model's layers repeat, and so do these questions. A wrong answer would only cost speed, since
  // each group is planned at the end.
  bool makes_kernel(const Indices& group) {
    const graph::ValueIds inside = inputs_of(group);
    const auto place_of = [&](graph::ValueId value) {
      return std::ranges::find(inside, value) - inside.begin();
    };
    size_t hash = 0;
    const auto add = [&](size_t number) { hash = dispatch::mix_seed(hash, number); };
    for (const graph::ValueId input : inside) add(place_of(input));
    for (const size_t member : group) {
      add(members_[member].hash);
      for (const Formula::Result& result : members_[member].formula.value().results) {
        add(place_of(result.walk.value));
        add(is_needed(result.walk.value, inside) ? 1 : 0);
      }
    }
    const auto [answer, is_new] = answers_.emplace(hash, false);
    if (is_new) answer->second = plan(group).has_value();
    return answer->second;
  }

  [[nodiscard]] std::optional<KernelPlan> plan(const Indices& group) const {
    c10::SmallVector<const Formula*, kMostFusedNodes> formulas;
    for (const size_t index : group) {
      const Member& member = members_[index];
      if (!member.formula) return std::nullopt;
      formulas.push_back(&*member.formula);
    }
    const graph::ValueIds inside = inputs_of(group);
    return plan_kernel(graph_, formulas,
                       [&](graph::ValueId value) { return is_needed(value, inside); });
  }

  const graph::Graph& graph_;
  c10::function_ref<int(graph::ValueId)> count_reads_;
  std::vector<Member> members_;
  std::vector<Indices> slots_;  // each one's members, in order
  ska::flat_hash_map<graph::ValueId, size_t> made_by_;
  ska::flat_hash_map<graph::ValueId, Indices> siblings_;  // the members that read it
  ska::flat_hash_map<size_t, bool> answers_;
};

// Each comes as soon as its operands exist, so that they can be freed.
std::vector<Group> with_matmuls(const graph::Graph& graph, std::vector<Group> groups,
                                std::span<const graph::NodeId> matmuls) {
  ska::flat_hash_map<graph::ValueId, size_t> groups_before;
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
  all.reserve(groups.size() + matmuls.size());
  for (size_t i = 0; i < ready.size(); ++i) {
    if (i > 0) all.push_back(std::move(groups[i - 1]));
    for (const graph::NodeId id : ready[i]) all.push_back({.nodes = {id}});
  }
  return all;
}

}  // namespace

std::vector<Group> fuse(const graph::Graph& graph, std::span<const graph::NodeId> nodes,
                        c10::function_ref<int(graph::ValueId)> count_reads) {
  std::vector<bool> is_read(graph.values.size());
  for (const graph::NodeId id : nodes) {
    for (const graph::ValueId input : graph.nodes[id].inputs()) is_read[input] = true;
  }
  // A weight's gradient would keep the kernel that makes its operand again from joining a later
  // one.
  std::vector<graph::NodeId> loose;
  std::vector<graph::NodeId> others;
  for (const graph::NodeId id : nodes) {
    const graph::Node& node = graph.nodes[id];
    const bool is_loose = node.backward && node.name() == "aten::mm" && !is_read[node.output()];
    (is_loose ? loose : others).push_back(id);
  }
  return with_matmuls(graph, Fuser(graph, others, count_reads).run(), loose);
}

// A sum's rounding depends on the loops that it shares.
bool fuses_cheaply(const std::optional<Formula>& formula) {
  return formula && formula->reduced.none() &&
         std::ranges::none_of(formula->results, &Formula::Result::sums_columns);
}

}  // namespace headrace::compile
