#include "headrace/dispatch/modes.h"

#include <ATen/Context.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/DefaultDtype.h>
#include <c10/core/GradMode.h>
#include <c10/core/impl/PythonDispatcherTLS.h>
#include <c10/core/impl/TorchDispatchModeTLS.h>

// Their header, ATen/autocast_mode.h, includes every operator and takes 20 s to compile.
namespace at::autocast {
TORCH_API bool is_autocast_enabled(at::DeviceType device_type);
TORCH_API at::ScalarType get_autocast_dtype(at::DeviceType device_type);
TORCH_API void clear_cache();
TORCH_API bool is_autocast_cache_enabled();
TORCH_API void set_autocast_cache_enabled(bool enabled);
}  // namespace at::autocast

namespace headrace::dispatch {

std::string describe_modes() {
  const at::Context& context = at::globalContext();
  std::string text = c10::toString(c10::get_default_dtype_as_scalartype());
  for (const bool flag : {c10::GradMode::is_enabled(), context.userEnabledFlashSDP(),
                          context.userEnabledMemEfficientSDP(), context.userEnabledMathSDP(),
                          context.userEnabledCuDNNSDP(), context.userEnabledOverrideableSDP(),
                          context.allowFP16BF16ReductionMathSDP(), context.userEnabledMkldnn(),
                          context.userEnabledCuDNN(), context.deterministicAlgorithms()}) {
    text += flag ? '1' : '0';
  }
  for (const c10::DeviceType type :
       {c10::kCPU, c10::kCUDA, c10::kXPU, c10::kMPS, c10::kHPU, c10::kMTIA, c10::kPrivateUse1}) {
    if (at::autocast::is_autocast_enabled(type)) {
      text +=
          ' ' + c10::DeviceTypeName(type) + c10::toString(at::autocast::get_autocast_dtype(type));
    }
  }
  return text;
}

std::string describe_gpu_settings() {
  at::Context& context = at::globalContext();
  const auto precision = [&](at::Float32Op op) {
    return static_cast<char>(context.float32Precision(at::Float32Backend::CUDA, op));
  };
  return {precision(at::Float32Op::MATMUL),
          precision(at::Float32Op::CONV),
          static_cast<char>(context.allowFP16ReductionCuBLAS()),
          static_cast<char>(context.allowBF16ReductionCuBLAS()),
          static_cast<char>(context.allowFP16AccumulationCuBLAS()),
          static_cast<char>(context.userEnabledCuDNN()),
          static_cast<char>(context.benchmarkCuDNN()),
          static_cast<char>(context.deterministicCuDNN()),
          static_cast<char>(context.deterministicAlgorithms())};
}

bool is_autocast(const c10::OperatorHandle& op) {
  return op.hasKernelForAnyDispatchKey(c10::autocast_dispatch_keyset -
                                       c10::impl::tls_local_dispatch_key_set().excluded_);
}

void clear_autocast_cache() { at::autocast::clear_cache(); }

bool set_autocast_cache(bool is_enabled) {
  const bool was_enabled = at::autocast::is_autocast_cache_enabled();
  at::autocast::set_autocast_cache_enabled(is_enabled);
  return was_enabled;
}

bool has_saved_tensor_hooks() {
  return !at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool is_tracing() {
  return c10::impl::PythonDispatcherTLS::get_state() != nullptr ||
         c10::impl::TorchDispatchModeTLS::get_mode(c10::impl::TorchDispatchModeKey::FAKE)
             .has_value();
}

}  // namespace headrace::dispatch
