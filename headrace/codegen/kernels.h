// From loops to functions that can be called.
#pragma once

#include <filesystem>
#include <map>
#include <mutex>
#include <span>
#include <string>
#include <unordered_map>
#include <vector>

#include "headrace/codegen/cpp_emitter.h"
#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/host_compiler.h"
#include "headrace/codegen/loop.h"

namespace headrace::codegen {

// Finds each kernel in memory, else on disk, else by building it.

/// A process has one, behind `load_kernels`. The functions that it returns outlive it.
class KernelCache {
 public:
  /// If `folder` proves unusable, `load` warns once and builds in a temporary one.
  KernelCache(HostCompiler compiler, std::filesystem::path folder);

  /// As `load_kernels`.
  std::vector<KernelFunction> load(std::span<const Loop> loops);

 private:
  [[nodiscard]] std::vector<CppKernel> not_in_memory(std::span<const CppKernel> kernels) const;
  [[nodiscard]] std::string key_of(const CppKernel& kernel) const;
  /// Returns the warning to give, if any.
  std::string fetch(std::span<const CppKernel> kernels);
  void fetch_through(const DiskCache& disk, std::span<const CppKernel> kernels);
  void build(const DiskCache& disk, std::span<const CppKernel> kernels);
  bool link(const std::filesystem::path& library, const CppKernel& kernel);

  HostCompiler compiler_;
  std::string compiler_identity_;
  std::filesystem::path folder_;
  // Held during a build, so ranks that want the same kernels wait and do not build them again.
  std::mutex mutex_;
  std::unordered_map<std::string, KernelFunction> functions_;
  std::map<std::vector<int>, std::string> names_;  // by loop, which saves writing its source
  bool warned_ = false;
};

/// False, after one warning, on a machine with no working C++ compiler.
bool can_build_kernels();

/// One function per loop, valid for the life of the process. Equal loops share one. Those in
/// neither memory nor the disk cache are built together. Safe to call from any thread.
std::vector<KernelFunction> load_kernels(std::span<const Loop> loops);

/// One line for people: the compiler's command and version, or why it cannot be run.
std::string compiler_description();

/// Where kernels are kept between processes. It may not exist yet; empty if nothing names one.
std::filesystem::path cache_directory();

}  // namespace headrace::codegen
