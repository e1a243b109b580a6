// A process that is saving is killed after each change that its first rank makes to the disk.
#include <sys/ptrace.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <set>
#include <utility>

#include "headrace/checkpoint/plain.h"
#include "headrace/checkpoint/safetensors.h"
#include "support.h"

namespace headrace::checkpoint {
namespace {

enum class Fate : std::uint8_t { killed, finished, untraceable };

std::string names_and_sizes(const std::filesystem::path& root) {
  std::string text;
  std::error_code of_a_folder;
  for (const auto& entry : std::filesystem::recursive_directory_iterator(root)) {
    text += concat(entry.path(), entry.file_size(of_a_folder));
  }
  return text;
}

// Looks at `root` at each system call of the child's first thread. Its others run freely.
Fate kill_after(int changes, const std::filesystem::path& root, const std::function<void()>& work) {
  const pid_t child = fork();
  if (child == 0) {
    if (ptrace(PTRACE_TRACEME, 0, nullptr, nullptr) == 0 && raise(SIGSTOP) == 0) work();
    _exit(0);
  }
  const auto has_stopped = [&] {
    int status = 0;
    return waitpid(child, &status, 0) == child && WIFSTOPPED(status);
  };
  if (child < 0 || !has_stopped()) return Fate::untraceable;
  for (std::string seen = names_and_sizes(root); changes > 0;) {
    ptrace(PTRACE_SYSCALL, child, nullptr, nullptr);
    if (!has_stopped()) return Fate::finished;
    const std::string before = std::exchange(seen, names_and_sizes(root));
    if (seen != before) --changes;
  }
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
  return Fate::killed;
}

class CheckpointKill : public InFolder {
 protected:
  // 0 if there is no checkpoint.
  int64_t saved_mark() {
    if (!is_checkpoint(folder)) return 0;
    Job job(1, 0);
    EXPECT_THAT(job.load_from(folder), all_succeed());
    return job.mark();
  }

  // As a program that knows nothing of the index would read them.
  void expect_visible_files_of_one_save() {
    std::set<float> marks;
    for (const std::filesystem::path& path : files()) {
      if (path.parent_path() != folder || path.extension() != ".safetensors") continue;
      const SafetensorsFile file(path);
      marks.insert(file.read(file.slots().begin()->first).min().item<float>());
    }
    EXPECT_LE(marks.size(), 1);
  }

  void kill_at_every_change(int ranks, int previous) {
    std::set<int64_t> marks;
    Fate fate = Fate::killed;
    for (int changes = 0; fate == Fate::killed && !HasFailure(); ++changes) {
      SCOPED_TRACE(concat("killed after ", changes, " changes"));
      std::filesystem::remove_all(folder);
      if (previous != 0) Job(2, previous).save_to(folder);
      Job job(ranks, 2);
      fate = kill_after(changes, root, [&] { job.save_to(folder); });
      if (fate == Fate::untraceable) GTEST_SKIP() << "a child process cannot be traced here";
      marks.insert(saved_mark());
      if (std::filesystem::exists(folder)) expect_visible_files_of_one_save();
      EXPECT_THAT(Job(1, 3).save_to(folder), all_succeed());
      EXPECT_EQ(files().size(), 3);
    }
    EXPECT_THAT(marks, ::testing::ElementsAre(previous, 2));
  }
};

TEST_F(CheckpointKill, LeavesThePreviousSaveOrTheNewOne) { kill_at_every_change(3, 1); }

TEST_F(CheckpointKill, LeavesAFirstSaveWholeOrAbsent) { kill_at_every_change(1, 0); }

}  // namespace
}  // namespace headrace::checkpoint
