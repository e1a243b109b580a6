// From loops to functions that can be called.
#pragma once

#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include "headrace/codegen/loop.h"

namespace headrace::codegen {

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
