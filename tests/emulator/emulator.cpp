#include "tests/emulator/emulator.h"

#include <dlfcn.h>

#include <algorithm>
#include <bit>
#include <limits>
#include <mutex>

#include "headrace/base/error.h"
#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/host_compiler.h"
#include "tests/emulator/warps.h"

namespace headrace::emulator {
namespace {

using codegen::CudaKernel;

// The approximations are a little off, as a GPU's are.
constexpr std::string_view kHostIntrinsics = R"(
#include <math.h>
#define DEVICE inline
#define UNROLL
#define NO_UNROLL
#define __global__
#define __launch_bounds__(...)
#define __constant__ static const
#define __shared__ static
#define __syncthreads() host->synchronize()
#define threadIdx (Index3{host->thread()})
#define blockIdx (Index3{host->block})
#define __uint_as_float(x) __builtin_bit_cast(float, (unsigned)(x))
#define __float_as_uint(x) __builtin_bit_cast(unsigned, x)
#define __longlong_as_double(x) __builtin_bit_cast(double, x)
#define __double_as_longlong(x) __builtin_bit_cast(long long, x)
#define __umulhi(a, b) (unsigned)((unsigned long long)(a) * (b) >> 32)
#define __umul64hi(a, b) (unsigned long long)((unsigned __int128)(a) * (b) >> 64)
struct Index3 { unsigned x; };
struct uint2 { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
static struct Host {
  unsigned block;
  char* shared;
  unsigned (*thread)();
  void (*synchronize)();
  unsigned long (*shuffle)(unsigned long, unsigned);
  void (*access)(const void*, long, bool);
}* host;
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
  const unsigned long long both = (unsigned long long)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; ++i) result |= (both >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
  return result;
}
template <class T> T __shfl_xor_sync(unsigned, T x, int mask) {
  return __builtin_bit_cast(double, host->shuffle(__builtin_bit_cast(unsigned long, (double)x), mask));
}
template <class Word> Word read(const void* p) {
  host->access(p, sizeof(Word), false);
  Word x;
  __builtin_memcpy(&x, p, sizeof x);
  return x;
}
template <class Word> void write(void* p, Word x) {
  host->access(p, sizeof x, true);
  __builtin_memcpy(p, &x, sizeof x);
}
inline char* dynamic_shared() { return host->shared; }
inline float roughly(float x) { return isnormal(x) ? __uint_as_float(__float_as_uint(x) ^ 1) : x; }
inline float rough_quotient(float a, float b) { return roughly(a / b); }
inline float rough_root(float x) { return roughly(sqrtf(x)); }
inline float rough_power_of_two(float x) { return roughly(exp2f(x)); }
inline float rough_reciprocal(float x) { return 1 / x; }
inline float from_f16_bits(unsigned short bits) { return __builtin_bit_cast(_Float16, bits); }
inline unsigned short to_f16_bits(float x) { return __builtin_bit_cast(unsigned short, (_Float16)x); }
template <class A> void call(void (*kernel)(A), const void* words) { kernel(*(const A*)words); }
#define ENTRY(kernel) \
  extern "C" void run_##kernel(const void* words, Host* given) { host = given, call(kernel, words); }
)";

struct Host {
  unsigned block = 0;
  char* shared = nullptr;
  unsigned (*thread)() = thread_index;
  void (*synchronize)() = synchronize_block;
  std::uint64_t (*exchange)(std::uint64_t, unsigned) = shuffle;
  void (*access)(const void*, std::int64_t, bool) = nullptr;
};

// Counts each access to the operand that starts last before it.
class Counter {
 public:
  Counter(std::span<const std::int64_t> arguments, size_t operands, std::span<const char> shared)
      : shared_(shared) {
    for (size_t i = 0; i < operands; ++i)
      operands_[arguments[i]].is_sum = arguments[operands + i] != 0;
  }

  void note(const void* place, std::int64_t bytes, bool is_write) {
    const auto address = std::bit_cast<std::int64_t>(place);
    is_misaligned |= address % bytes != 0;
    if (place >= shared_.data() && place < shared_.data() + shared_.size()) return;
    Operand& operand = std::prev(operands_.upper_bound(address))->second;
    (is_write ? operand.written : operand.read) += bytes;
    operand.narrow += bytes < 16 ? bytes : 0;
    operand.first = std::min(operand.first, address);
    operand.end = std::max(operand.end, address + bytes);
  }

