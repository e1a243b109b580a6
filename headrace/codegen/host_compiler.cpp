// The compiler's command line, and everything else that decides what code it makes.
#include "headrace/codegen/host_compiler.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/utsname.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>
#include <string_view>
#include <system_error>

#include "headrace/base/error.h"
#include "headrace/base/text.h"

namespace headrace::codegen {

// Child processes through posix_spawn, which is safe in a process with threads.

namespace {

bool is_program(const std::filesystem::path& file) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(file, ignored) && access(file.c_str(), X_OK) == 0;
}

std::string not_started(int error) {
  return concat("could not be started (", std::generic_category().message(error), ")");
}

std::string wait_for_child(pid_t child) {
  // If the host program ignores SIGCHLD the status is lost, and the child is taken to have worked.
  int status = 0;
  while (waitpid(child, &status, 0) < 0 && errno == EINTR) {
  }
  if (WIFSIGNALED(status)) return concat("was killed by signal ", WTERMSIG(status));
  return WEXITSTATUS(status) == 0 ? "" : concat("exited with status ", WEXITSTATUS(status));
}

std::string spawn_and_wait(std::vector<std::string>& command, int output) {
  std::vector<char*> arguments;
  arguments.reserve(command.size() + 1);
  for (std::string& word : command) arguments.push_back(word.data());
  arguments.push_back(nullptr);
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, output, STDOUT_FILENO);
  posix_spawn_file_actions_adddup2(&actions, output, STDERR_FILENO);
  posix_spawn_file_actions_addopen(&actions, STDIN_FILENO, "/dev/null", O_RDONLY, 0);
  pid_t child = 0;
  const int error =
      posix_spawnp(&child, arguments[0], &actions, nullptr, arguments.data(), environ);
  posix_spawn_file_actions_destroy(&actions);
  return error == 0 ? wait_for_child(child) : not_started(error);
}

}  // namespace

std::optional<std::filesystem::path> find_program(const std::string& name) {
  if (name.find('/') != std::string::npos) {
    return is_program(name) ? std::optional<std::filesystem::path>(name) : std::nullopt;
  }
  const char* search_path = std::getenv("PATH");
  std::istringstream folders(search_path != nullptr ? search_path : "/bin:/usr/bin");
  for (std::string folder; std::getline(folders, folder, ':');) {
    std::filesystem::path file = std::filesystem::path(folder) / name;
    if (is_program(file)) return file;
  }
  return std::nullopt;
}

ProcessResult run_process(std::vector<std::string> command) {
  // A file and not a pipe, which a process forked by another thread could hold open for ever.
  const std::unique_ptr<std::FILE, int (*)(std::FILE*)> log(std::tmpfile(), &std::fclose);
  if (!log) return {.failure = not_started(errno), .output = ""};
  const int descriptor = fileno(log.get());
  ProcessResult result{.failure = spawn_and_wait(command, descriptor), .output = ""};
  std::array<char, 8192> start{};  // a compiler's first errors are the useful ones
  const ssize_t length = pread(descriptor, start.data(), start.size(), 0);
  if (length > 0) result.output.assign(start.data(), static_cast<size_t>(length));
  return result;
}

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
