// A team of threads, and a job whose every value tells which save it came from.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <torch/types.h>

#include <barrier>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/checkpoint/checkpoint.h"

namespace headrace::checkpoint {

class InFolder : public ::testing::Test {
 protected:
  void SetUp() override {
    std::string name = ::testing::TempDir() + "headrace-checkpoint-XXXXXX";
    ASSERT_NE(mkdtemp(name.data()), nullptr);
    root = name;
    folder = root / "saved";
  }
  void TearDown() override { std::filesystem::remove_all(root); }

  [[nodiscard]] std::vector<std::filesystem::path> files() const {
    std::vector<std::filesystem::path> paths;
    for (const auto& entry : std::filesystem::recursive_directory_iterator(folder)) {
      if (entry.is_regular_file()) paths.push_back(entry.path());
    }
    std::ranges::sort(paths);
    return paths;
  }

  std::filesystem::path root;
  std::filesystem::path folder;
};

/// Returns each rank's error, or "". Rank 0 runs on this thread.
inline std::vector<std::string> run_team(int size, const std::function<void(const Team&)>& work) {
  std::vector<std::string> errors(size);
  std::vector<std::string> saying(size);
  std::vector<std::string> said;
  bool has_failed = false;
  std::barrier barrier(size, [&]() noexcept {
    said = saying;
    has_failed = !join(errors, "").empty();
  });
  const auto run_rank = [&](int rank) {
    const auto sync = [&](const std::string& text) {
      saying[rank] = text;
      barrier.arrive_and_wait();
      if (has_failed) fail("another rank failed");
      return said;
    };
    try {
      work({.rank = rank, .size = size, .sync = sync});
    } catch (const std::exception& error) {
      errors[rank] = error.what();
    }
    barrier.arrive_and_drop();
  };
  std::vector<std::jthread> threads;
  for (int rank = 1; rank < size; ++rank) threads.emplace_back(run_rank, rank);
  run_rank(0);
  threads.clear();
  return errors;
}

/// Tensor i belongs to rank i % size, and the first is tied between all ranks. Each rank has its
/// own copy of the model, on the meta device where it holds none, and its own optimizer.
class Job {
 public:
  static constexpr int kTensors = 6;

  Job(int size, int mark) : mark_(mark), entries_(size), optimizers_(size) {
    for (int rank = 0; rank < size; ++rank) {
      for (int i = 0; i < kTensors; ++i) add(rank, i, i == 0 || i % size == rank, i % size == rank);
      for (OptimizerState::Group& group : optimizers_[rank].groups) group.kind = "Marked";
    }
  }

  Request request(int rank, const std::filesystem::path& folder) {
    OptimizerState& own = optimizers_[rank];
    return {.caller = "test",
            .folder = folder,
            .entries = entries_[rank],
            .optimizer = {.get = [&own] { return own; },
                          .set = [&own](const OptimizerState& state) { own = state; }}};
  }

  std::vector<std::string> save_to(const std::filesystem::path& folder) {
    return run_team(size(),
                    [&](const Team& team) { save(request(team.rank, folder), mark_, team); });
  }

  std::vector<std::string> load_from(const std::filesystem::path& folder) {
    return run_team(size(), [&](const Team& team) {
      const int64_t steps = load(request(team.rank, folder), team);
      if (team.rank == 0) mark_ = steps;
    });
  }

  /// That of the steps, if every held weight, state and option has it too, and else -1.
  [[nodiscard]] int64_t mark() const {
    for (const OptimizerState& optimizer : optimizers_) {
      for (const OptimizerState::Group& group : optimizer.groups) {
        const auto& [weight, state] = group.members[0];
        const at::Tensor expected = values(weight.size(0) - 1);
        if (!weight.equal(expected) || !state->at("moment").toTensor().equal(-expected) ||
            group.options->at("lr").toInt() != mark_ + weight.size(0)) {
          return -1;
        }
      }
    }
    return mark_;
  }

 private:
  [[nodiscard]] int size() const { return static_cast<int>(entries_.size()); }

  [[nodiscard]] at::Tensor values(int64_t i) const {
    return torch::arange((i + 1) * 200, torch::kFloat).view({i + 1, 200}) + mark_;
  }

  void add(int rank, int i, bool is_held, bool is_saved) {
    const at::Tensor tensor = values(i).to(is_held ? c10::kCPU : c10::kMeta);
    entries_[rank].push_back(
        {.names = {concat('w', i)}, .tensor = tensor, .is_held = is_held, .is_saved = is_saved});
    if (i == 0) entries_[rank].back().names.emplace_back("tied");
    if (!is_held) return;
    optimizers_[rank].groups.push_back(
        {.options = Fields{{"lr", mark_ + tensor.size(0)}},
         .members = {{.parameter = tensor, .state = Fields{{"moment", -tensor}}}}});
  }

  int64_t mark_;
  std::vector<std::vector<Entry>> entries_;
  std::vector<OptimizerState> optimizers_;
};

inline auto all_succeed() { return ::testing::Each(""); }

}  // namespace headrace::checkpoint
