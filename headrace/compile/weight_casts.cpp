#include "headrace/compile/weight_casts.h"

#include "headrace/compile/operator_step.h"

namespace headrace::compile {
namespace {

class WeightCastStep final : public OperatorStep {
 public:
  using OperatorStep::OperatorStep;

  void run(Machine& machine) const override {
    const Context& context = machine.context();
    machine.set(writes[0], context.casts->get(machine.read(*node_.operand(0)),
                                              graph_.type(writes[0]), *context.arena));
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return OperatorStep::text(print) + " once";
  }
};

}  // namespace

at::Tensor WeightCasts::get(const at::Tensor& weight, const graph::TensorType& type, Arena& arena) {
  const void* address = weight.const_data_ptr();
  for (auto [known, end] = by_address_.equal_range(address); known != end; ++known) {
    const auto& [earlier, cast] = known->second;
    if (graph::TensorType::of(earlier).describes(weight) && type.describes(cast)) return cast;
  }
  return by_address_.emplace(address, Entry{weight, arena.allocate(type).copy_(weight)})
      ->second.cast;
}

std::unique_ptr<Step> make_weight_cast(const graph::Graph& graph, const graph::Node& node) {
  return std::make_unique<WeightCastStep>(graph, node);
}

}  // namespace headrace::compile
