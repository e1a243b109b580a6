#include "headrace/compile/matmul.h"

#include <ATen/Parallel.h>
#include <ATen/ops/bmm.h>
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

bool suit_routines(const graph::TensorType& left, const graph::TensorType& right,
                   const graph::TensorType& target) {
  for (const graph::TensorType* type : {&left, &right, &target}) {
    if (!has_routines(*type) || !has_unit_stride(*type)) return false;
  }
  const int64_t depth = left.sizes[1];
  int64_t rows = target.sizes[0];
  int64_t columns = target.sizes[1];
  if (matrix_at<float>(nullptr, target).column_stride != 1) std::swap(rows, columns);
  return columns >= kFewestColumns && std::min({rows, columns, depth}) <= kLongestShortSide &&
         (rows >= kFewestRows || rows * columns * depth <= kSmallMatmul);
}

// A view of a buffer.
struct MatrixView {
  const at::Tensor& buffer;
  const graph::TensorType& type;

  [[nodiscard]] at::Tensor tensor() const { return graph::read_as(buffer, type); }
  [[nodiscard]] linalg::Input input() const {
    return matrix_at(static_cast<const float*>(buffer.const_data_ptr()) + type.offset, type);
  }
};

void multiply_views(MatrixView left, MatrixView right, MatrixView target, bool accumulates,
                    bool suits_routines) {
  const int64_t rows = target.type.sizes[0];
  const int64_t columns = target.type.sizes[1];
  const int64_t depth = left.type.sizes[1];
  if (!suits_routines || (rows * columns * depth > kSmallMatmul && at::get_num_threads() > 1)) {
    at::Tensor result = target.tensor();
    if (target.type.dtype != left.type.dtype) {
      multiply_halves(left.tensor(), right.tensor(), result, accumulates);
    } else if (accumulates) {
      result.addmm_(left.tensor(), right.tensor());
    } else {
      at::mm_out(result, left.tensor(), right.tensor());
    }
    return;
  }
  const linalg::Input a = left.input();
  const linalg::Input b = right.input();
  const linalg::Output c =
      matrix_at(first_element(target.buffer) + target.type.offset, target.type);
  linalg::routines()->multiply(c.column_stride == 1
                                   ? linalg::Gemm{rows, columns, depth, a, b, c, accumulates}
                                   : linalg::Gemm{columns, rows, depth, b.transposed(),
                                                  a.transposed(), c.transposed(), accumulates});
}

// A stack's matrix for that group, or a matrix's range along `dim`.
graph::TensorType part_of(graph::TensorType type, int64_t group, int64_t dim, int64_t begin,
                          int64_t end) {
  if (type.dim() == 3) {
    type.offset += group * type.strides[0];
    type.sizes.erase(type.sizes.begin());
    type.strides.erase(type.strides.begin());
  } else {
    type.offset += begin * type.strides[dim];
    type.sizes[dim] = end - begin;
  }
  return type;
}

// `aten::bmm`, as one product for each matrix of the stack.
class StackedMatmul {
 public:
  static bool suits(const graph::Node& node, const graph::TensorType& result) {
    return node.name() == "aten::bmm" && node.op.schema().overload_name().empty() &&
           suit_routines(matrix(node.operand(0)->type, 0), matrix(node.operand(1)->type, 0),
                         matrix(result, 0)) &&
           result.numel() > 0;
  }

  StackedMatmul(const graph::Node& node, graph::TensorType target)
      : left_(*node.operand(0)), right_(*node.operand(1)), target_(std::move(target)) {}

  void run(Machine& machine, const at::Tensor& tensor, bool /*accumulates*/) const {
    const at::Tensor& left = machine.get(left_.value);
    const at::Tensor& right = machine.get(right_.value);
    if (at::get_num_threads() > 1) {
      at::Tensor result = graph::read_as(tensor, target_);
      at::bmm_out(result, machine.read(left_), machine.read(right_));
      return;
    }
    for (int64_t i = 0; i < target_.sizes[0]; ++i) {
      multiply_views({left, matrix(left_.type, i)}, {right, matrix(right_.type, i)},
                     {tensor, matrix(target_, i)}, /*accumulates=*/false, /*suits_routines=*/true);
    }
  }

 private:
  static graph::TensorType matrix(const graph::TensorType& stack, int64_t index) {
    return part_of(stack, index, 0, 0, 0);
  }

