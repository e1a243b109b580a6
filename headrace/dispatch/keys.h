// The dispatch keys that Headrace uses, for the files of this layer.
#pragma once

#include <c10/core/DispatchKey.h>

namespace headrace::dispatch {

/// Below autograd, autocast and Python. Operators with no tensor argument never reach it. A thread
/// has it while it is captured, and a tensor if it is sharded.
inline constexpr c10::DispatchKey kKernelKey = c10::DispatchKey::CustomRNGKeyId;
/// Above all of those.
inline constexpr c10::DispatchKey kEntryKey = c10::DispatchKey::DeferredInit;

/// Gives every operator that is defined by now a kernel for `kKernelKey`.
void register_kernels();

}  // namespace headrace::dispatch
