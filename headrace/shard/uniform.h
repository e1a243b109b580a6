// Uniform random numbers that depend only on a seed and on each element's position, so that a rank
// can draw those of its shard alone.
#pragma once

#include <ATen/core/Generator.h>

#include <optional>
#include <string>

#include "headrace/dispatch/interceptor.h"
#include "headrace/layout/layout.h"

namespace headrace::shard {

/// Contiguous, in [0, 1), and of the shape of `local_shard`, which is that rank's under `layout`.
/// `dtype` is float or double. It draws one number from the generator.
at::Tensor uniform_shard(const at::Tensor& local_shard, const layout::Layout& layout,
                         const layout::Coordinate& coordinate, c10::ScalarType dtype,
                         const std::optional<at::Generator>& generator);

/// For the call that this makes: a rule in which the dimensions that no rank divides may be cut.
/// Nothing for another operator.
std::optional<std::string> uniform_rule(const dispatch::Operator& op,
                                        const dispatch::Stack& arguments);

}  // namespace headrace::shard
