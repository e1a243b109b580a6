#include "headrace/comm/world.h"

#include <pthread.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <numeric>
#include <thread>
#include <utility>

#include "headrace/comm/communicator.h"
#include "headrace/dispatch/random.h"

namespace headrace::comm {
namespace {

World::Setup completed(World::Setup setup) {
  if (!setup.host) setup.host = setup.data;
  setup.is_ordered |= setup.data && setup.data->is_ordered();
  return setup;
}

BackendPointer channel_of(const World::Setup& setup) {
  return setup.is_ordered && setup.host == setup.data ? nullptr : setup.host;
}

struct Membership {
  const void* key = nullptr;
  std::function<bool()> may_return;
  std::shared_ptr<World> world;
  pid_t process = getpid();  // a forked child has none of its threads or connections
};

struct Memberships {
  std::mutex mutex;
  std::list<Membership> current;
  std::atomic<bool> was_broken = false;
};

// Never destroyed, since a backend's threads may run until the process is gone.
Memberships& memberships() {
  static auto* const instance = std::make_unique<Memberships>().release();
  return *instance;
}

// Side by side, since peers may leave in another order. And on new threads, since at exit this
// one's thread-local state is gone.
void leave_each(const std::vector<std::shared_ptr<World>>& worlds,
                const std::exception_ptr& error) {
  std::vector<std::jthread> threads;
  threads.reserve(worlds.size());
  for (const auto& world : worlds) {
    threads.emplace_back([&] {
      if (world->watchdog().has_failed()) memberships().was_broken = true;
      world->leave(error);
    });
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

World::World(Setup setup)
    : setup_(completed(std::move(setup))),
      watchdog_(setup_.rank, setup_.names, channel_of(setup_), [this] {
        for (const BackendPointer& backend : backends()) backend->abort();
      }) {}

namespace {

// Each send, receive and wait asks, and `getpid` is a system call.
pid_t cached_process() {
  static std::atomic<pid_t> process = [] {
    pthread_atfork(nullptr, nullptr, [] { process = getpid(); });
    return getpid();
  }();
  return process;
}

}  // namespace

// A child would share its parent's shared memory, and each would get messages meant for the other.
void World::check() const {
  const int name = setup_.names[setup_.rank];
  if (!setup_.share_a_process && cached_process() != process_) {
    fail("This process was forked from rank ", name,
         ", and cannot use that rank's group. Make the ", "call in the rank's own process.");
  }
  watchdog_.check();
  if (!has_left_) return;
  fail("Rank ", name, " has left its group, which can no longer be used. A group of `spawn` lasts ",
       "only until its function returns.");
}

World::Subgroup& World::subgroup(const std::vector<int>& ranks) {
  const std::scoped_lock lock(mutex_);
  const auto [entry, is_new] = subgroups_.try_emplace(ranks);
  if (is_new) {
    constexpr uint64_t kBlocks = (kTags / Communicator::kTagsEach) - 1;
    const uint64_t hash =
        std::accumulate(ranks.begin(), ranks.end(), uint64_t{}, dispatch::mix_seed);
    entry->second.ranks = ranks;
    entry->second.first_tag =
        kFirstTag + (static_cast<int>(1 + (hash % kBlocks)) * Communicator::kTagsEach);
  }
  return entry->second;
}

void World::adopt(const BackendPointer& backend) {
  const std::scoped_lock lock(mutex_);
  if (backend) adopted_.push_back(backend);
}

std::vector<BackendPointer> World::backends() {
  const std::scoped_lock lock(mutex_);
  std::vector<BackendPointer> all = adopted_;
  if (setup_.data) all.push_back(setup_.data);
  if (setup_.host != setup_.data) all.push_back(setup_.host);
  return all;
}

void World::note_unsynchronized(std::span<const int> ranks) {
  const std::scoped_lock lock(mutex_);
  unsynchronized_.insert(ranks.begin(), ranks.end());
}

std::vector<int> World::take_unsynchronized() {
  const std::scoped_lock lock(mutex_);
  const std::set<int> ranks = std::exchange(unsynchronized_, {});
  return {ranks.begin(), ranks.end()};
}

void World::check_streams() {
  for (const BackendPointer& backend : backends()) backend->check_streams();
}

void World::leave(const std::exception_ptr& error) {
  if (has_left_.exchange(true)) return;
  watchdog_.leave(setup_.share_a_process ? std::nullopt
                                         : std::optional(watchdog_.last_words(error)));
  for (const BackendPointer& backend : backends()) backend->shut_down();
}

Group whole_group(std::shared_ptr<World> world) {
  const std::vector<int> all = first_ranks(static_cast<int>(world->setup().names.size()));
  return Group(std::make_shared<Communicator>(std::move(world), all, kDefaultTimeout));
}

Group lone_group() { return absent_group(1); }

Group absent_group(int ranks) {
  return whole_group(
      std::make_shared<World>(World::Setup{.names = first_ranks(ranks), .share_a_process = true}));
}

std::vector<int> first_ranks(int count) {
  std::vector<int> ranks(count);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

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
