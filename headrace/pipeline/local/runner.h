// Runs one rank's row of a schedule over local stages.
#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>

#include "headrace/comm/group.h"
#include "headrace/pipeline/local/stage.h"
#include "headrace/schedule/schedule.h"

namespace headrace::pipeline {

class LocalRunner {
 public:
  /// It needs no communication. `replicas` are the ranks that hold this rank's stages in other
  /// pipelines, and `timeout` is as in `PipelineOptions`.
  LocalRunner(Schedule schedule, const Group& group, const std::optional<Group>& replicas,
              double timeout);
  LocalRunner(const LocalRunner&) = delete;
  LocalRunner& operator=(const LocalRunner&) = delete;
  ~LocalRunner();

  /// Every rank makes the same calls. The stages run on this thread, and so under all its modes.
  /// With `trains` the gradients are added to `.grad`, and otherwise grad mode is off. If anything
  /// throws, `describe` included, every rank throws and no `.grad` has changed.
  void run(const std::string& name, bool trains, const std::function<LocalBatch()>& describe);

 private:
  struct Team;
  class Call;
  std::unique_ptr<Team> team_;
};

}  // namespace headrace::pipeline
