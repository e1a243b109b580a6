// The table of named schedules. A family is a placement and a rule for the order.
#include "headrace/schedule/generate.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <string>

#include "headrace/base/error.h"
#include "headrace/schedule/greedy.h"
#include "headrace/schedule/pattern.h"
#include "headrace/schedule/placement.h"
#include "headrace/schedule/sizes.h"

namespace headrace {
namespace schedule {
namespace {

constexpr Sweep kForwardSweep{.pass = Pass::forward, .start = 0, .stride = 1};

/// Leaves the last stage `delay` ticks after the forward sweep reaches it.
Sweep returning_sweep(Pass pass, const Placement& placement, int delay) {
  const int last = static_cast<int>(placement.size()) - 1;
  return {.pass = pass, .start = (2 * last) + delay, .stride = -1};
}

Rows gpipe_rows(const Placement& placement, int microbatches) {
  const Sweep backward = returning_sweep(Pass::backward, placement, microbatches);
  return repeat({.sweeps = {kForwardSweep, backward}, .period = 1}, placement, microbatches);
}

Rows one_f_one_b_rows(const Placement& placement, int microbatches) {
  const Sweep backward = returning_sweep(Pass::backward, placement, 1);
  return repeat({.sweeps = {kForwardSweep, backward}, .period = 2}, placement, microbatches);
}

/// 1F1B, but the W's set out only when I has reached the first stage, and so fill the cool-down.
Rows zb_h1_rows(const Placement& placement, int microbatches) {
  const Sweep input = returning_sweep(Pass::input_gradient, placement, 1);
  const Sweep weight{.pass = Pass::weight_gradient, .start = input.start, .stride = 1};
  return repeat({.sweeps = {kForwardSweep, input, weight}, .period = 2}, placement, microbatches);
}

/// Planned as if W freed everything, so that it is within 1F1B's memory whatever I frees.
Rows zb_v_rows(const Placement& placement, int microbatches) {
  const int ranks = std::ranges::max(placement) + 1;
  const Costs costs = even_costs(ranks, static_cast<int>(placement.size()), {.kept_for_w = 1});
  return greedy_rows(placement, microbatches, costs, ranks, Fallback::weight_gradient);
}

struct Family {
  std::string_view name;
  int stages_per_rank;
  Placement (*place)(int ranks, int stages);
  Rows (*order)(const Placement& placement, int microbatches);
};

constexpr std::array kFamilies{
    Family{.name = "gpipe", .stages_per_rank = 1, .place = looped_placement, .order = gpipe_rows},
    Family{
        .name = "1f1b",
        .stages_per_rank = 1,
        .place = looped_placement,
        .order = one_f_one_b_rows,
    },
    Family{.name = "zb-h1", .stages_per_rank = 1, .place = looped_placement, .order = zb_h1_rows},
    Family{.name = "zb-v", .stages_per_rank = 2, .place = zigzag_placement, .order = zb_v_rows},
};

const Family& find_family(std::string_view call, std::string_view name) {
  for (const Family& family : kFamilies) {
    if (family.name == name) {
      return family;
    }
  }
  if (name == "auto") {
    fail<ArgumentError>(call, ": \"auto\" depends on a model's costs. Pass it to Pipeline, call ",
                        "schedule::choose, or name one of ", join(names()), ".");
  }
  fail<ArgumentError>(call, ": unknown schedule \"", name, "\". Choose from ", join(names()),
                      ", or \"auto\".");
}

}  // namespace

std::vector<std::string_view> names() {
  std::vector<std::string_view> result(kFamilies.size());
  std::ranges::transform(kFamilies, result.begin(), &Family::name);
  return result;
}

int stages_per_rank(std::string_view name) {
  return find_family("stages_per_rank", name).stages_per_rank;
}

}  // namespace schedule

Schedule make_schedule(std::string_view name, int ranks, int microbatches) {
  const auto& family = schedule::find_family("make_schedule", name);
  const std::int64_t stages = std::int64_t{ranks} * family.stages_per_rank;
  schedule::check_sizes("make_schedule", ranks, stages, microbatches);
  return Schedule(family.order(family.place(ranks, static_cast<int>(stages)), microbatches),
                  std::string(name));
}

}  // namespace headrace
