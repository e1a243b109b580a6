#include "headrace/compile/compile.h"

#include "headrace/compile/function.h"

namespace headrace {

class Compiled::Adapter {
 public:
  Adapter(detail::Callable callable, const CompileOptions& options)
      : callable(std::move(callable)), function(options), is_static(options.is_static) {}

  [[nodiscard]] compile::FunctionCall make_call(const detail::Tensors& arguments) const {
    compile::FunctionCall call{.subject = detail::subject_of(callable),
                               .key = is_static ? callable.attributes() : ""};
    for (const at::Tensor& tensor : arguments) {
      std::string name = "argument" + std::to_string(call.inputs.size());
      if (!tensor.defined()) {
        fail<ArgumentError>("compile: ", name, " is undefined. Leave it out, or compile a lambda ",
                            "that passes it.");
      }
      call.inputs.push_back({.name = std::move(name), .tensor = tensor});
    }
    call.subject.run = [this](const detail::Tensors& inputs) {
      return graph::Result{.outputs = callable.forward(inputs)};
    };
    return call;
  }

  detail::Callable callable;
  compile::Function function;
  bool is_static;
};

Compiled::Compiled(detail::Callable callable, const CompileOptions& options)
    : adapter_(std::make_shared<Adapter>(std::move(callable), options)) {}

detail::Tensors Compiled::forward(const detail::Tensors& arguments) const {
  if (compile::is_capturing()) return adapter_->callable.forward(arguments);
  return adapter_->function.call(adapter_->make_call(arguments)).outputs;
}

at::Tensor Compiled::only_output(detail::Tensors outputs) {
  if (outputs.size() != 1) {
    fail<ArgumentError>("compile: the function returns ", counted(outputs.size(), "tensor"),
                        ". Call forward() to get them all.");
  }
  return std::move(outputs[0]);
}

CompileReport Compiled::explain(const detail::Tensors& arguments) const {
  return adapter_->function.explain(adapter_->make_call(arguments));
}

void Compiled::recapture() const { adapter_->function.recapture(); }

}  // namespace headrace
