#include "headrace/plan/plan.h"

#include <algorithm>
#include <cmath>
#include <iomanip>
#include <ostream>

#include "headrace/base/text.h"

namespace headrace {
namespace {

std::string percent(double share) { return concat(std::lround(100 * share), '%'); }

std::string abridged(const std::vector<std::string>& names) {
  if (names.size() <= 2) return names.empty() ? "none" : join(names);
  return concat(names.front(), " ... ", names.back(), " (", names.size(), ')');
}

// With no width if all stages are on the CPU.
int device_width(const Plan& plan) {
  if (std::ranges::all_of(plan.stages, &c10::Device::is_cpu, &StagePlan::device)) return 0;
  size_t longest = std::string_view("device").size();
  for (const StagePlan& stage : plan.stages) longest = std::max(longest, stage.device.str().size());
  return static_cast<int>(longest) + 2;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  const auto cell = [width = device_width(plan)](const std::string& text) {
    return width > 0 ? concat(std::setw(width), text) : "";
  };
  out << schedule.name() << ": " << counted(schedule.stages(), "stage") << " on "
      << counted(schedule.ranks(), "rank") << ", "
      << counted(schedule.microbatches(), "micro-batch") << ", estimated bubble "
      << percent(plan.bubble) << "\nstage  rank" << cell("device") << "  work  parameters\n";
  for (size_t i = 0; i < plan.stages.size(); ++i) {
    const StagePlan& stage = plan.stages[i];
    out << concat(std::setw(5), i, std::setw(6), stage.rank, cell(stage.device.str()), std::setw(6),
                  percent(stage.share), "  ", abridged(stage.parameters), '\n');
  }
  for (const std::string& barrier : plan.barriers) out << "barrier: " << barrier << '\n';
  return out;
}

}  // namespace headrace