  const graph::Ref& left_;
  const graph::Ref& right_;
  graph::TensorType target_;
};

template <class Product>
class MatmulStep final : public OperatorStep {
 public:
  MatmulStep(const graph::Graph& graph, const graph::Node& node, Product product)
      : OperatorStep(graph, node), product_(std::move(product)) {
    destinations[0].home = Home::planned;
  }

  void run(Machine& machine) const override {
    const bool accumulates = node_.results != writes;
    at::Tensor result = machine.writable(
        writes[0], accumulates ? node_.operand(0)->value : graph::kBlank, graph_.type(writes[0]));
    product_.run(machine, result, accumulates);
    machine.set(writes[0], std::move(result));
  }

 private:
  Product product_;
};

}  // namespace

bool Matmul::is(const graph::Node& node) {
  return node.name() == "aten::mm" && node.op.schema().overload_name().empty();
}

bool Matmul::is_added(const graph::Graph& graph, const graph::Node& node) {
  const auto is_one = [&](size_t i) { return node.arguments[i].constant.toScalar().equal(1); };
  return node.name() == "aten::addmm_" && is_one(3) && is_one(4) &&
         node.operand(0)->type == graph.type(node.output());
}

Matmul::Matmul(const graph::Node& node, graph::TensorType target, bool is_verbatim)
    : left_(*node.operand(is(node) ? 0 : 1)),
      right_(*node.operand(is(node) ? 1 : 2)),
      target_(std::move(target)),
      suits_routines_(!is_verbatim && suit_routines(left_.type, right_.type, target_)) {}

void Matmul::run(Machine& machine, const at::Tensor& tensor, bool accumulates) const {
  multiply_views({machine.get(left_.value), left_.type}, {machine.get(right_.value), right_.type},
                 {tensor, target_}, accumulates, suits_routines_);
}

bool GroupedMatmul::is(const graph::Node& node) {
  return node.name() == "aten::_grouped_mm" && node.operand(0)->type.device.is_cpu() &&
         node.operand(0)->type.dim() == 2 && node.operand(2) != nullptr &&
         node.operand(3) == nullptr && node.operand(0)->type.dtype == node.operand(1)->type.dtype;
}

// With a stack on the right, the groups are ranges of rows. Otherwise they are ranges of the depth.
void GroupedMatmul::run(Machine& machine, const at::Tensor& tensor, bool accumulates) const {
  const graph::Ref& left = *node_.operand(0);
  const graph::Ref& right = *node_.operand(1);
  const at::Tensor offsets = machine.read(*node_.operand(2));
  const auto ends = offsets.accessor<int32_t, 1>();
  const int64_t dim = right.type.dim() == 3 ? 0 : 1;
  const int64_t size = left.type.sizes[dim];
  const auto clear = [&](const graph::TensorType& part) {
    if (!accumulates && part.numel() > 0) graph::read_as(tensor, part).zero_();
  };
  int64_t begin = 0;
  for (int64_t group = 0; group < ends.size(0); ++group) {
    const int64_t end = std::clamp<int64_t>(ends[group], begin, size);
    const graph::TensorType a = part_of(left.type, group, dim, begin, end);
    const graph::TensorType b = part_of(right.type, group, 0, begin, end);
    const graph::TensorType c = part_of(target_, group, 0, begin, end);
    if (std::exchange(begin, end) == end) {
      clear(c);
      continue;
    }
    multiply_views({machine.get(left.value), a}, {machine.get(right.value), b}, {tensor, c},
                   accumulates, suit_routines(a, b, c));
  }
  if (dim == 0) clear(part_of(target_, 0, 0, begin, size));
}

std::unique_ptr<Step> make_matmul(const graph::Graph& graph, const graph::Node& node,
                                  bool is_verbatim) {
  if (node.outputs().empty()) return nullptr;
  const graph::TensorType& result = graph.type(node.output());
  if (Matmul::is(node) || Matmul::is_added(graph, node))
    return std::make_unique<MatmulStep<Matmul>>(graph, node, Matmul(node, result, is_verbatim));
  if (is_verbatim) return nullptr;
  if (GroupedMatmul::is(node))
    return std::make_unique<MatmulStep<GroupedMatmul>>(graph, node, GroupedMatmul(node, result));
  if (StackedMatmul::suits(node, result))
    return std::make_unique<MatmulStep<StackedMatmul>>(graph, node, StackedMatmul(node, result));
  return nullptr;
}

}  // namespace headrace::compile
