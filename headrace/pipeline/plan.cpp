#include "headrace/pipeline/plan.h"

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

}  // namespace

std::ostream& operator<<(std::ostream& out, const Plan& plan) {
  const Schedule& schedule = plan.schedule;
  out << schedule.name() << ": " << counted(schedule.stages(), "stage") << " on "
      << counted(schedule.ranks(), "rank") << ", "
      << counted(schedule.microbatches(), "micro-batch") << ", estimated bubble "
      << percent(plan.bubble) << "\nstage  rank  work  parameters\n";
  for (size_t i = 0; i < plan.stages.size(); ++i) {
    const StagePlan& stage = plan.stages[i];
    out << concat(std::setw(5), i, std::setw(6), stage.rank, std::setw(6), percent(stage.share),
                  "  ", abridged(stage.parameters), '\n');
  }
  return out;
}

}  // namespace headrace
