#include "headrace/pipeline/step_trace.h"

#include <utility>

#include "headrace/pipeline/runtime.h"
#include "headrace/schedule/trace.h"

namespace headrace::pipeline {
namespace {

std::string module_of(const std::string& parameter) {
  return parameter.substr(0, parameter.rfind('.'));
}

std::string label_of(const StagePlan& stage) {
  if (stage.parameters.empty()) return "no parameters";
  const std::string first = module_of(stage.parameters.front());
  const std::string last = module_of(stage.parameters.back());
  return first == last ? first : first + " ... " + last;
}

}  // namespace

void StepTrace::write(const std::filesystem::path& path, const Plan& plan) const {
  std::vector<std::vector<Action>> rows = repeated(plan.schedule, microbatches).rows();
  schedule::TraceOptions options{.unit = schedule::TimeUnit::seconds};
  for (const StagePlan& stage : plan.stages) options.stage_labels.push_back(label_of(stage));
  schedule::write_trace(path, Schedule(std::move(rows), plan.schedule.name()), timeline, options);
}

}  // namespace headrace::pipeline