  [[nodiscard]] Traffic total() const {
    constexpr std::int64_t kCached = 1U << 19U;
    Traffic traffic;
    for (const auto& [start, operand] : operands_) {
      const std::int64_t extent = std::max<std::int64_t>(operand.end - operand.first, 0);
      const std::int64_t once = std::min(operand.read, extent);
      traffic.least += operand.is_sum ? 0 : once + operand.written;
      traffic.moved +=
          (extent > kCached ? operand.read : once) + (operand.written * (operand.is_sum ? 2 : 1));
      traffic.narrow += extent > kCached ? operand.narrow : 0;
    }
    return traffic;
  }

  bool is_misaligned = false;

 private:
  struct Operand {
    bool is_sum = false;
    std::int64_t read = 0;
    std::int64_t written = 0;
    std::int64_t narrow = 0;
    std::int64_t first = std::numeric_limits<std::int64_t>::max();
    std::int64_t end = 0;
  };

  std::span<const char> shared_;
  std::map<std::int64_t, Operand> operands_;
};

std::mutex one_at_a_time;
Counter* counter = nullptr;

class EmulatedFunction final : public codegen::CudaFunction {
 public:
  EmulatedFunction(EmulatedGpu& gpu, CudaKernel kernel, const std::filesystem::path& library)
      : gpu_(gpu),
        kernel_(std::move(kernel)),
        operands_(std::stoul(kernel_.definition.substr(kernel_.definition.find("data[") + 5))) {
    void* handle = dlopen(library.c_str(), RTLD_NOW);
    if (handle == nullptr) fail(dlerror());
    entry_ = reinterpret_cast<Entry>(dlsym(handle, ("run_" + kernel_.name).c_str()));
  }

  void launch(const codegen::CudaGrid& grid, std::span<const std::int64_t> arguments,
              void* /*stream*/) const override {
    const std::scoped_lock lock(one_at_a_time);
    if (grid.blocks == 0 || grid.threads > 1024 || grid.shared_bytes > gpu_.limits().shared_bytes)
      fail("No GPU launches ", grid.blocks, " blocks of ", grid.threads, " with ",
           grid.shared_bytes, " bytes.");
    std::vector<char> shared(grid.shared_bytes);
    Counter accesses(arguments, operands_, shared);
    counter = &accesses;
    Host host{.shared = shared.data(),
              .access = [](const void* place, std::int64_t bytes, bool is_write) {
                counter->note(place, bytes, is_write);
              }};
    for (; host.block < grid.blocks - (gpu_.skips_last_block ? 1 : 0); ++host.block) {
      std::ranges::fill(shared, -1);
      run_block(grid.threads, host.block % 2 != 0, [&] { entry_(arguments.data(), &host); });
    }
    counter = nullptr;
    if (accesses.is_misaligned) fail("A misaligned access in\n", kernel_.definition);
    gpu_.launches.emplace_back(accesses.total()).kernel = &kernel_;
  }

 private:
  using Entry = void (*)(const void*, Host*);

  EmulatedGpu& gpu_;
  CudaKernel kernel_;
  Entry entry_ = nullptr;
  size_t operands_;
};

}  // namespace

std::vector<const codegen::CudaFunction*> EmulatedGpu::load(std::span<const CudaKernel> kernels) {
  const std::scoped_lock lock(one_at_a_time);
  std::vector<CudaKernel> unbuilt;
  std::string entries;
  for (const CudaKernel& kernel : kernels) {
    if (functions_.contains(kernel.name) || entries.find(kernel.name) != std::string::npos)
      continue;
    unbuilt.push_back(kernel);
    entries += concat("ENTRY(", kernel.name, ")\n");
  }
  if (!unbuilt.empty()) {
    const codegen::ScratchFolder folder(std::filesystem::temp_directory_path());
    const std::filesystem::path library = folder.path() / (unbuilt[0].name + ".so");
    codegen::write_file(folder.path() / "cuda.cpp",
                        cuda_source_file(unbuilt, kHostIntrinsics) + entries);
    // The library converts float16 where the processor cannot.
    codegen::HostCompiler("c++ -Wl,--no-as-needed -lgcc_s")
        .build(folder.path() / "cuda.cpp", library);
    for (const CudaKernel& kernel : unbuilt)
      functions_[kernel.name] = std::make_unique<EmulatedFunction>(*this, kernel, library);
  }
  std::vector<const codegen::CudaFunction*> functions;
  for (const CudaKernel& kernel : kernels) functions.push_back(functions_.at(kernel.name).get());
  return functions;
}

}  // namespace headrace::emulator
