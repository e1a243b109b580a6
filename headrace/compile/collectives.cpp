#include "headrace/compile/collectives.h"

#include <algorithm>
#include <iterator>
#include <utility>

#include "headrace/dispatch/sharded.h"

namespace headrace::compile {
namespace {

using graph::ValueId;

// A gradient that moved further would hold its operands for too long.
constexpr ptrdiff_t kMostStepsPassed = 12;

class StartCollective final : public Step {
 public:
  StartCollective(const graph::Graph& graph, const graph::Node& node)
      : node_(node),
        collective_(dispatch::collective_of(node.arguments.back().constant)),
        type_(graph.type(node.results[0])) {
    reads = node.inputs();
    writes = node.outputs();
    const graph::Ref& shard = *node.operand(0);
    Destination& destination = destinations.emplace_back();
    if (shard.type == type_ && type_.covers(graph.type(shard.value)))
      destination.donors = {shard.value};
  }

  void run(Machine& machine) const override {
    const graph::Ref& ref = *node_.operand(0);
    const bool overwrites = !destinations[0].donors.empty() && machine.can_reuse(ref.value);
    const at::Tensor shard = machine.read(ref);
    at::Tensor result = overwrites ? shard : machine.allocate(writes[0], type_);
    machine.await_later(collective_.start(shard, result));
    machine.set(writes[0], std::move(result));
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return print.node(node_);
  }

 private:
  const graph::Node& node_;
  const dispatch::AsyncCollective& collective_;
  graph::TensorType type_;
};

class AwaitCollective final : public Step {
 public:
  explicit AwaitCollective(ValueId result) { reads = {result}; }

  void run(Machine& machine) const override { machine.await(); }
  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return "wait for " + print.values(reads);
  }
};

}  // namespace

std::unique_ptr<Step> make_collective(const graph::Graph& graph, const graph::Node& node) {
  const bool suits = dispatch::is_collective(node.op) && node.results[0] != graph::kBlank &&
                     node.operand(0)->value != graph::kBlank;
  return suits ? std::make_unique<StartCollective>(graph, node) : nullptr;
}

std::vector<std::unique_ptr<Step>> overlap_collectives(std::vector<std::unique_ptr<Step>> steps) {
  std::vector<std::unique_ptr<Step>> ordered;
  ptrdiff_t settled = 0;  // those up to the latest wait
  ValueId pending = graph::kBlank;
  const auto await = [&] {
    if (pending == graph::kBlank) return;
    ordered.push_back(std::make_unique<AwaitCollective>(std::exchange(pending, graph::kBlank)));
    settled = std::ssize(ordered);
  };
  for (std::unique_ptr<Step>& step : steps) {
    const bool starts = dynamic_cast<const StartCollective*>(step.get()) != nullptr;
    if (starts || step->may_have_effects() || std::ranges::count(step->reads, pending) > 0) await();
    if (starts) pending = step->writes[0];
    ordered.push_back(std::move(step));
    if (!starts) continue;
    const ptrdiff_t first = std::max(settled, std::ssize(ordered) - 1 - kMostStepsPassed);
    std::stable_partition(ordered.begin() + first, ordered.end(),
                          [](const auto& each) { return !each->term; });
  }
  await();
  return ordered;
}

}  // namespace headrace::compile
