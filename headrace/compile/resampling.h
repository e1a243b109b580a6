// Steps that halve an image by average pooling or double it by upsampling, as a U-Net does.
#pragma once

#include <memory>

#include "headrace/compile/step.h"

namespace headrace::compile {

/// Null unless the node is one of those or its backward, on the CPU and with dense rows. ATen's
/// kernels work out a window for each pixel there, and a generated one would have loops of two.
std::unique_ptr<Step> make_resampling(const graph::Graph& graph, const graph::Node& node);

}  // namespace headrace::compile
