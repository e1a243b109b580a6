#include "headrace/comm/memberships.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <list>
#include <mutex>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/comm/lanes.h"

namespace headrace::comm {
namespace {

struct Membership {
  const void* key = nullptr;
  std::function<bool()> may_return;
  std::shared_ptr<World> world;
  pid_t process =
      getpid();  // a forked child has neither its threads nor a right to its connections
};

struct Memberships {
  std::mutex mutex;
  std::list<Membership> current;
  std::atomic<bool> was_broken = false;
};

// Never destroyed, since an engine's threads may run until the process is gone.
Memberships& memberships() {
  static auto* const instance = std::make_unique<Memberships>().release();
  return *instance;
}

// Side by side, since peers may leave in another order. And on new threads, since at exit this
// one's thread-local state is gone.
void leave_each(const std::vector<std::shared_ptr<World>>& worlds,
                const std::exception_ptr& error) {
  Lanes lanes;
  for (const auto& world : worlds) {
    lanes.start([world = world.get(), &error] {
      world->leave(error);
      if (world->is_broken()) memberships().was_broken = true;
    });
  }
  try {
    while (!lanes.join(kInterruptPeriod)) check_interrupt();
  } catch (...) {
    for (const auto& world : worlds) world->abandon(std::make_exception_ptr(Error("interrupted")));
    lanes.join(kDefaultTimeout);
    throw;
  }
}

void leave_forsaken_worlds() {
  std::vector<std::shared_ptr<World>> forsaken;
  std::unique_lock lock(memberships().mutex);
  memberships().current.remove_if([&](const Membership& each) {
    if (each.process != getpid() || each.world.use_count() > 1 || each.may_return()) return false;
    forsaken.push_back(each.world);
    return true;
  });
  lock.unlock();
  leave_each(forsaken, nullptr);
}

}  // namespace

std::shared_ptr<World> join_world(const void* key, std::function<bool()> may_return,
                                  c10::function_ref<World::Setup()> setup) {
  [[maybe_unused]] static const int registered = std::atexit([] { leave_worlds(); });
  leave_forsaken_worlds();
  const std::scoped_lock lock(memberships().mutex);
  std::list<Membership>& current = memberships().current;
  const auto found = std::ranges::find(current, key, &Membership::key);
  if (found != current.end()) return found->world;
  current.push_back({key, std::move(may_return), std::make_shared<World>(setup())});
  return current.back().world;
}

void leave_worlds(const std::exception_ptr& error) {
  std::vector<std::shared_ptr<World>> worlds;
  std::unique_lock lock(memberships().mutex);
  for (const Membership& each : memberships().current) {
    if (each.process == getpid()) worlds.push_back(each.world);
  }
  lock.unlock();
  leave_each(worlds, error);
}

bool has_left_a_broken_world() { return memberships().was_broken; }

}  // namespace headrace::comm
