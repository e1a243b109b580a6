// The generators, the simulator and the search against published bubble rates.
#include <cmath>

#include "headrace/schedule/accounting.h"
#include "headrace/schedule/choose.h"
#include "headrace/schedule/generate.h"
#include "tests/schedule/support.h"
#include "tests/schedule/zero_bubble_table.h"

namespace headrace::schedule {
namespace {

Timeline time_as_published(const Schedule& schedule, const PublishedSetting& setting) {
  return simulate(schedule,
                  even_costs(setting.ranks, schedule.stages(), setting.share, setting.latency));
}

double to_four_places(double bubble) { return std::round(bubble * 1e4) / 1e4; }

std::string title_of(const PublishedSetting& setting) {
  return concat("table ", setting.table, ", ", setting.model, ", M = ", setting.microbatches);
}

TEST(ZeroBubble, NamedSchedulesReproduceThePaper) {
  for (const PublishedSetting& setting : kPublishedSettings) {
    const auto bubble = [&](std::string_view name, Objective objective) {
      const Schedule schedule = make_schedule(name, setting.ranks, setting.microbatches);
      return to_four_places(time_as_published(schedule, setting).bubble(objective));
    };
    const std::array ours{bubble("1f1b", Objective::step), bubble("zb-h1", Objective::step),
                          bubble("zb-h2", Objective::span)};
    EXPECT_EQ(ours, setting.named) << title_of(setting);
  }
}

TEST(ZeroBubble, TheSearchBeatsThePapersInTheSameMemory) {
  for (const PublishedSetting& setting : kPublishedSettings) {
    double memory = 0;
    for (const double published : setting.searched) {
      memory += setting.ranks;
      SCOPED_TRACE(concat(title_of(setting), ", memory ", memory));
      const Schedule found = search(setting.ranks, setting.microbatches,
                                    {setting.share, setting.latency, memory, Objective::span});
      const Timeline timeline = time_as_published(found, setting);
      EXPECT_PRED2(within, timeline.peak_memory, memory);
      EXPECT_LT(to_four_places(timeline.bubble(Objective::span)), published);
    }
  }
}

}  // namespace
}  // namespace headrace::schedule
