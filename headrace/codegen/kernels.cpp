// The process's one kernel cache, set up from the environment on first use.
#include "headrace/codegen/kernels.h"

#include <array>
#include <atomic>
#include <cstdlib>

#include "headrace/base/error.h"
#include "headrace/codegen/host_compiler.h"
#include "headrace/codegen/kernel_cache.h"

namespace headrace::codegen {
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
