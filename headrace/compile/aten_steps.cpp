#include "headrace/compile/aten_steps.h"

#include <ATen/ops/mm.h>

#include <utility>

namespace headrace::compile {
namespace {

using graph::Node;
using graph::TensorType;
using graph::Term;

bool is_product(const Node& node) {
  return node.name() == "aten::mm" && node.op.schema().overload_name().empty();
}

class Call : public Step {
 public:
  Call(const graph::Graph& graph, const Node& node) : graph_(graph), node_(node) {
    reads = node.inputs();
    writes = node.outputs();
  }

  void run(Machine& machine) const override {
    graph::run_node(graph_, node_, machine, machine.context().seed);
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return print.node(node_);
  }

 protected:
  const graph::Graph& graph_;
  const Node& node_;
};

// Writes to a buffer from the pool.
class Product final : public Call {
 public:
  using Call::Call;

  void run(Machine& machine) const override {
    at::Tensor result = machine.context().pool->allocate(graph_.type(writes[0]));
    at::mm_out(result, machine.read(*node_.operand(0)), machine.read(*node_.operand(1)));
    machine.set(writes[0], std::move(result));
  }
};

void announce(const Machine& machine, const Term& term) {
  if (machine.context().on_term) machine.context().on_term(term.source);
}

class Accumulation final : public Step {
 public:
  explicit Accumulation(Term term) : term_(std::move(term)) { reads = {term_.ref.value}; }

  void run(Machine& machine) const override {
    Accumulator& accumulator = *machine.context().accumulators[term_.source];
    if (std::exchange(accumulator.is_empty, false)) {
      accumulator.sum.copy_(machine.read(term_.ref));
    } else {
      accumulator.sum.add_(machine.read(term_.ref));
    }
    announce(machine, term_);
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return print.term(term_);
  }

 private:
  Term term_;
};

class DirectAccumulation final : public Step {
 public:
  /// `target` is the accumulator in the shape of the node's result.
  DirectAccumulation(const Node& node, Term term, TensorType target)
      : node_(node),
        term_(std::move(term)),
        target_(std::move(target)),
        is_product_(is_product(node)) {
    reads = node.inputs();
  }

  void run(Machine& machine) const override {
    add(machine);
    announce(machine, term_);
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return concat(print.term(term_), " inside ", print.node(node_));
  }

 private:
  void add(Machine& machine) const {
    Accumulator& accumulator = *machine.context().accumulators[term_.source];
    const at::Tensor target = graph::read_as(accumulator.sum, target_);
    const at::Tensor first = machine.read(*node_.operand(0));
    const at::Tensor second = machine.read(*node_.operand(1));
    const bool is_empty = std::exchange(accumulator.is_empty, false);
    if (is_product_) {
      target.addmm_(first, second, /*beta=*/is_empty ? 0 : 1);
      return;
    }
    if (is_empty) target.zero_();
    const at::Tensor indices = second.reshape(-1);
    at::Tensor rows = first.reshape({indices.size(0), target.size(1)});
    if (const int64_t padding = node_.argument("padding_idx")->constant.toInt(); padding >= 0) {
      rows = rows.masked_fill(indices.eq(padding).unsqueeze(1), 0);
    }
    target.index_add_(0, indices, rows);
  }

  const Node& node_;
  Term term_;
  TensorType target_;
  bool is_product_;
};

bool is_embedding_gradient(const Node& node) {
  return node.name() == "aten::embedding_dense_backward" && node.arguments.size() == 5 &&
         node.operand(0)->type.device.is_cpu() &&
         !node.argument("scale_grad_by_freq")->constant.toBool();
}

TensorType transposed(TensorType matrix) {
  std::swap(matrix.sizes[0], matrix.sizes[1]);
  std::swap(matrix.strides[0], matrix.strides[1]);
  return matrix;
}

// The view of `sum` that is to `sum` as the matrix `result` is to its view `term`.
std::optional<TensorType> target_in(const TensorType& sum, const TensorType& result,
                                    const TensorType& term) {
  if (sum.dtype != result.dtype || !term.covers(result)) return std::nullopt;
  if (term == sum) return result;
  if (term == result) return sum;
  return term == transposed(result) ? std::optional(transposed(sum)) : std::nullopt;
}

}  // namespace

std::unique_ptr<Step> make_call(const graph::Graph& graph, const Node& node) {
  if (is_product(node)) return std::make_unique<Product>(graph, node);
  return std::make_unique<Call>(graph, node);
}

std::unique_ptr<Step> make_accumulation(const Term& term) {
  return std::make_unique<Accumulation>(term);
}

std::unique_ptr<Step> make_direct_accumulation(const graph::Capture& capture, const Term& term) {
  const graph::Graph& graph = capture.graph;
  const Node* node = graph.producer(term.ref.value);
  if (node == nullptr || !(is_product(*node) || is_embedding_gradient(*node))) return nullptr;
  const TensorType sum = accumulator_type(graph.type(capture.sources[term.source].value));
  std::optional<TensorType> target = target_in(sum, graph.type(term.ref.value), term.ref.type);
  return target ? std::make_unique<DirectAccumulation>(*node, term, std::move(*target)) : nullptr;
}

}  // namespace headrace::compile
