// The thread's and the process's settings that decide which operators a model calls.
#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <string>

namespace headrace::dispatch {

/// Grad mode, autocast, the default dtype and the choice of kernels, as text to compare.
std::string describe_modes();

/// Autocast keeps casts of the weights, which must neither enter nor leave a capture.
void clear_autocast_cache();

/// Backward passes run outside autocast.
class NoAutocast {
 public:
  NoAutocast() : keys_(c10::autocast_dispatch_keyset) {}

 private:
  c10::impl::ExcludeDispatchKeyGuard keys_;
};

}  // namespace headrace::dispatch
