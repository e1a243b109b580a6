// Tries the named schedules, tunes the list scheduler, polishes the best and keeps the fastest.
#include "headrace/schedule/choose.h"

#include <algorithm>
#include <cstdint>
#include <iomanip>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "headrace/base/error.h"
#include "headrace/schedule/accounting.h"
#include "headrace/schedule/families.h"
#include "headrace/schedule/generate.h"
#include "headrace/schedule/local_search.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/problem.h"
#include "headrace/schedule/sizes.h"

namespace headrace::schedule {
namespace {

/// What one phase of a search may spend: `actions` in all, but from `least` to `most` runs.
struct Allowance {
  std::int64_t actions = 0;
  int least = 0;
  int most = 0;

  [[nodiscard]] int runs(const Problem& problem) const {
    const auto size = std::ssize(problem.costs.stages) * kLanesPerStage * problem.microbatches;
    return static_cast<int>(std::clamp<std::int64_t>(actions / size, least, most));
  }
};

struct Effort {
  Allowance tuning;
  Allowance polishing;
};

/// `choose` runs for each candidate cut before a pipeline's first step.
constexpr Effort kQuickEffort{.tuning = {1'000'000, 4, 200}, .polishing = {2'000'000, 0, 600}};
constexpr Effort kFullEffort{.tuning = {2'500'000, 2, 2'000}, .polishing = {1'500'000, 0, 6'000}};

/// Balancing consecutive stages takes time in proportion to ranks times stages.
constexpr std::int64_t kLargestBalance = 1'000'000;

struct Entry {
  Draft draft = {};
  std::string name = "auto";
};

/// The most promising come first. Among them are those of all named schedules.
std::vector<StageRanks> candidate_placements(int ranks, const Costs& costs) {
  const int stages = static_cast<int>(costs.stages.size());
  if (stages == ranks || ranks == 1) {
    return {looped_placement(ranks, stages)};
  }
  std::vector<double> times;
  std::vector<double> memories;
  for (const StageCost& stage : costs.stages) {
    times.push_back(stage.total_time() / 4);  // so that the sum of three costs is one too
    memories.push_back(stage.memory);
  }
  std::vector all{zigzag_placement(ranks, stages), looped_placement(ranks, stages),
                  levelled_placement(ranks, times), levelled_placement(ranks, memories)};
  if (stages > 2 * ranks) {
    std::swap(all[0], all[1]);
  }
  if (std::int64_t{ranks} * stages <= kLargestBalance) {
    all.push_back(consecutive_placement(ranks, times));
    all.push_back(consecutive_placement(ranks, memories));
  }
  std::vector<StageRanks> placements;
  for (const StageRanks& placement : all) {
    if (std::ranges::find(placements, placement) == placements.end()) {
      placements.push_back(placement);
    }
  }
  return placements;
}

void check_memory(std::string_view call, const Problem& problem) {
  double least = std::numeric_limits<double>::infinity();
  for (const StageRanks& placement : candidate_placements(problem.ranks, problem.costs)) {
    least = std::min(least, least_memory(placement, problem.costs));
  }
  if (!within(least, problem.memory)) {
    // Enough digits that the printed figure is itself accepted.
    fail<ArgumentError>(call, ": no schedule of ", counted(problem.costs.stages.size(), "stage"),
                        " on ", counted(problem.ranks, "rank"), " fits in memory ",
                        std::setprecision(12), problem.memory, ". The least that works is ", least,
                        ".");
  }
}

/// Scored as infinitely long if it does not fit.
Draft named_draft(const Problem& problem, std::string_view name, int stages_per_rank) {
  Rows rows = named_rows(name, problem.ranks, problem.microbatches, stages_per_rank);
  StageRanks placement(problem.costs.stages.size());
  for (int rank = 0; rank < problem.ranks; ++rank) {
    if (!within(peak_memory_of(rows[rank], problem.costs), problem.memory)) {
      return {};
    }
    for (const Action& action : rows[rank]) {
      placement[action.stage] = rank;
    }
  }
  Timer timer(placement, problem.microbatches, problem.costs);
  timer.run(rows);
  const Score score = score_of(rows, timer, problem.objective);
  return {std::move(placement), std::move(rows), score};
}

Entry best_named(const Problem& problem, double enough) {
  const int stages = static_cast<int>(problem.costs.stages.size());
  const int count = stages % problem.ranks == 0 ? stages / problem.ranks : 0;
  std::vector<std::string_view> order = names();
  std::ranges::stable_partition(order, [](auto name) { return name.starts_with("zb-"); });
  Entry best;
  for (const std::string_view name : order) {
    if (allows_stages_per_rank(name, count) && !within(best.draft.score.length, enough)) {
      Draft draft = named_draft(problem, name, count);
      if (draft.score.beats(best.draft.score)) {
        best = {std::move(draft), std::string(name)};
      }
    }
  }
  return best;
}

double least_length(const Problem& problem) {
  return schedule::least_length(problem, candidate_placements(problem.ranks, problem.costs));
}

/// Leaves out the placements that cannot reach the length `rival`.
Entry solve(const Problem& problem, const Effort& effort, double rival = Score{}.length) {
  std::vector<StageRanks> placements = candidate_placements(problem.ranks, problem.costs);
  const double enough = schedule::least_length(problem, placements);
  Entry best = best_named(problem, enough);
  const auto enter = [&](Draft draft) {
    if (draft.score.beats(best.draft.score)) {
      best = {std::move(draft)};
    }
  };
  std::erase_if(placements, [&](const StageRanks& placement) {
    const double least = schedule::least_length(problem, placement);
    return within(best.draft.score.length, least) || !within(least, rival);
  });
  if (!placements.empty()) {
    enter(tune(problem, placements, best.draft, effort.tuning.runs(problem), enough));
  }
  if (const int runs = effort.polishing.runs(problem); runs > 0 && !best.draft.rows.empty()) {
    enter(polish(problem, best.draft, runs));
  }
  return best;
}

Schedule to_schedule(Entry entry) {
  return Schedule(std::move(entry.draft.rows), std::move(entry.name));
}

Problem even_problem(int ranks, int microbatches, const SearchOptions& options, int count) {
  return {.ranks = ranks,
          .microbatches = microbatches,
          .costs = even_costs(ranks, ranks * count, options.share, options.latency),
          .memory = options.memory.value_or(ranks * options.share.memory),
          .objective = options.objective};
}

}  // namespace

double default_memory(int ranks, const Costs& costs) {
  double total = 0;
  for (const StageCost& stage : costs.stages) {
    total += stage.memory;
  }
  if (std::cmp_equal(costs.stages.size(), ranks)) {
    for (int rank = 0; rank < ranks; ++rank) {
      total = std::max(total, (ranks - rank) * costs.stages[rank].memory);
    }
  }
  return total;
}

Schedule choose(int ranks, int microbatches, const Costs& costs, std::optional<double> memory,
                Objective objective) {
  check_sizes("choose", ranks, std::ssize(costs.stages), microbatches);
  check_costs("choose", costs);
  const Problem problem{ranks, microbatches, costs, memory.value_or(default_memory(ranks, costs)),
                        objective};
  check_memory("choose", problem);
  return to_schedule(solve(problem, kQuickEffort));
}

Schedule search(int ranks, int microbatches, const SearchOptions& options) {
  const int fewest = options.stages_per_rank.value_or(1);
  check_even_sizes("search", ranks, fewest, microbatches);
  check_costs("search", {.stages = {options.share}, .latency = options.latency});
  check_memory("search", even_problem(ranks, microbatches, options, fewest));
  const int most = options.stages_per_rank.value_or(
      std::min(kMostSearchedStagesPerRank, most_stages_per_rank(ranks, microbatches)));
  std::vector<std::pair<double, int>> bounds;
  for (int count = fewest; count <= most; ++count) {
    bounds.emplace_back(least_length(even_problem(ranks, microbatches, options, count)), count);
  }
  std::ranges::sort(bounds);
  Entry best;
  for (const auto& [least, count] : bounds) {
    const auto wins = [&, stages = ranks * count](const Score& score) {
      const bool fewer = std::cmp_less(stages, best.draft.placement.size());
      return fewer ? !best.draft.score.beats(score) : score.beats(best.draft.score);
    };
    if (wins({.length = least})) {
      Entry entry = solve(even_problem(ranks, microbatches, options, count), kFullEffort,
                          best.draft.score.length);
      if (wins(entry.draft.score)) {
        best = std::move(entry);
      }
    }
  }
  return to_schedule(std::move(best));
}

}  // namespace headrace::schedule
