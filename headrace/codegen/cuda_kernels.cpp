// Joins the CUDA emitter, NVRTC, the disk cache and the driver's loader.
#include "headrace/codegen/cuda_kernels.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <iterator>
#include <map>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <string_view>
#include <utility>

#include "headrace/base/dump.h"
#include "headrace/codegen/digest.h"
#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/files.h"
#include "headrace/codegen/kernels.h"
#include "headrace/codegen/nvrtc.h"
#include "headrace/codegen/shared_library.h"

namespace headrace::codegen {
namespace {

const SharedLibrary& driver() {
  static const SharedLibrary library({"libcuda.so.1"});
  return library;
}

template <class... Arguments>
void call_driver(const char* function, Arguments... arguments) {
  const int status = driver().call(function, arguments...);
  if (status == 0) return;
  const char* name = nullptr;
  driver().call("cuGetErrorName", status, &name);
  fail(function, " failed with ", name != nullptr ? name : "an unknown error",
       ". Unset HEADRACE_CUDA_KERNELS to run ATen's kernels.");
}

// PyTorch makes a context current only on a thread that has called it.
class CurrentContext {
 public:
  explicit CurrentContext(void* context) { call_driver("cuCtxPushCurrent_v2", context); }
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext(CurrentContext&&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;
  CurrentContext& operator=(CurrentContext&&) = delete;
  ~CurrentContext() {  // NOLINT(bugprone-exception-escape): a driver that can push can pop
    void* popped = nullptr;
    driver().call("cuCtxPopCurrent_v2", &popped);
  }
};

// An unusable folder has been warned about by then, in `can_build_kernels`.
std::optional<DiskCache> usable_disk_cache() {
  try {
    return DiskCache(cache_directory());
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

class DeviceKernels {
 public:
  explicit DeviceKernels(int ordinal) {
    constexpr int kMajorAttribute = 75;
    constexpr int kMinorAttribute = 76;
    int device = 0;
    int major = 0;
    int minor = 0;
    call_driver("cuInit", 0U);
    call_driver("cuDeviceGet", &device, ordinal);
    call_driver("cuDevicePrimaryCtxRetain", &context_, device);
    call_driver("cuDeviceGetAttribute", &major, kMajorAttribute, device);
    call_driver("cuDeviceGetAttribute", &minor, kMinorAttribute, device);
    architecture_ = (10 * major) + minor;
    identity_ = nvrtc_identity(architecture_);
  }

  std::vector<CudaFunction> load(std::span<const CudaKernel> kernels) {
    const CurrentContext current(context_);
    const std::optional<DiskCache> disk = usable_disk_cache();
    std::vector<CudaKernel> unbuilt;
    for (const CudaKernel& kernel : kernels) {
      if (functions_.contains(kernel.name) ||
          std::ranges::count(unbuilt, kernel.name, &CudaKernel::name) > 0)
        continue;
      if (dumping(Dump::kernels)) dump(kernel.name, kernel.definition);
      if (const auto file = disk ? disk->find(key_of(kernel)) : std::nullopt) {
        link(read_file(*file), kernel);
      } else {
        unbuilt.push_back(kernel);
      }
    }
    if (!unbuilt.empty()) build(disk, unbuilt);
    std::vector<CudaFunction> functions;
    for (const CudaKernel& kernel : kernels)
      functions.emplace_back(context_, functions_.at(kernel.name));
    return functions;
  }

 private:
  [[nodiscard]] std::string key_of(const CudaKernel& kernel) const {
    return digest(kernel.name + identity_);
  }

  void build(const std::optional<DiskCache>& disk, std::span<const CudaKernel> kernels) {
    const std::string image = compile_cuda(cuda_source_file(kernels), architecture_);
    std::vector<std::string> keys;
    for (const CudaKernel& kernel : kernels) {
      link(image, kernel);
      keys.push_back(key_of(kernel));
    }
    if (!disk) return;
    const ScratchFolder scratch(disk->folder());
    write_file(scratch.path() / "kernels.cubin", image);
    static_cast<void>(disk->insert(scratch.path() / "kernels.cubin", keys));
  }

  void link(const std::string& image, const CudaKernel& kernel) {
    void*& loaded = modules_[digest(image)];
    if (loaded == nullptr) call_driver("cuModuleLoadData", &loaded, image.data());
    void* function = nullptr;
    call_driver("cuModuleGetFunction", &function, loaded, kernel.name.c_str());
    functions_[kernel.name] = function;
  }

  void* context_ = nullptr;
  int architecture_ = 0;
  std::string identity_;
  std::map<std::string, void*> modules_;  // by digest; never unloaded
  std::map<std::string, void*> functions_;
};

}  // namespace

bool uses_cuda_kernels() {
  const char* chosen = std::getenv("HEADRACE_CUDA_KERNELS");
  if (chosen == nullptr || std::string_view(chosen) != "1") return false;
  if (has_nvrtc() && driver().is_loaded()) return true;
  if (static std::atomic<bool> warned = false; !warned.exchange(true)) {
    warn(
        "HEADRACE_CUDA_KERNELS is set, but NVRTC or the CUDA driver cannot be loaded, so operators "
        "on a GPU will run unfused. Set HEADRACE_NVRTC to the path of libnvrtc.so.");
  }
  return false;
}

void CudaFunction::launch(const Loop& loop, const CudaCall& call, void* stream) const {
  std::vector<std::int64_t> words = cuda_arguments(call);
  void* parameter = words.data();
  const CurrentContext current(context_);
  call_driver("cuLaunchKernel", function_, cuda_blocks(loop, call), 1U, 1U, unsigned{kCudaThreads},
              1U, 1U,
              /*shared bytes*/ 0U, stream, &parameter, nullptr);
}

std::vector<CudaFunction> load_cuda_kernels(std::span<const Loop> loops, int device) {
  static std::mutex mutex;
  static std::map<int, DeviceKernels> devices;
  std::vector<CudaKernel> kernels;
  std::ranges::transform(loops, std::back_inserter(kernels), emit_cuda);
  const std::scoped_lock lock(mutex);
  return devices.try_emplace(device, device).first->second.load(kernels);
}

}  // namespace headrace::codegen
