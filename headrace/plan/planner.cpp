#include "headrace/plan/planner.h"

#include <exception>
#include <limits>
#include <numeric>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/simulate.h"
#include "headrace/schedule/sizes.h"

namespace headrace::plan {
namespace {

// More stages mean more messages and less fusion than the costs show.
constexpr double kWorthMoreStages = 0.97;
// Stages are never quite equal, and without this a V that fills 1F1B's memory would not fit in it.
constexpr double kMemorySlack = 1.03;

schedule::Costs with_recomputation(schedule::Costs costs, const Constraints& constraints) {
  if (!constraints.recomputes) return costs;
  for (schedule::StageCost& stage : costs.stages) stage.input_gradient += stage.forward;
  return costs;
}

Schedule schedule_for(const schedule::Costs& costs, const Constraints& constraints) {
  if (constraints.schedule) return *constraints.schedule;
  const bool has_slack = !constraints.memory && std::ssize(costs.stages) > constraints.ranks;
  return schedule::choose(constraints.ranks, constraints.microbatches, costs,
                          has_slack ? kMemorySlack * constraints.ranks : constraints.memory);
}

// Returns the estimated step time too.
std::pair<Plan, double> lay_out(Outline outline, const Constraints& constraints) {
  std::vector<size_t> cuts(outline.stages.size() - 1);
  std::iota(cuts.begin(), cuts.end(), 1);
  const schedule::Costs costs =
      schedule::Layers{.costs = with_recomputation(outline.costs, constraints)}.cut_at(
          cuts, constraints.ranks);
  Plan plan{.stages = std::move(outline.stages), .schedule = schedule_for(costs, constraints)};
  const schedule::Timeline timeline = schedule::simulate(plan.schedule, costs);
  plan.bubble = timeline.bubble();
  const double work = timeline.work * constraints.ranks / constraints.microbatches;
  for (int i = 0; i < std::ssize(plan.stages); ++i) {
    plan.stages[i].rank = plan.schedule.rank_of(i);
    plan.stages[i].share = work > 0 ? costs.stages[i].total_time() / work : 0;
  }
  return {std::move(plan), timeline.step};
}

// Balances the stages, finds a schedule for them, and fits the cuts to that.
std::vector<size_t> cuts_for(const schedule::Layers& layers, int stages,
                             const Constraints& constraints) {
  const std::vector<size_t> cuts = layers.balanced_cuts(stages);
  const schedule::Costs costs = layers.cut_at(cuts, constraints.ranks);
  const Schedule order = schedule_for(costs, constraints);
  const double memory = constraints.schedule ? std::numeric_limits<double>::infinity()
                                             : schedule::simulate(order, costs).peak_memory;
  return schedule::refine_cuts(layers, cuts, order, constraints.memory.value_or(memory));
}

std::string stages_wanted(const Constraints& constraints) {
  const std::string ranks = counted(constraints.ranks, "rank");
  if (!constraints.schedule)
    return concat("a pipeline of ", ranks, " needs at least ", constraints.ranks);
  return concat("the schedule \"", constraints.schedule->name(), "\" on ", ranks, " needs ",
                constraints.schedule->stages());
}

}  // namespace

Plan plan_given_cut(Outline outline, const Constraints& constraints) {
  const auto stages = static_cast<int>(outline.stages.size());
  if (constraints.schedule ? stages != constraints.schedule->stages()
                           : stages < constraints.ranks) {
    fail<ArgumentError>(
        "Pipeline: ", constraints.split.empty() ? "the pipe_split() markers give " : "split gives ",
        counted(stages, "stage"), ", but ", stages_wanted(constraints),
        ". Change the cuts or the ranks",
        constraints.schedule ? ", or use the schedule \"auto\"." : ".",
        constraints.origin_of_ranks);
  }
  return lay_out(std::move(outline), constraints).first;
}

ChosenCut choose_cut(const schedule::Layers& layers,
                     const std::function<Outline(const std::vector<size_t>& cuts)>& outline,
                     const LayerWords& words, const Constraints& constraints) {
  const auto count = static_cast<int>(layers.costs.stages.size());
  const int least = constraints.schedule ? constraints.schedule->stages() : constraints.ranks;
  if (least > count) {
    fail<ArgumentError>("Pipeline: the model can give at most ", counted(count, "stage"),
                        ", one per ", words.layer, ", but ", stages_wanted(constraints),
                        ". Use fewer ranks, or ", words.to_get_more, '.',
                        constraints.origin_of_ranks);
  }
  const bool is_free = !constraints.schedule && constraints.ranks > 1;
  const int most = is_free ? std::min(count, least * schedule::kMostSearchedStagesPerRank) : least;
  const schedule::Layers recomputed{.costs = with_recomputation(layers.costs, constraints),
                                    .cut_costs = layers.cut_costs};
  // A stage that saves little for its work, as a head does, leaves the others more than their
  // share.
  Constraints with_more_stages = constraints;
  if (most > least && !constraints.memory) {
    const schedule::Costs costs = recomputed.cut_at(recomputed.balanced_cuts(least), least);
    with_more_stages.memory = kMemorySlack * schedule::default_memory(least, costs);
  }
  std::optional<ChosenCut> best;
  double shortest = 0;
  std::exception_ptr too_little_memory;
  for (int stages = least; stages <= most; stages += least) {
    try {
      const Constraints& own = stages > least ? with_more_stages : constraints;
      std::vector<size_t> cuts = cuts_for(recomputed, stages, own);
      auto [plan, step] = lay_out(outline(cuts), own);
      if (best && step > kWorthMoreStages * shortest) continue;
      best = {.cuts = std::move(cuts), .plan = std::move(plan)};
      shortest = step;
    } catch (const ArgumentError&) {
      if (!too_little_memory) too_little_memory = std::current_exception();
    }
  }
  if (!best) std::rethrow_exception(too_little_memory);
  return std::move(*best);
}

}  // namespace headrace::plan
