#include "headrace/pipeline/saving.h"

namespace headrace::pipeline {

void save(Engine& engine, checkpoint::Request request) {
  engine.with_team(request.caller, request.entries, [&](const checkpoint::Team& team) {
    checkpoint::save(request, engine.steps(), team);
  });
}

int64_t load(Engine& engine, checkpoint::Request request) {
  int64_t steps = 0;
  engine.with_team(request.caller, request.entries, [&](const checkpoint::Team& team) {
    steps = engine.load(request.caller, [&] { return checkpoint::load(request, team); });
  });
  return steps;
}

}  // namespace headrace::pipeline
