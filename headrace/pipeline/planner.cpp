#include "headrace/pipeline/planner.h"

#include <exception>
#include <limits>
#include <numeric>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/simulate.h"
#include "headrace/schedule/sizes.h"

namespace headrace::pipeline {
namespace {

// More stages mean more messages and less fusion than the costs show.
constexpr double kWorthMoreStages = 0.97;
// Stages are never quite equal, and without this a V that fills 1F1B's memory would not fit in it.
constexpr double kMemorySlack = 1.03;

schedule::Costs with_recomputation(schedule::Costs costs, const Settings& settings) {
  if (settings.checkpoint == Checkpoint::never) return costs;
  for (schedule::StageCost& stage : costs.stages) stage.input_gradient += stage.forward;
  return costs;
}

Schedule schedule_for(const schedule::Costs& costs, const Settings& settings) {
  if (settings.schedule) return *settings.schedule;
  const bool has_slack = !settings.memory && std::ssize(costs.stages) > settings.ranks;
  return schedule::choose(settings.ranks, settings.microbatches, costs,
                          has_slack ? kMemorySlack * settings.ranks : settings.memory);
}

// Returns the estimated step time too.
std::pair<Plan, double> lay_out(Outline outline, const Settings& settings) {
  std::vector<size_t> cuts(outline.stages.size() - 1);
  std::iota(cuts.begin(), cuts.end(), 1);
  const schedule::Costs costs =
      schedule::Layers{.costs = with_recomputation(outline.costs, settings)}.cut_at(cuts,
                                                                                    settings.ranks);
  Plan plan{.stages = std::move(outline.stages), .schedule = schedule_for(costs, settings)};
  const schedule::Timeline timeline = schedule::simulate(plan.schedule, costs);
  plan.bubble = timeline.bubble();
  const double work = timeline.work * settings.ranks / settings.microbatches;
  for (int i = 0; i < std::ssize(plan.stages); ++i) {
    plan.stages[i].rank = plan.schedule.rank_of(i);
    plan.stages[i].share = work > 0 ? costs.stages[i].total_time() / work : 0;
  }
  return {std::move(plan), timeline.step};
}

// Balances the stages, finds a schedule for them, and fits the cuts to that.
std::vector<size_t> cuts_for(const schedule::Layers& layers, int stages, const Settings& settings) {
  const std::vector<size_t> cuts = layers.balanced_cuts(stages);
  const schedule::Costs costs = layers.cut_at(cuts, settings.ranks);
  const Schedule order = schedule_for(costs, settings);
  const double memory = settings.schedule ? std::numeric_limits<double>::infinity()
                                          : schedule::simulate(order, costs).peak_memory;
  return schedule::refine_cuts(layers, cuts, order, settings.memory.value_or(memory));
}

std::string stages_wanted(const Settings& settings) {
  const std::string ranks = counted(settings.ranks, "rank");
  if (!settings.schedule)
    return concat("a pipeline of ", ranks, " needs at least ", settings.ranks);
  return concat("the schedule \"", settings.schedule->name(), "\" on ", ranks, " needs ",
                settings.schedule->stages());
}

std::string origin_of_ranks(const Settings& settings) {
  if (!settings.takes_all_gpus) return {};
  return concat(" There is a rank for each of this machine's GPUs, ", join(settings.devices),
                ". To choose others, pass devices.");
}

}  // namespace

Plan plan_given_cut(Outline outline, const Settings& settings) {
  const auto stages = static_cast<int>(outline.stages.size());
  if (settings.schedule ? stages != settings.schedule->stages() : stages < settings.ranks) {
    fail<ArgumentError>(
        "Pipeline: ", settings.split.empty() ? "the pipe_split() markers give " : "split gives ",
        counted(stages, "stage"), ", but ", stages_wanted(settings),
        ". Change the cuts or the ranks",
        settings.schedule ? ", or use the schedule \"auto\"." : ".", origin_of_ranks(settings));
  }
  return lay_out(std::move(outline), settings).first;
}

ChosenCut choose_cut(const schedule::Layers& layers,
                     const std::function<Outline(const std::vector<size_t>& cuts)>& outline,
                     const LayerWords& words, const Settings& settings) {
  const auto count = static_cast<int>(layers.costs.stages.size());
  const int least = settings.schedule ? settings.schedule->stages() : settings.ranks;
  if (least > count) {
    fail<ArgumentError>("Pipeline: the model can give at most ", counted(count, "stage"),
                        ", one per ", words.layer, ", but ", stages_wanted(settings),
                        ". Use fewer ranks, or ", words.to_get_more, '.',
                        origin_of_ranks(settings));
  }
  const bool is_free = !settings.schedule && settings.ranks > 1;
  const int most = is_free ? std::min(count, least * schedule::kMostSearchedStagesPerRank) : least;
  const schedule::Layers recomputed{.costs = with_recomputation(layers.costs, settings),
                                    .cut_costs = layers.cut_costs};
  // A stage that saves little for its work, as a head does, leaves the others more than their
  // share.
  Settings with_more_stages = settings;
  if (most > least && !settings.memory) {
    const schedule::Costs costs = recomputed.cut_at(recomputed.balanced_cuts(least), least);
    with_more_stages.memory = kMemorySlack * schedule::default_memory(least, costs);
  }
  std::optional<ChosenCut> best;
  double shortest = 0;
  std::exception_ptr too_little_memory;
  for (int stages = least; stages <= most; stages += least) {
    try {
      const Settings& own = stages > least ? with_more_stages : settings;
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

}  // namespace headrace::pipeline
