// Computes a linear layer, the loss that follows it and their gradients a chunk of rows at a time,
// so that the logits never exist whole. No matmul runs twice.
//
// A chunk's gradients are computed while its logits exist, which takes the loss's cotangent. A step
// has that in the backward pass, so all of it moves there. Otherwise it moves to the forward pass,
// with a cotangent of 1, and the backward pass scales the gradients.
#pragma once

#include "headrace/graph/capture.h"

namespace headrace::compile {

/// Returns whether there was one to do that for.
bool chunk_losses(graph::Capture& capture, graph::Goal goal);

}  // namespace headrace::compile
