// The machine's C++ compiler, as a way from a source file to a shared library.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "headrace/base/error.h"

namespace headrace::codegen {

// Finding and running another program, without a shell.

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

class CompilerError : public Error {
 public:
  using Error::Error;
};

class HostCompiler {
 public:
  /// A program, or words separated by spaces, as in "ccache g++". No shell reads them.
  explicit HostCompiler(const std::string& command);

  /// HEADRACE_CXX, else CXX, else c++.
  static HostCompiler from_environment();

  /// Changes with the command, its programs' files, the flags and the CPU. Starts no process.
  [[nodiscard]] std::string identity() const;

  /// The command and its version, or why it cannot be run.
  [[nodiscard]] std::string description() const;

  /// Throws `CompilerError` with the compiler's output.
  void build(const std::filesystem::path& source, const std::filesystem::path& library) const;

 private:
  std::vector<std::string> command_;
};

}  // namespace headrace::codegen
