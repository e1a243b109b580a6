// Steps that multiply matrices: by `linalg/` where that is quicker, and otherwise by ATen.
#pragma once

#include <memory>

#include "headrace/compile/step.h"
#include "headrace/linalg/routines.h"

namespace headrace::compile {

// The graph's values as `linalg/` sees them.

/// Whether there are routines, and they can read elements of this type.
inline bool has_routines(const graph::TensorType& type) {
  return type.device.is_cpu() && type.dtype == c10::kFloat && !type.negative && type.numel() > 0 &&
         linalg::routines() != nullptr;
}

inline const float* first_element(Machine& machine, const graph::Ref& ref) {
  return static_cast<const float*>(machine.get(ref.value).const_data_ptr()) + ref.type.offset;
}

inline float* first_element(const at::Tensor& tensor) {
  return static_cast<float*>(tensor.mutable_data_ptr());
}

/// The last two dimensions of `type`. A stride that is never taken counts as 1.
template <class Element>
linalg::Strided<Element> matrix_at(Element* data, const graph::TensorType& type) {
  const auto stride = [&](int64_t d) { return type.sizes[d] == 1 ? 1 : type.strides[d]; };
  return {data, stride(type.dim() - 2), stride(type.dim() - 1)};
}

/// `aten::mm`, or the product that an `addmm_` adds, as something that can write anywhere. The
/// result may be float32 where the operands are in half precision.
class Matmul {
 public:
  static bool is(const graph::Node& node);
  /// Whether it adds a product to the whole of a value.
  static bool is_added(const graph::Graph& graph, const graph::Node& node);

  /// `target` is a view of the tensors that it will be given. With `is_verbatim`, ATen does it all.
  Matmul(const graph::Node& node, graph::TensorType target, bool is_verbatim = false);

  void run(Machine& machine, const at::Tensor& tensor, bool accumulates) const;

 private:
  const graph::Ref& left_;
  const graph::Ref& right_;
  graph::TensorType target_;
  bool suits_routines_;
};

/// `aten::_grouped_mm` of a matrix on the CPU, as one such product for each group.
class GroupedMatmul {
 public:
  static bool is(const graph::Node& node);

  GroupedMatmul(const graph::Node& node, graph::TensorType target)
      : node_(node), target_(std::move(target)) {}

  void run(Machine& machine, const at::Tensor& tensor, bool accumulates) const;

 private:
  const graph::Node& node_;
  graph::TensorType target_;
};

/// For either, or for a `bmm` that suits `linalg/`, and otherwise null. It writes to a buffer from
/// the arena.
std::unique_ptr<Step> make_matmul(const graph::Graph& graph, const graph::Node& node,
                                  bool is_verbatim);

}  // namespace headrace::compile
