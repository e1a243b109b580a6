#include "headrace/compile/accumulation.h"

#include <functional>
#include <utility>

#include "headrace/compile/matmul.h"

namespace headrace::compile {
namespace {

using graph::Node;
using graph::TensorType;
using graph::Term;

// Up to so many elements, a second thread would not pay.
constexpr int64_t kSmallTerm = 32768;
constexpr int64_t kMostSummedRows = 1024;  // ATen's cascade is more exact for longer sums

// Writes a term to `sum`, or adds it.
using Adder = std::function<void(Machine& machine, const at::Tensor& sum, bool accumulates)>;

class Accumulation final : public Step {
 public:
  /// `inside` is the node that it replaces, if any.
  Accumulation(Term added, const Node* inside, Adder add)
      : term_(std::move(added)), inside_(inside), add_(std::move(add)) {
    reads = inside != nullptr ? inside->inputs() : graph::ValueIds{term_.ref.value};
    term = term_.source;
  }

  void run(Machine& machine) const override {
    Accumulator& accumulator = machine.accumulator(term_.source);
    add_(machine, accumulator.sum, !std::exchange(accumulator.is_empty, false));
    machine.note_term(term_.source);
  }

  // An embedding's gradient is added by sorting.
  [[nodiscard]] bool can_be_captured() const override {
    return inside_ == nullptr || Matmul::is(*inside_);
  }

  [[nodiscard]] std::string text(const graph::Printer& print) const override {
    return print.term(term_) + (inside_ != nullptr ? " inside " + print.node(*inside_) : "");
  }

 private:
  Term term_;
  const Node* inside_;
  Adder add_;
};

TensorType sum_type(const graph::Capture& capture, const Term& term) {
  return accumulator_type(capture.graph.type(capture.sources[term.source].value));
}

// Rows of `terms` go to as many elements of the sum, in the order in which they lie.
Adder row_adder(const graph::Ref& terms, int64_t rows, int64_t row_stride) {
  return [terms, rows, row_stride](Machine& machine, const at::Tensor& sum, bool accumulates) {
    linalg::routines()->sum_rows({first_element(machine, terms), row_stride}, rows, sum.numel(),
                                 first_element(sum), accumulates);
  };
}

Adder sum_adder(const Node& node, const TensorType& term, const TensorType& sum) {
  if (node.name() != "aten::sum" || node.op.schema().overload_name() != "dim_IntList") return {};
  const graph::Ref& terms = *node.operand(0);
  const c10::IValue& dims = node.argument("dim")->constant;
  if (!has_routines(terms.type) || terms.type.dim() != 2 || terms.type.strides[1] != 1 ||
      terms.type.sizes[0] > kMostSummedRows || !dims.isIntList() ||
      dims.toIntVector() != std::vector<int64_t>{0} || !term.is_contiguous() || term.negative ||
      !sum.is_contiguous() || sum.dtype != c10::kFloat) {
    return {};
  }
  return row_adder(terms, terms.type.sizes[0], terms.type.strides[0]);
}

bool is_embedding_gradient(const Node& node) {
  return node.name() == "aten::embedding_dense_backward" && node.arguments.size() == 5 &&
         !node.argument("scale_grad_by_freq")->constant.toBool();
}

Adder embedding_adder(const Node& node, const TensorType& table) {
  return [&node, table](Machine& machine, const at::Tensor& sum, bool accumulates) {
    at::Tensor target = graph::read_as(sum, table);
    if (!accumulates) target.zero_();
    const at::Tensor indices = machine.read(*node.operand(1)).reshape(-1);
    at::Tensor rows = machine.read(*node.operand(0)).reshape({indices.size(0), target.size(1)});
    if (const int64_t padding = node.argument("padding_idx")->constant.toInt(); padding >= 0) {
      rows = rows.masked_fill(indices.eq(padding).unsqueeze(1), 0);
    }
    rows = rows.to(target.scalar_type());
    // On a GPU the first adds with atomics, in no fixed order, and the second sorts.
    target.is_cpu()
        ? target.index_add_(0, indices, rows)
        : target.index_put_(c10::List<std::optional<at::Tensor>>({indices.to(c10::kLong)}), rows,
                            /*accumulate=*/true);
  };
}

TensorType transposed(TensorType matrix) {
  const int64_t last = matrix.dim() - 1;
  std::swap(matrix.sizes[last - 1], matrix.sizes[last]);
  std::swap(matrix.strides[last - 1], matrix.strides[last]);
  return matrix;
}

// The view of `sum` that is to `sum` as the matrix `result` is to its view `term`.
std::optional<TensorType> target_in(const TensorType& sum, const TensorType& result,
                                    const TensorType& term) {
  if (term == sum) return result;
  if (term == result) return sum;
  return term == transposed(result) ? std::optional(transposed(sum)) : std::nullopt;
}

// The sum may be in float32 where the result is not.
Adder grouped_adder(const Node& node, const TensorType& result, const TensorType& term,
                    const TensorType& sum) {
  if (term.dtype != result.dtype || (term != result && term != transposed(result))) return {};
  return std::bind_front(&GroupedMatmul::run,
                         GroupedMatmul(node, term == result ? sum : transposed(sum)));
}

Adder direct_adder(const Node& node, const TensorType& result, const TensorType& term,
                   const TensorType& sum) {
  if (GroupedMatmul::is(node)) return grouped_adder(node, result, term, sum);
  if (sum.dtype != result.dtype || !term.covers(result)) return {};
  if (!Matmul::is(node) && !is_embedding_gradient(node)) return sum_adder(node, term, sum);
  const std::optional<TensorType> target = target_in(sum, result, term);
  if (!target) return {};
  if (!Matmul::is(node)) return embedding_adder(node, *target);
  return std::bind_front(&Matmul::run, Matmul(node, *target));
}

Adder plain_adder(const graph::Ref& term, const TensorType& sum) {
  if (has_routines(term.type) && term.type.at_offset(0) == sum && sum.numel() <= kSmallTerm)
    return row_adder(term, 1, 0);
  return [term](Machine& machine, const at::Tensor& to, bool accumulates) {
    if (accumulates) {
      to.add_(machine.read(term));
    } else {
      to.copy_(machine.read(term));
    }
  };
}

}  // namespace

std::unique_ptr<Step> make_accumulation(const graph::Capture& capture, const Term& term) {
  return std::make_unique<Accumulation>(term, nullptr,
                                        plain_adder(term.ref, sum_type(capture, term)));
}

std::unique_ptr<Step> make_direct_accumulation(const graph::Capture& capture, const Term& term) {
  const Node* node = capture.graph.producer(term.ref.value);
  if (node == nullptr) return nullptr;
  Adder add = direct_adder(*node, capture.graph.type(term.ref.value), term.ref.type,
                           sum_type(capture, term));
  return add ? std::make_unique<Accumulation>(term, node, std::move(add)) : nullptr;
}

}  // namespace headrace::compile
