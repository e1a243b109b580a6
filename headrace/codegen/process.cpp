// Child processes through posix_spawn, which is safe in a process with threads.
#include "headrace/codegen/process.h"

#include <fcntl.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <cstdlib>
#include <memory>
#include <sstream>
#include <system_error>

#include "headrace/base/text.h"

namespace headrace::codegen {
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

}  // namespace headrace::codegen
