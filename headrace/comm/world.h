// One rank's end of all the ranks that started together: their backends, and their watchdog.
#pragma once

#include <c10/util/FunctionRef.h>
#include <unistd.h>

#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "headrace/comm/watchdog.h"

namespace headrace::comm {

/// Ranks are numbered as its backends number them.
class World {
 public:
  struct Setup {
    int rank = 0;
    std::vector<int> names;  // each rank's number in errors
    bool share_a_process = false;
    /// For the tensors on its kind of device. Null for a rank alone.
    BackendPointer data;
    /// For all else. By default `data`.
    BackendPointer host;
    /// Whether to drive `data` as if it were ordered.
    bool is_ordered = false;
    /// If set, a backend like that one over some of the ranks, or null. Only they call it.
    std::function<BackendPointer(const Backend&, const std::vector<int>&)> make_subgroup;
  };

  /// What some ranks, in one order, have made for themselves. Each is made on its first use.
  struct Subgroup {
    std::vector<int> ranks;
    int first_tag = 0;
    std::optional<BackendPointer> shared_memory;     // null unless they all can use it
    std::map<const Backend*, BackendPointer> split;  // by the world's. Null if there can be none.
    int64_t record_bytes = 0;                        // that `exchange` gathers first
  };

  explicit World(Setup setup);

  [[nodiscard]] const Setup& setup() const { return setup_; }
  [[nodiscard]] Watchdog& watchdog() { return watchdog_; }
  /// Throws if the world is broken or has been left, or this is a forked process.
  void check() const;

  Subgroup& subgroup(const std::vector<int>& ranks);
  /// It is aborted, or shut down, with the world.
  void adopt(const BackendPointer& backend);

  /// Ranks on whose transfers the accelerator's streams may be waiting.
  void note_unsynchronized(std::span<const int> ranks);
  std::vector<int> take_unsynchronized();
  /// Throws if one of those transfers has failed.
  void check_streams();

  /// Tells the others that this rank has ended, with that error if any. They fail only if they wait
  /// for more.
  void leave(const std::exception_ptr& error = nullptr);

 private:
  [[nodiscard]] std::vector<BackendPointer> backends();

  Setup setup_;
  pid_t process_ = getpid();
  std::atomic<bool> has_left_ = false;
  std::mutex mutex_;
  std::map<std::vector<int>, Subgroup> subgroups_;
  std::vector<BackendPointer> adopted_;
  std::set<int> unsynchronized_;
  Watchdog watchdog_;  // last, since its threads use the rest
};

/// All its ranks, with the default timeout.
Group whole_group(std::shared_ptr<World> world);

/// This rank and no other.
Group lone_group();

/// As the first of so many ranks, of which the others do not exist. It is for planning, and must
/// not communicate.
Group absent_group(int ranks);

/// 0, 1, ...
std::vector<int> first_ranks(int count);

/// The world of processes that was joined under `key`, or else a new one, which this process leaves
/// when it exits. It outlives its groups, since peers may hold theirs for longer. A later call
/// leaves it if it has no group and `may_return` says that nobody will ask for it again.
std::shared_ptr<World> join_world(const void* key, std::function<bool()> may_return,
                                  c10::function_ref<World::Setup()> setup);

/// With the error that ends this process, if any.
void leave_worlds(const std::exception_ptr& error = nullptr);

/// Whether one that it has left was broken, so that some peer may never answer again.
bool has_left_a_broken_world();

}  // namespace headrace::comm
