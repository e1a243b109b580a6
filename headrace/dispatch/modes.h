// The thread's and the process's settings that decide which operators a model calls.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <string>

namespace c10 {
class OperatorHandle;
}

namespace headrace::dispatch {

/// Grad mode, autocast, the default dtype and the choice of kernels, as text to compare.
std::string describe_modes();

/// Equal while a GPU's libraries would pick the same kernels for the same operators.
std::string describe_gpu_settings();

/// Whether autocast would now cast the operator's operands.
bool is_autocast(const c10::OperatorHandle& op);

/// Autocast keeps casts of the weights, which must neither enter nor leave a capture.
void clear_autocast_cache();

/// Whether this thread uses them, which would share a cast with other micro-batches and threads.
/// Returns what it was.
bool set_autocast_cache(bool is_enabled);

/// Whether saved tensors pass through hooks, as they do inside torch.utils.checkpoint.
bool has_saved_tensor_hooks();

/// Whether operators run on torch.compile's stand-ins, which is no part of the computation.
bool is_tracing();

/// Backward passes run outside autocast.
class NoAutocast {
 public:
  NoAutocast() : keys_(c10::autocast_dispatch_keyset) {}

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

}  // namespace headrace::dispatch
