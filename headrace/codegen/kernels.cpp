// The process's one kernel cache, set up from the environment on first use.
#include "headrace/codegen/kernels.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <stdexcept>
#include <string_view>
#include <unordered_set>
#include <utility>

#include "headrace/base/environment.h"
#include "headrace/base/error.h"
#include "headrace/codegen/disk_cache.h"
#include "headrace/codegen/host_compiler.h"

namespace headrace::codegen {

// Joins the emitter, the compiler, the disk cache and the dynamic loader.

namespace {

constexpr std::string_view kCacheAdvice =
    "Set HEADRACE_CACHE to a folder that only you can write to, on a file system that lets programs"
    " run.";

// All that its source follows from.
std::vector<int> numbers_in(const Loop& loop) {
  std::vector<int> numbers;
  const auto add = [&](auto... each) { (numbers.push_back(static_cast<int>(each)), ...); };
  add(loop.depth, loop.row_depth, loop.inputs.size(), loop.body.size());
  for (const auto& [type, access, is_iota] : loop.inputs) add(type, access, is_iota);
  for (const auto& [opcode, type, a, b, c] : loop.body) add(opcode, type, a, b, c);
  for (const auto& [value, access, accumulates] : loop.outputs) add(value, access, accumulates);
  return numbers;
}

}  // namespace

KernelCache::KernelCache(HostCompiler compiler, std::filesystem::path folder)
    : compiler_(std::move(compiler)),
      compiler_identity_(compiler_.identity()),
      folder_(std::move(folder)) {}

std::vector<KernelFunction> KernelCache::load(std::span<const Loop> loops) {
  std::unique_lock lock(mutex_);
  std::vector<CppKernel> kernels;  // of the loops that this process has not loaded
  std::vector<const std::string*> names;
  std::unordered_set<const std::string*> emitted;
  for (const Loop& loop : loops) {
    std::string& name = names_[numbers_in(loop)];
    if (!functions_.contains(name) && emitted.insert(&name).second)
      name = kernels.emplace_back(emit_cpp(loop)).name;
    names.push_back(&name);
  }
  const std::vector<CppKernel> missing = not_in_memory(kernels);
  if (dumping(Dump::kernels)) {
    for (const CppKernel& kernel : missing) dump(kernel.name, kernel.definition);
  }
  const std::string warning = missing.empty() ? "" : fetch(missing);
  std::vector<KernelFunction> functions;
  functions.reserve(names.size());
  for (const std::string* name : names) functions.push_back(functions_.at(*name));
  lock.unlock();  // the warning handler may wait for a lock of its own, such as Python's
  if (!warning.empty()) warn(warning);
  return functions;
}

std::vector<CppKernel> KernelCache::not_in_memory(std::span<const CppKernel> kernels) const {
  std::vector<CppKernel> missing;
  std::unordered_set<std::string_view> seen;
  for (const CppKernel& kernel : kernels) {
    if (!functions_.contains(kernel.name) && seen.insert(kernel.name).second) {
      missing.push_back(kernel);
    }
  }
  return missing;
}

std::string KernelCache::key_of(const CppKernel& kernel) const {
  return digest(kernel.name + compiler_identity_);
}

std::string KernelCache::fetch(std::span<const CppKernel> kernels) {
  std::string problem;
  try {
    fetch_through(DiskCache(folder_), kernels);
    return "";
  } catch (const CompilerError&) {
    throw;
  } catch (const std::runtime_error& error) {
    problem = concat("load_kernels: cannot keep kernels in ", folder_, " (", error.what(), ")");
  }
  try {
    const ScratchFolder temporary(std::filesystem::temp_directory_path());
    build(DiskCache(temporary.path()), kernels);
  } catch (const CompilerError&) {
    throw;
  } catch (const std::runtime_error& error) {
    fail(problem, ", nor in a temporary folder (", error.what(), "). ", kCacheAdvice);
  }
  if (std::exchange(warned_, true)) return "";
  return concat(problem, ", so every run builds them again. ", kCacheAdvice);
}

void KernelCache::fetch_through(const DiskCache& disk, std::span<const CppKernel> kernels) {
  std::vector<CppKernel> unbuilt;
  for (const CppKernel& kernel : kernels) {
    const auto library = disk.find(key_of(kernel));
    if (!library || !link(*library, kernel)) unbuilt.push_back(kernel);
  }
  if (!unbuilt.empty()) build(disk, unbuilt);
}

void KernelCache::build(const DiskCache& disk, std::span<const CppKernel> kernels) {
  disk.remove_abandoned_builds();
  const ScratchFolder scratch(disk.folder());
  write_file(scratch.path() / "kernels.cpp", cpp_source_file(kernels));
  compiler_.build(scratch.path() / "kernels.cpp", scratch.path() / "kernels.so");
  std::vector<std::string> keys;
  for (const CppKernel& kernel : kernels) keys.push_back(key_of(kernel));
  const std::filesystem::path library = disk.insert(scratch.path() / "kernels.so", keys);
  for (const CppKernel& kernel : kernels) {
    if (!link(library, kernel)) fail(dlerror());
  }
}

/// The library is never closed. On failure `dlerror` says why.
bool KernelCache::link(const std::filesystem::path& library, const CppKernel& kernel) {
  void* handle = dlopen(library.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* symbol = handle != nullptr ? dlsym(handle, kernel.name.c_str()) : nullptr;
  if (symbol == nullptr) return false;
  functions_.try_emplace(kernel.name, reinterpret_cast<KernelFunction>(symbol));
  return true;
}

namespace {

std::filesystem::path path_in_variable(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

/// It is cached like any other kernel, so a warm start compiles nothing.
void load_trivial_kernel() {
  const Loop copy{
      .inputs = {Operand{}},
      .body = {{.opcode = Opcode::load, .a = 0}},
      .outputs = {Output{}},
  };
  load_kernels(std::array{copy});
}

}  // namespace

bool can_build_kernels() {
  // No once-only initialiser: other threads would block on it while the warning handler runs.
  static std::atomic<bool> worked = false;
  static std::atomic<bool> failed = false;
  if (worked || failed) return worked;
  try {
    load_trivial_kernel();
    worked = true;
  } catch (const ArgumentError&) {
    throw;  // a mistyped HEADRACE_DUMP says nothing about the compiler
  } catch (const Error& error) {
    if (!failed.exchange(true))
      warn(concat("Operators will run unfused, and slower. ", error.what()));
  }
  return worked;
}

std::vector<KernelFunction> load_kernels(std::span<const Loop> loops) {
  static KernelCache cache(HostCompiler::from_environment(), cache_directory());
  return cache.load(loops);
}

std::string compiler_description() { return HostCompiler::from_environment().description(); }

std::filesystem::path cache_directory() {
  if (const auto chosen = path_in_variable("HEADRACE_CACHE"); !chosen.empty()) {
    return std::filesystem::absolute(chosen);
  }
  // The XDG specification says to ignore a relative path.
  if (const auto caches = path_in_variable("XDG_CACHE_HOME"); caches.is_absolute()) {
    return caches / "headrace";
  }
  const std::filesystem::path home = path_in_variable("HOME");
  return home.empty() ? home : home / ".cache" / "headrace";
}

}  // namespace headrace::codegen
