// Several ranks save and load together, and fail together.
#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <set>

#include "headrace/checkpoint/weights.h"
#include "support.h"

namespace headrace::checkpoint {
namespace {

using ::testing::Contains;
using ::testing::Each;
using ::testing::HasSubstr;
using ::testing::Ne;

class CheckpointTeam : public InFolder {
 protected:
  void SetUp() override {
    InFolder::SetUp();
    ASSERT_THAT(Job(4, 1).save_to(folder), all_succeed());
  }

  void expect_first_save() {
    Job job(2, 0);
    EXPECT_THAT(job.load_from(folder), all_succeed());
    EXPECT_EQ(job.mark(), 1);
  }

  // Three ranks save, of which `spoil` changes the last one's request.
  void expect_failed_save(const std::string& message, const std::function<void(Request&)>& spoil) {
    const auto before = files();
    Job job(3, 2);
    const auto errors = run_team(3, [&](const Team& team) {
      Request request = job.request(team.rank, folder);
      if (team.rank == 2) spoil(request);
      save(request, 2, team);
    });
    EXPECT_THAT(errors, Each(Ne("")));
    EXPECT_THAT(errors, Contains(HasSubstr(message)));
    EXPECT_EQ(files(), before);
    expect_first_save();
  }
};

TEST_F(CheckpointTeam, LoadsOnAnyNumberOfRanks) {
  for (const int size : {1, 2, 3, 4, 8}) {
    Job job(size, 0);
    EXPECT_THAT(job.load_from(folder), all_succeed());
    EXPECT_EQ(job.mark(), 1) << size;
  }
}

TEST_F(CheckpointTeam, ASmallerTeamLeavesNoFileOfTheLarger) {
  ASSERT_THAT(Job(1, 2).save_to(folder), all_succeed());
  EXPECT_EQ(files().size(), 3);
}

TEST_F(CheckpointTeam, DamageInAnyFileChangesNoRank) {
  for (const std::filesystem::path& path : files()) {
    const auto flip = [&] {
      std::fstream file(path, std::ios::in | std::ios::out | std::ios::binary);
      const auto byte = static_cast<char>(255 - file.seekg(-5, std::ios::end).get());
      file.seekp(-5, std::ios::end).put(byte);
    };
    flip();
    Job job(4, 7);
    const auto errors = job.load_from(folder);
    EXPECT_THAT(errors, Each(Ne("")));
    EXPECT_THAT(errors, Contains(HasSubstr(path.filename().string() + "\" is damaged")));
    EXPECT_EQ(job.mark(), 7);
    flip();
  }
}

TEST_F(CheckpointTeam, RanksMustLoadTheSameSave) {
  ASSERT_THAT(Job(4, 2).save_to(root / "other"), all_succeed());
  Job job(2, 7);
  const auto errors = run_team(2, [&](const Team& team) {
    load(job.request(team.rank, team.rank == 0 ? folder : root / "other"), team);
  });
  EXPECT_THAT(errors, Each(HasSubstr("ranks 0 and 1 find different checkpoints")));
  EXPECT_EQ(job.mark(), 7);
}

TEST_F(CheckpointTeam, OneRanksFailureKeepsThePreviousSave) {
  expect_failed_save("no state", [](Request& request) {
    request.optimizer.get = []() -> OptimizerState { fail("no state"); };
  });
  expect_failed_save("no rank saves \"w2\"", [](Request& r) { r.entries[2].is_saved = false; });
  expect_failed_save("two ranks save", [](Request& r) { r.entries[0].is_saved = true; });
  expect_failed_save("rank 2 does not see", [&](Request& r) { r.folder = root / "local"; });
  std::filesystem::create_directories(root / "local" / "training");
  expect_failed_save("00002.safetensors\" is missing",
                     [&](Request& r) { r.folder = root / "local"; });
}

// The limits stop every rank, then only those with larger files, then only the index.
TEST_F(CheckpointTeam, AFullDiskKeepsThePreviousSave) {
  const auto before = files();
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  std::set<std::string> outcomes;
  for (const rlim_t bytes : {0, 100, 5000, 7000, 10000, 12000, 20000}) {
    Job job(3, 2);
    const rlimit tight{.rlim_cur = bytes, .rlim_max = usual.rlim_max};
    setrlimit(RLIMIT_FSIZE, &tight);
    const auto errors = run_team(3, [&](const Team& team) {
      Request request = job.request(team.rank, folder);
      OptimizerState state = request.optimizer.get();
      state.groups[0].options->emplace("note", std::string(20000, 'x'));
      request.optimizer.get = [&] { return state; };
      save(request, 2, team);
    });
    setrlimit(RLIMIT_FSIZE, &usual);
    EXPECT_THAT(errors, Each(Ne("")));
    EXPECT_THAT(errors, Contains(HasSubstr(".pending\": File too large")));
    EXPECT_EQ(files(), before);
    expect_first_save();
    outcomes.insert(errors[0].substr(errors[0].rfind('/') + 1, 5));
  }
  EXPECT_THAT(outcomes, ::testing::ElementsAre("anoth", "headr", "model", "state"));
  std::signal(SIGXFSZ, handler);
}

TEST_F(CheckpointTeam, WeightsOutliveTheSaveThatTheyOpened) {
  const Weights weights(folder);
  ASSERT_THAT(Job(1, 2).save_to(folder), all_succeed());
  const Entry entry{.names = {"other", "tied"}, .tensor = torch::empty({1, 200}, c10::kMeta)};
  EXPECT_TRUE(weights.has(entry));
  EXPECT_FALSE(weights.has({.names = {"generator/0"}}));
  EXPECT_TRUE(weights.read(entry)[0].equal(torch::arange(1.0, 201.0)));
}

}  // namespace
}  // namespace headrace::checkpoint
