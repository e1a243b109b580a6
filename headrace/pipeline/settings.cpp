#include "headrace/pipeline/settings.h"

#include <algorithm>
#include <string_view>

#include "headrace/base/error.h"
#include "headrace/schedule/generate.h"

namespace headrace::pipeline {
namespace {

constexpr int kMostThreadRanks = 1024;
constexpr int kMostMicrobatches = 65'536;

size_t index_of(std::string_view option, const std::string& value,
                const std::vector<std::string_view>& choices) {
  const auto found = std::ranges::find(choices, value);
  if (found == choices.end()) {
    fail<ArgumentError>("Pipeline: unknown ", option, " \"", value, "\". Choose from ",
                        join(choices), '.');
  }
  return found - choices.begin();
}

int count_of(std::string_view option, std::optional<int> given, std::optional<int> scheduled,
             int otherwise, int most) {
  const int count = given.value_or(scheduled.value_or(otherwise));
  if (count < 1 || count > most) {
    fail<ArgumentError>("Pipeline: ", option, " is ", count, " but must be from 1 to ", most, '.');
  }
  if (scheduled && count != *scheduled) {
    fail<ArgumentError>("Pipeline: ", option, " is ", count, " but the schedule has ", *scheduled,
                        ". Leave ", option, " out.");
  }
  return count;
}

}  // namespace

Settings::Settings(const PipelineOptions& options)
    : split(options.split),
      memory(options.memory),
      compile(options.compile),
      checkpoint(static_cast<Checkpoint>(
          index_of("checkpoint", options.checkpoint, {"never", "except_last", "always"}))),
      reduction(static_cast<Reduction>(index_of("reduction", options.reduction, {"mean", "sum"}))),
      deferred_batch_norm(options.deferred_batch_norm) {
  if (const auto* given = std::get_if<Schedule>(&options.schedule)) schedule = *given;
  ranks = count_of("ranks", options.ranks,
                   schedule ? std::optional(schedule->ranks()) : std::nullopt, 2, kMostThreadRanks);
  microbatches = count_of("microbatches", options.microbatches,
                          schedule ? std::optional(schedule->microbatches()) : std::nullopt,
                          4 * ranks, kMostMicrobatches);
  if (const auto* name = std::get_if<std::string>(&options.schedule); name && *name != "auto") {
    std::vector<std::string_view> names = schedule::names();
    names.emplace_back("auto");
    index_of("schedule", *name, names);
    schedule = make_schedule(*name, ranks, microbatches);
  }
  if (memory && (schedule || !(*memory > 0))) {
    fail<ArgumentError>("Pipeline: memory is a positive limit for the schedule \"auto\". Leave it ",
                        "out, or use that schedule.");
  }
}

}  // namespace headrace::pipeline
