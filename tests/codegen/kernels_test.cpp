// The cache, the compiler driver and the environment, as a series of processes would meet them.
#include "headrace/codegen/kernels.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <string>
#include <thread>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/codegen/disk_cache.h"
#include "tests/codegen/loops.h"

namespace headrace::codegen {
namespace {

namespace fs = std::filesystem;
using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::IsEmpty;
using testing::SizeIs;
using testing::ThrowsMessage;

/// The functions under test keep state for the life of a process, so they run only in children.
class Kernels : public testing::Test {
 protected:
  using Body = std::function<void()>;

  Kernels() { install_compiler(""); }

  /// A script that counts its runs, does `first`, and then becomes the real compiler.
  void install_compiler(const std::string& first) const {
    const char* chosen = std::getenv("HEADRACE_CXX");
    write_file(compiler, concat("#!/bin/sh\necho >> ", root.path() / "runs", "\n", first, "\nexec ",
                                chosen != nullptr ? chosen : "${CXX:-c++}", " \"$@\"\n"));
    fs::permissions(compiler, fs::perms::owner_all);
  }

  size_t compiler_runs() const { return read_file(root.path() / "runs").size(); }

  pid_t start_process(const Body& body) {
    std::fflush(nullptr);
    const pid_t child = fork();
    if (child != 0) return child;
    setenv("HEADRACE_CXX", compiler.c_str(), 1);
    setenv("HEADRACE_CACHE", cache.c_str(), 1);
    unsetenv("HEADRACE_DUMP");
    set_warning_handler([this](const std::string& message) { warnings.push_back(message); });
    EXPECT_NO_THROW(body());
    std::fflush(nullptr);
    _exit(HasFailure() ? 1 : 0);
  }

  static int status_of(pid_t child) {
    int status = -1;
    waitpid(child, &status, 0);
    return status;
  }

  void in_process(const Body& body) { EXPECT_EQ(status_of(start_process(body)), 0); }

  static void negate() {
    const KernelFunction kernel = load_kernels(std::array{unary_loop(Opcode::neg)})[0];
    EXPECT_THAT(run_unary<float>(kernel, {1, -2}), ElementsAre(-1, 2));
  }

  std::vector<fs::path> cached(const std::string& pattern) const {
    std::vector<fs::path> files;
    for (const fs::path& file : fs::directory_iterator(cache)) {
      if (file.filename().string().find(pattern) != std::string::npos) files.push_back(file);
    }
    return files;
  }

