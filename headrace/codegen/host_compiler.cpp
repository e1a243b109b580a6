// The compiler's command line, and everything else that decides what code it makes.
#include "headrace/codegen/host_compiler.h"

#include <sys/utsname.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <sstream>
#include <string_view>
#include <system_error>

#include "headrace/base/error.h"
#include "headrace/codegen/process.h"

namespace headrace::codegen {
namespace {

constexpr auto kCompileFlags = std::to_array<std::string_view>({
#ifdef __x86_64__
    "-march=native",  // elsewhere the baseline instruction set has the vectors that kernels use
#endif
    "-std=c++17",
    "-O2",
    "-ffp-contract=off",
    "-fwrapv",
    "-fno-math-errno",
    "-fno-exceptions",
    "-fPIC",
    "-w",
    "-pipe",
    "-shared",
});

// Leaving out the C++ library saves much of the link's time. With glibc, -lm brings in libmvec.
constexpr std::array<std::string_view, 3> kLinkFlags{"-nodefaultlibs", "-lm", "-lc"};

/// The first processor's model and features, without what changes as it runs.
std::string cpu_identity() {
  constexpr std::array<std::string_view, 7> kFields{
      "vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features",
  };
  utsname system{};
  uname(&system);
  std::string identity = std::data(system.machine);
  std::ifstream info("/proc/cpuinfo");
  for (std::string line; std::getline(info, line) && !line.empty();) {
    if (std::ranges::any_of(kFields, [&](auto field) { return line.starts_with(field); })) {
      identity += '\n' + line;
    }
  }
  return identity;
}

std::string program_identity(const std::filesystem::path& program) {
  std::error_code ignored;
  const auto modified = std::filesystem::last_write_time(program, ignored).time_since_epoch();
  return concat(std::filesystem::canonical(program, ignored), ' ',
                std::filesystem::file_size(program, ignored), ' ',
                static_cast<long long>(modified.count()));
}

}  // namespace

HostCompiler::HostCompiler(const std::string& command) {
  std::istringstream words(command);
  for (std::string word; words >> word;) command_.push_back(word);
  if (command_.empty() || find_program(command)) command_ = {command};
}

HostCompiler HostCompiler::from_environment() {
  for (const char* variable : {"HEADRACE_CXX", "CXX"}) {
    const char* command = std::getenv(variable);
    if (command != nullptr && *command != '\0') return HostCompiler(command);
  }
  return HostCompiler("c++");
}

std::string HostCompiler::identity() const {
  std::vector<std::string> parts{
      join(command_),
      join(kCompileFlags),
      join(kLinkFlags),
      cpu_identity(),
  };
  for (const std::string& word : command_) {
    if (const auto program = find_program(word)) parts.push_back(program_identity(*program));
  }
  return join(parts, "\n");
}

std::string HostCompiler::description() const {
  std::vector<std::string> command = command_;
  command.emplace_back("--version");
  const ProcessResult result = run_process(command);
  if (!result.failure.empty()) return concat(join(command_, " "), ": ", result.failure);
  return concat(join(command_, " "), ": ", result.output.substr(0, result.output.find('\n')));
}

void HostCompiler::build(const std::filesystem::path& source,
                         const std::filesystem::path& library) const {
  std::vector<std::string> command = command_;
  command.insert(command.end(), kCompileFlags.begin(), kCompileFlags.end());
  command.insert(command.end(), {source.string(), "-o", library.string()});
  command.insert(command.end(), kLinkFlags.begin(), kLinkFlags.end());
  ProcessResult result = run_process(command);
  if (result.failure.empty()) {
    if (std::filesystem::exists(library)) return;
    result.failure = "wrote no library";
  }
  fail<CompilerError>("load_kernels: the compiler \"", join(command_, " "), "\" ", result.failure,
                      ". Install g++ or clang++, or set HEADRACE_CXX to one that works.",
                      result.output.empty() ? "" : " It said:\n", result.output);
}

}  // namespace headrace::codegen
