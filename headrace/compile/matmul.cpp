#include "headrace/compile/matmul.h"

#include <ATen/Parallel.h>
#include <ATen/ops/mm.h>

#include <algorithm>
#include <utility>

#include "headrace/compile/half_matmul.h"
#include "headrace/compile/operator_step.h"

namespace headrace::compile {
namespace {

// A BLAS has kernels of its own for thinner results, unless its call costs more than the product.
constexpr int64_t kFewestRows = 16;
constexpr int64_t kFewestColumns = 16;
constexpr int64_t kSmallMatmul = 65'536;  // multiply-adds
// Once every size is larger, copying the operands costs a BLAS next to nothing.
constexpr int64_t kLongestShortSide = 512;

bool has_unit_stride(const graph::TensorType& matrix) {
  const linalg::Input strides = matrix_at<const float>(nullptr, matrix);
  return strides.row_stride == 1 || strides.column_stride == 1;
}

class MatmulStep final : public OperatorStep {
 public:
  MatmulStep(const graph::Graph& graph, const graph::Node& node, bool is_verbatim)
      : OperatorStep(graph, node), matmul_(node, graph.type(writes[0]), is_verbatim) {
    destinations[0].home = Home::planned;
  }

  void run(Machine& machine) const override {
    const bool accumulates = !Matmul::is(node_);
    at::Tensor result = machine.writable(
        writes[0], accumulates ? node_.operand(0)->value : graph::kBlank, graph_.type(writes[0]));
    matmul_.run(machine, result, accumulates);
    machine.set(writes[0], std::move(result));
  }

 private:
  Matmul matmul_;
};

}  // namespace

bool Matmul::is(const graph::Node& node) {
  return node.name() == "aten::mm" && node.op.schema().overload_name().empty();
}

bool Matmul::is_added(const graph::Graph& graph, const graph::Node& node) {
  const auto is_one = [&](size_t i) { return node.arguments[i].constant.toScalar().equal(1); };
  return node.name() == "aten::addmm_" && is_one(3) && is_one(4) &&
         node.operand(0)->type == graph.type(node.outputs()[0]);
}

Matmul::Matmul(const graph::Node& node, graph::TensorType target, bool is_verbatim)
    : left_(*node.operand(is(node) ? 0 : 1)),
      right_(*node.operand(is(node) ? 1 : 2)),
      target_(std::move(target)),
      suits_routines_(!is_verbatim && suits_routines()) {}

bool Matmul::suits_routines() const {
  for (const graph::TensorType* type : {&left_.type, &right_.type, &target_}) {
    if (!has_routines(*type) || !has_unit_stride(*type)) return false;
  }
  const int64_t depth = left_.type.sizes[1];
  int64_t rows = target_.sizes[0];
  int64_t columns = target_.sizes[1];
  if (matrix_at<float>(nullptr, target_).column_stride != 1) std::swap(rows, columns);
  return columns >= kFewestColumns && std::min({rows, columns, depth}) <= kLongestShortSide &&
         (rows >= kFewestRows || rows * columns * depth <= kSmallMatmul);
}

void Matmul::run(Machine& machine, const at::Tensor& tensor, bool accumulates) const {
  const int64_t rows = target_.sizes[0];
  const int64_t columns = target_.sizes[1];
  const int64_t depth = left_.type.sizes[1];
  if (!suits_routines_ || (rows * columns * depth > kSmallMatmul && at::get_num_threads() > 1)) {
    at::Tensor target = graph::read_as(tensor, target_);
    if (target_.dtype != left_.type.dtype) {
      multiply_halves(machine.read(left_), machine.read(right_), target, accumulates);
    } else if (accumulates) {
      target.addmm_(machine.read(left_), machine.read(right_));
    } else {
      at::mm_out(target, machine.read(left_), machine.read(right_));
    }
    return;
  }
  const linalg::Input a = matrix_at(first_element(machine, left_), left_.type);
  const linalg::Input b = matrix_at(first_element(machine, right_), right_.type);
  const linalg::Output c = matrix_at(first_element(tensor), target_);
  linalg::routines()->multiply(c.column_stride == 1
                                   ? linalg::Gemm{rows, columns, depth, a, b, c, accumulates}
                                   : linalg::Gemm{columns, rows, depth, b.transposed(),
                                                  a.transposed(), c.transposed(), accumulates});
}

std::unique_ptr<Step> make_matmul(const graph::Graph& graph, const graph::Node& node,
                                  bool is_verbatim) {
  return std::make_unique<MatmulStep>(graph, node, is_verbatim);
}

}  // namespace headrace::compile
