#include "headrace/compile/writes.h"

#include <c10/core/GradMode.h>

namespace headrace::compile {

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
