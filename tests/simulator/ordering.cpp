#include "tests/simulator/ordering.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "headrace/base/text.h"
#include "tests/simulator/simulator.h"

namespace headrace::simulator {
namespace {

struct World {
  std::mutex mutex;
  std::unordered_map<c10::Stream, Clock> streams;
  Clock finished;
  Defects defects;
  Report report;

  // Whether work issued to `later` from now on follows that operation of `stream`.
  bool follows(c10::Stream later, c10::Stream stream, uint64_t tick) {
    return std::max(streams[later][stream], finished[stream]) >= tick;
  }
};

World& world() {
  static auto* const world = new World();  // tensors may be freed after main
  return *world;
}

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, tick] : other) into[stream] = std::max(into[stream], tick);
}

}  // namespace

void set_defects(Defects defects) {
  const std::scoped_lock lock(world().mutex);
  world().defects = defects;
}

Report take_report() {
  const std::scoped_lock lock(world().mutex);
  return std::exchange(world().report, {});
}

Clock clock_of(c10::Stream stream) {
  const std::scoped_lock lock(world().mutex);
  return world().streams[stream];
}

void wait(c10::Stream stream, const Clock& event) {
  const std::scoped_lock lock(world().mutex);
  if (!world().defects.ignores_waits) merge(world().streams[stream], event);
}

void finish(const Clock& event) {
  const std::scoped_lock lock(world().mutex);
  merge(world().finished, event);
}

bool is_finished(const Clock& event) {
  const std::scoped_lock lock(world().mutex);
  return std::ranges::all_of(
      event, [](const auto& entry) { return world().finished[entry.first] >= entry.second; });
}

void note_allocation(const Block& block) {
  const std::scoped_lock lock(world().mutex);
  TORCH_CHECK(!world().defects.has_memory_only_for_default_streams || block.home.id() == 0,
              "out of memory on ", block.home.device());
}

void note_use(Block& block, c10::Stream stream, Use use, std::string_view op) {
  const std::scoped_lock lock(world().mutex);
  const auto check = [&](const Clock& earlier, std::string_view kind) {
    for (const auto& [other, tick] : earlier) {
      if (world().follows(stream, other, tick)) continue;
      world().report.hazards.push_back(concat(op, use == Use::read ? " reads" : " writes", " on ",
                                              stream, " without waiting for a ", kind, " on ",
                                              other));
    }
  };
  check(block.write, "write");
  const uint64_t now = ++world().streams[stream][stream];
  if (use == Use::read) {
    block.reads[stream] = now;
    return;
  }
  check(std::exchange(block.reads, {}), "read");
  block.write = {{stream, now}};
}

void note_record(Block& block, c10::Stream stream) {
  const std::scoped_lock lock(world().mutex);
  if (!world().defects.ignores_records) block.recorded.insert(stream);
}

void note_free(const Block& block) {
  const std::scoped_lock lock(world().mutex);
  Clock uses = block.reads;
  merge(uses, block.write);
  for (const auto& [stream, tick] : uses) {
    if (block.recorded.contains(stream) || world().follows(block.home, stream, tick)) continue;
    world().report.hazards.push_back(
        concat("a block of ", block.home, " is freed while ", stream, " may still use it"));
  }
}

void note_side_copy() {
  const std::scoped_lock lock(world().mutex);
  ++world().report.side_copies;
}

}  // namespace headrace::simulator
