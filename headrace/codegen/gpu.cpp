// Joins NVRTC, the disk cache and the driver's loader.
#include <algorithm>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <stdexcept>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/gpu.h"
#include "headrace/codegen/kernels.h"
#include "headrace/codegen/nvrtc.h"
#include "headrace/codegen/shared_library.h"

namespace headrace::codegen {
namespace {

// Of `CUdevice_attribute` and `CUfunction_attribute`.
constexpr int kMultiprocessorCount = 16;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kSharedMemoryPerBlockOptIn = 97;
constexpr int kMostDynamicSharedBytes = 8;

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
  fail(function, " failed with ", name != nullptr ? name : "an unknown error", '.');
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

struct Module {
  int device = 0;
  std::string image;
  std::mutex mutex;
  void* context = nullptr;  // the device's primary one, which PyTorch uses too
  void* handle = nullptr;   // never unloaded
};

class DriverFunction final : public CudaFunction {
 public:
  /// Loading may wait for all that the device is doing, so it comes before any step. But a process
  /// that builds the stages of other ranks should take no memory on their devices.
  DriverFunction(Module& code, std::string name) : module_(code), name_(std::move(name)) {
    unsigned flags = 0;
    int is_in_use = 0;
    call_driver("cuDevicePrimaryCtxGetState", code.device, &flags, &is_in_use);
    const std::scoped_lock lock(module_.mutex);
    if (is_in_use != 0) load();
  }

  void launch(const CudaGrid& grid, std::span<const std::int64_t> arguments,
              void* stream) const override {
    const std::scoped_lock lock(module_.mutex);
    if (handle_ == nullptr) load();
    const CurrentContext current(module_.context);
    if (grid.shared_bytes > shared_bytes_) {
      call_driver("cuFuncSetAttribute", handle_, kMostDynamicSharedBytes,
                  static_cast<int>(grid.shared_bytes));
      shared_bytes_ = grid.shared_bytes;
    }
    const void* parameter = arguments.data();
    call_driver("cuLaunchKernel", handle_, grid.blocks, 1U, 1U, grid.threads, 1U, 1U,
                grid.shared_bytes, stream, &parameter, nullptr);
  }

 private:
  void load() const {
    if (module_.context == nullptr)
      call_driver("cuDevicePrimaryCtxRetain", &module_.context, module_.device);
    const CurrentContext current(module_.context);
    if (module_.handle == nullptr)
      call_driver("cuModuleLoadData", &module_.handle, module_.image.data());
    call_driver("cuModuleGetFunction", &handle_, module_.handle, name_.c_str());
  }

  Module& module_;
  std::string name_;
  mutable void* handle_ = nullptr;
  mutable unsigned shared_bytes_ = 0;  // that it is allowed so far
};

// Without one, each process builds its kernels again.
std::optional<DiskCache> usable_disk_cache() {
  try {
    return DiskCache(cache_directory());
  } catch (const std::runtime_error&) {
    return std::nullopt;
  }
}

class DriverGpu final : public Gpu {
 public:
  explicit DriverGpu(int ordinal) {
    call_driver("cuInit", 0U);
    call_driver("cuDeviceGet", &device_, ordinal);
    architecture_ = (10 * attribute(kCapabilityMajor)) + attribute(kCapabilityMinor);
    limits_ = {.multiprocessors = attribute(kMultiprocessorCount),
               .shared_bytes = attribute(kSharedMemoryPerBlockOptIn)};
    identity_ = nvrtc_identity(architecture_);
    compile_cuda("", architecture_);  // an NVRTC that is older than the device fails here
  }

  [[nodiscard]] GpuLimits limits() const override { return limits_; }

  std::vector<const CudaFunction*> load(std::span<const CudaKernel> kernels) override {
    const std::scoped_lock lock(mutex_);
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
    std::vector<const CudaFunction*> functions;
    for (const CudaKernel& kernel : kernels) functions.push_back(&functions_.at(kernel.name));
    return functions;
  }

 private:
  [[nodiscard]] int attribute(int which) const {
    int value = 0;
    call_driver("cuDeviceGetAttribute", &value, which, device_);
    return value;
  }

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
    Module& code = modules_.try_emplace(digest(image), device_, image).first->second;
    functions_.try_emplace(kernel.name, code, kernel.name);
  }

  int device_ = 0;
  int architecture_ = 0;
  GpuLimits limits_;
  std::string identity_;
  std::mutex mutex_;
  std::map<std::string, Module> modules_;  // by digest
  std::map<std::string, DriverFunction> functions_;
};

}  // namespace

Gpu* find_gpu(int ordinal) {
  static std::mutex mutex;
  static std::map<int, std::unique_ptr<DriverGpu>> gpus;
  std::unique_lock lock(mutex);
  const auto [entry, is_new] = gpus.try_emplace(ordinal);
  try {
    if (is_new) entry->second = std::make_unique<DriverGpu>(ordinal);
    return entry->second.get();
  } catch (const Error& error) {
    lock.unlock();  // the warning handler may wait for a lock of its own, such as Python's
    warn(concat("Operators on cuda:", ordinal, " will run unfused, and slower. Fusing needs the ",
                "CUDA driver and an NVRTC that knows the device, whose path HEADRACE_NVRTC can ",
                "give. ", error.what()));
    return nullptr;
  }
}

}  // namespace headrace::codegen
