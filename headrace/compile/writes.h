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

/// Capture gave each argument memory of its own. So this throws `ArgumentError` if the capture
/// writes to memory that an argument shares with another, with the state or with a constant.
void check_unshared(std::string_view caller, const graph::Capture& capture,
                    const std::vector<graph::NamedTensor>& arguments,
                    const std::vector<graph::NamedTensor>& state, const graph::Tensors& constants);

void apply_updates(const std::vector<Write>& writes);

}  // namespace headrace::compile
