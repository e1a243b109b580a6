// Finding and running another program, without a shell.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace headrace::codegen {

/// The executable file at `name`, or on PATH if `name` has no slash.
std::optional<std::filesystem::path> find_program(const std::string& name);

struct ProcessResult {
  /// Empty on success. Otherwise it continues a sentence about the program: "exited with status 1".
  std::string failure;
  /// The start of its standard output and standard error, together.
  std::string output;
};

/// Waits for the program to end. It reads no input.
ProcessResult run_process(std::vector<std::string> command);

}  // namespace headrace::codegen
