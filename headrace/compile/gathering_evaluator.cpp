#include "headrace/compile/gathering_evaluator.h"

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

}  // namespace headrace::compile
