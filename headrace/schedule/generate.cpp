// The table of named schedules. A family is a building block with its parameters.
#include "headrace/schedule/generate.h"

#include <algorithm>
#include <array>
#include <string>
#include <variant>

#include "headrace/base/error.h"
#include "headrace/schedule/families.h"
#include "headrace/schedule/sizes.h"

namespace headrace {
namespace schedule {
namespace {

struct Family {
  std::string_view name;
  std::variant<Loop, Vee> block;
  int stages_per_rank = 1;
  /// Whether `stages_per_rank` is only a default.
  bool adjustable = false;

  [[nodiscard]] bool allows(int count) const {
    return adjustable ? count >= 1 : count == stages_per_rank;
  }
};

constexpr std::array kFamilies{
    Family{"gpipe", Loop{.rounds = Rounds::single}},
    Family{"1f1b", Loop{.lead = 1}},
    Family{"interleaved", Loop{.lead = 2}, 2, true},
    Family{"looped-bfs", Loop{.rounds = Rounds::single}, 2, true},
    Family{"zb-h1", Loop{.lead = 1, .lag = 1}},
    Family{"zb-h2", Loop{.lead = 2, .lag = 2}},
    Family{"interleaved-zb", Loop{.lead = 1, .lag = 1}, 2, true},
    Family{"zb-v", Vee{.down = 4, .up = 2, .turns = Turns{3, 1, 3}, .cool_down = CoolDown::late},
           2},
    Family{"v-half", Vee{.down = 2, .up = 1}, 2},
    Family{"v-min", Vee{.down = 1, .up = 1}, 2},
    Family{"dualpipe-v", Vee{.down = 4, .up = 2, .turns = Turns{3, 4, 3}, .paired = true}, 2},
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

void check_allowed(const Family& family, int count) {
  if (family.allows(count)) {
    return;
  }
  std::vector<std::string_view> others = names();
  std::erase_if(others, [&](auto name) { return !allows_stages_per_rank(name, count); });
  fail<ArgumentError>("make_schedule: ", family.name, " has ",
                      counted(family.stages_per_rank, "stage"), " per rank, not ", count,
                      ". Leave the number out, or choose from ", join(others), ".");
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

bool allows_stages_per_rank(std::string_view name, int count) {
  return find_family("allows_stages_per_rank", name).allows(count);
}

Rows named_rows(std::string_view name, int ranks, int microbatches,
                std::optional<int> stages_per_rank) {
  const Family& family = find_family("make_schedule", name);
  const int count = stages_per_rank.value_or(family.stages_per_rank);
  check_even_sizes("make_schedule", ranks, count, microbatches);
  check_allowed(family, count);
  if (const auto* loop = std::get_if<Loop>(&family.block)) {
    return looped_rows(*loop, ranks, count, microbatches);
  }
  return vee_rows(std::get<Vee>(family.block), ranks, microbatches);
}

}  // namespace schedule

Schedule make_schedule(std::string_view name, int ranks, int microbatches,
                       std::optional<int> stages_per_rank) {
  return Schedule(schedule::named_rows(name, ranks, microbatches, stages_per_rank),
                  std::string(name));
}

}  // namespace headrace
