#include "headrace/compile/binding.h"

namespace headrace::compile {

Binding::Binding(const graph::Capture& capture, const graph::Inputs& inputs, uint64_t seed)
    : capture_(capture),
      values_(
          capture.graph,
          [this](graph::ValueId value) {
            const at::Tensor& source =
                sources_[&capture_.source_of(value) - capture_.sources.data()];
            return source.defined() ? source : laid_out_as({}, capture_.graph.type(value));
          },
          seed) {
  origins_.reserve(capture.sources.size());
  for (const graph::Source& source : capture.sources) {
    origins_.push_back(source.kind == graph::Source::Kind::cotangent ? at::Tensor()
                                                                     : inputs[source]);
  }
  sources_ = origins_;
}

at::Tensor Binding::evaluate(const graph::Ref& ref) {
  const dispatch::Bypass bypass;
  return values_.evaluate_anywhere(ref);
}

at::Tensor laid_out_as(const at::Tensor& tensor, const graph::TensorType& type, Arena* arena) {
  const bool is_zero = !tensor.defined() || tensor._is_zerotensor();
  if (!is_zero && dispatch::is_plain(tensor) && type.describes(tensor)) return tensor;
  at::Tensor copy = arena != nullptr ? arena->allocate(type) : dispatch::allocate(type);
  if (is_zero) return copy.zero_();
  at::Tensor from = tensor.layout() == c10::kStrided ? tensor : tensor.to_dense();
  at::Tensor to = copy;
  for (int64_t d = 0; d < type.dim(); ++d) {
    if (type.strides[d] != 0 || type.sizes[d] < 2) continue;
    from = from.narrow(d, 0, 1);  // a broadcast element can be written only once
    to = to.narrow(d, 0, 1);
  }
  to.copy_(from);
  return copy;
}

}  // namespace headrace::compile
