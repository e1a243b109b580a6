#include "headrace/compile/binding.h"

#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>

#include "headrace/dispatch/copies.h"

namespace headrace::compile {

const at::Tensor& GatheringEvaluator::get(graph::ValueId value) {
  const at::Tensor& tensor = Evaluator::get(value);
  const c10::Device device = types_.type(value).device;
  if (tensor.device() == device || (value == stays_ && tensor.device().type() == device.type())) {
    return tensor;
  }
  set(value, dispatch::copy_to(tensor, device));
  return Evaluator::get(value);
}

at::Tensor GatheringEvaluator::evaluate_anywhere(const graph::Ref& ref) {
  stays_ = ref.value;
  const auto reset = c10::make_scope_exit([this] { stays_ = graph::kBlank; });
  return evaluate(ref);
}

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

void check_unshared(std::string_view caller, const graph::Capture& capture,
                    const std::vector<graph::NamedTensor>& arguments,
                    const std::vector<graph::NamedTensor>& state, const graph::Tensors& constants) {
  for (const graph::Update& update : capture.updates) {
    const graph::Source& source = capture.sources[update.source];
    const bool is_argument = source.kind == graph::Source::Kind::argument;
    const at::Tensor written =
        is_argument ? arguments[source.index].tensor : graph::Inputs{state, {}, constants}[source];
    const auto check = [&](const std::string& name, const at::Tensor& other) {
      if (!other.defined() || !dispatch::overlap(written, other)) return;
      fail<ArgumentError>(caller, ": the model writes to \"", source.name,
                          "\", which shares memory with \"", name, "\". Pass a clone().");
    };
    for (size_t i = 0; i < arguments.size(); ++i) {
      if (!is_argument || i != source.index) check(arguments[i].name, arguments[i].tensor);
    }
    if (!is_argument) continue;
    for (const auto& [name, tensor] : state) check(name, tensor);
    for (const at::Tensor& constant : constants) check("constant", constant);
  }
}

void apply_updates(const std::vector<Write>& writes) {
  const c10::NoGradGuard no_grad;
  for (const Write& write : writes) write.target.copy_(write.contents);
}

}  // namespace headrace::compile
