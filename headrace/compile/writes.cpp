#include "headrace/compile/writes.h"

#include <c10/core/GradMode.h>

namespace headrace::compile {

void check_unshared(std::string_view caller, const graph::Source& source, const at::Tensor& origin,
                    const std::vector<graph::NamedTensor>& arguments,
                    const std::vector<graph::NamedTensor>& state) {
  const bool is_argument = source.kind == graph::Source::Kind::argument;
  const at::Tensor& written = is_argument ? arguments[source.index].tensor : origin;
  const auto check = [&](const graph::NamedTensor& other) {
    if (!dispatch::overlap(written, other.tensor)) return;
    fail<ArgumentError>(caller, ": the model writes to \"", source.name,
                        "\", which shares memory with \"", other.name, "\". Pass a clone().");
  };
  for (size_t i = 0; i < arguments.size(); ++i) {
    if (!is_argument || i != source.index) check(arguments[i]);
  }
  if (!is_argument) return;
  for (const graph::NamedTensor& entry : state) check(entry);
}

void apply_updates(const std::vector<Write>& writes) {
  const c10::NoGradGuard no_grad;
  for (const Write& write : writes) write.target.copy_(write.contents);
}

}  // namespace headrace::compile