  ScratchFolder root{fs::temp_directory_path()};
  fs::path compiler = root.path() / "a compiler";
  fs::path cache = root.path() / "new $folder" / "cache";
  std::vector<std::string> warnings;
};

TEST_F(Kernels, EqualLoopsShareAFunctionAndABatchIsOneBuild) {
  in_process([] {
    const auto kernels = load_kernels(
        std::array{unary_loop(Opcode::neg), unary_loop(Opcode::abs), unary_loop(Opcode::neg)});
    EXPECT_EQ(kernels[0], kernels[2]);
    EXPECT_NE(kernels[0], kernels[1]);
    EXPECT_THAT(load_kernels(std::array{unary_loop(Opcode::abs)}), ElementsAre(kernels[1]));
  });
  EXPECT_EQ(compiler_runs(), 1U);
}

TEST_F(Kernels, AWarmProcessFindsKernelsOfAnyBatchAndStartsNoCompiler) {
  in_process([] {
    EXPECT_TRUE(can_build_kernels());
    load_kernels(std::array{unary_loop(Opcode::tanh), unary_loop(Opcode::neg)});
  });
  const size_t cold_runs = compiler_runs();
  in_process([this] {
    EXPECT_TRUE(can_build_kernels());
    negate();
    EXPECT_THAT(warnings, IsEmpty());
  });
  EXPECT_EQ(compiler_runs(), cold_runs);
}

TEST_F(Kernels, AChangedCompilerBuildsAgain) {
  in_process(negate);
  install_compiler("# a new release");
  in_process(negate);
  EXPECT_EQ(compiler_runs(), 2U);
}

TEST_F(Kernels, TheCacheIsPrivateWhateverTheUmask) {
  in_process([] {
    umask(0);
    negate();
  });
  EXPECT_EQ(fs::status(cache).permissions(), fs::perms::owner_all);
  EXPECT_THAT(cached(""), SizeIs(2));
  for (const fs::path& file : cached("")) {
    EXPECT_EQ(fs::status(file).permissions(), fs::perms::owner_read | fs::perms::owner_write);
  }
}

TEST_F(Kernels, DamagedFilesAreBuiltAgain) {
  const std::vector<Body> damages{
      [this] { fs::resize_file(cached(".so").at(0), 5000); },
      [this] {
        std::string bytes = read_file(cached(".so").at(0));
        ++bytes[bytes.size() / 2];
        write_file(cached(".so").at(0), bytes);
      },
      [this] { fs::remove(cached(".so").at(0)); },
      [this] { fs::permissions(cached(".so").at(0), fs::perms::all); },
      [this] { fs::resize_file(cached(".kernel").at(0), 10); },
  };
  for (const Body& damage : damages) {
    // Where builds are not reproducible, each one leaves a library of another name.
    fs::remove_all(cache);
    in_process(negate);
    const size_t runs = compiler_runs();
    damage();
    in_process(negate);
    in_process(negate);
    EXPECT_EQ(compiler_runs(), runs + 1);
  }
}

TEST_F(Kernels, TheCacheMayBeDeletedUnderARunningProcess) {
  in_process([this] {
    load_kernels(std::array{unary_loop(Opcode::abs)});
    fs::remove_all(cache);
    negate();
    EXPECT_THAT(warnings, IsEmpty());
  });
}

TEST_F(Kernels, ThreadsBuildOnce) {
  in_process([] {
    std::array<std::thread, 4> threads;
    for (std::thread& thread : threads) thread = std::thread(negate);
    for (std::thread& thread : threads) thread.join();
  });
  EXPECT_EQ(compiler_runs(), 1U);
}

TEST_F(Kernels, ProcessesMayBuildAtOnce) {
  const std::array children{start_process(negate), start_process(negate), start_process(negate)};
  for (const pid_t child : children) EXPECT_EQ(status_of(child), 0);
  const size_t runs = compiler_runs();
  in_process(negate);
  EXPECT_EQ(compiler_runs(), runs);
}

TEST_F(Kernels, AProcessKilledWhileBuildingLeavesNothingInTheWay) {
  const fs::path once = root.path() / "once";
  install_compiler(concat("if mkdir ", once, " 2>/dev/null; then kill -KILL $PPID; exit; fi"));
  EXPECT_EQ(WTERMSIG(status_of(start_process(negate))), SIGKILL);
  in_process(negate);
  // A recent scratch folder could belong to a build that is still running.
  ASSERT_THAT(cached("scratch"), SizeIs(1));
  fs::last_write_time(cached("scratch")[0],
                      fs::file_time_type::clock::now() - std::chrono::days(2));
  in_process([] { load_kernels(std::array{unary_loop(Opcode::abs)}); });
  EXPECT_THAT(cached("scratch"), IsEmpty());
}

TEST_F(Kernels, AFailedBuildReportsTheCompilerAndCachesNothing) {
  const std::vector<std::array<std::string, 2>> failures{
      {"echo 'out of registers' >&2; exit 3", "exited with status 3.*It said:\nout of registers"},
      {"kill -KILL $$", "was killed by signal 9"},
      {"exit 0", "wrote no library"},
  };
  for (const auto& failure : failures) {
    install_compiler(failure[0]);
    in_process(
        [&] { EXPECT_THAT(negate, ThrowsMessage<Error>(testing::ContainsRegex(failure[1]))); });
    EXPECT_THAT(cached(""), IsEmpty());
  }
}

TEST_F(Kernels, WithNoCompilerThereIsOneWarning) {
  fs::remove(compiler);
  in_process([this] {
    EXPECT_FALSE(can_build_kernels());
    EXPECT_FALSE(can_build_kernels());
    EXPECT_THAT(warnings, ElementsAre(AllOf(HasSubstr("unfused"), HasSubstr("set HEADRACE_CXX"))));
    EXPECT_THAT(compiler_description(), HasSubstr("could not be started"));
  });
}

TEST_F(Kernels, NothingIsLoadedFromAFolderThatOthersCanWriteTo) {
  in_process(negate);
  fs::permissions(cache, fs::perms::group_write, fs::perm_options::add);
  in_process([this] {
    negate();
    EXPECT_TRUE(can_build_kernels());
    EXPECT_THAT(warnings,
                ElementsAre(AllOf(HasSubstr("another user"), HasSubstr("HEADRACE_CACHE"))));
  });
  EXPECT_EQ(compiler_runs(), 3U);
}

TEST_F(Kernels, AnUnusableFolderWarnsAndWithNoTemporaryOneFails) {
  cache = compiler / "under a file";
  in_process([this] {
    negate();
    EXPECT_THAT(warnings, ElementsAre(HasSubstr("HEADRACE_CACHE")));
  });
  in_process([this] {
    setenv("TMPDIR", cache.c_str(), 1);
    EXPECT_THAT(negate, ThrowsMessage<Error>(HasSubstr("HEADRACE_CACHE")));
  });
}

TEST_F(Kernels, TheEnvironmentChoosesTheFolder) {
  in_process([this] {
    setenv("XDG_CACHE_HOME", "/caches", 1);
    setenv("HOME", "/home/ada", 1);
    EXPECT_EQ(cache_directory(), cache);
    setenv("HEADRACE_CACHE", "", 1);
    EXPECT_EQ(cache_directory(), "/caches/headrace");
    unsetenv("XDG_CACHE_HOME");
    EXPECT_EQ(cache_directory(), "/home/ada/.cache/headrace");
  });
}

TEST_F(Kernels, TheEnvironmentChoosesTheCompiler) {
  install_compiler("echo 'Mock 1.0'; echo 'No warranty'; exit");
  in_process([this] {
    setenv("CXX", "printf %s+%s $HOME", 1);
    EXPECT_EQ(compiler_description(), compiler.string() + ": Mock 1.0");
    unsetenv("HEADRACE_CXX");
    EXPECT_THAT(compiler_description(), testing::EndsWith(": $HOME+--version"));
    unsetenv("CXX");
    EXPECT_THAT(compiler_description(), testing::StartsWith("c++: "));
  });
}

TEST_F(Kernels, EachKernelIsDumpedOnceWithoutThePrelude) {
  const Body dump_twice = [] {
    setenv("HEADRACE_DUMP", "kernels", 1);
    testing::internal::CaptureStderr();
    negate();
    negate();
    const std::string text = testing::internal::GetCapturedStderr();
    EXPECT_THAT(text, AllOf(HasSubstr("v1 = -v0;"), testing::Not(HasSubstr("#define"))));
    EXPECT_EQ(text.find("EXPORT"), text.rfind("EXPORT"));
  };
  in_process(dump_twice);
  in_process(dump_twice);  // from disk
}

}  // namespace
}  // namespace headrace::codegen
