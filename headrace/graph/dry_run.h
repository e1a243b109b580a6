// Traces a model, and a batch, that are too large for this machine or have no values at all.
#pragma once

#include <deque>

#include "headrace/graph/relocation.h"

namespace headrace::graph {

/// While it lives, this thread's graphs are only looked at. So no large operator runs to learn its
/// results' shapes, and their strides may differ from the real ones.
class DryRun {
 public:
  /// With `is_for_gpu`, the CPU stands in for a GPU.
  explicit DryRun(bool is_for_gpu = false);
  DryRun(const DryRun&) = delete;
  DryRun& operator=(const DryRun&) = delete;
  ~DryRun();

  static bool is_active();
  static bool is_for_gpu();

 private:
  bool is_for_gpu_;
  const DryRun* outer_;
};

/// The tensor itself, unless it is on the meta device. Then ones on the CPU, which are valid as
/// tokens, labels and masks. Many floating-point numbers are left unset, and so take no memory.
at::Tensor with_values(const at::Tensor& tensor);

/// While the result lives, the buffers that are on the meta device have such values.
std::deque<Swap> give_buffers_values(const Subject& subject);

bool has_weights(const Subject& subject);

/// That of the first parameter which has values, or else the CPU.
c10::Device device_of_weights(const Subject& subject);

}  // namespace headrace::graph
