// A model's writes to its buffers and arguments, which are put off until a call has succeeded.
#pragma once

#include <string_view>
#include <vector>

#include "headrace/graph/capture.h"

namespace headrace::compile {

struct Write {
  at::Tensor target;
  at::Tensor contents;
};

/// Capture gave each argument memory of its own, so this throws `ArgumentError` if the source that
/// is written shares its memory. `origin` is its tensor.
void check_unshared(std::string_view caller, const graph::Source& source, const at::Tensor& origin,
                    const std::vector<graph::NamedTensor>& arguments,
                    const std::vector<graph::NamedTensor>& state);

void apply_updates(const std::vector<Write>& writes);

}  // namespace headrace::compile
