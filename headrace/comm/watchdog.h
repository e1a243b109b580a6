// Ends a rank's waits when another has died or fallen silent, and finds which one that is.
//
// It costs a step nothing. Only a rank that has waited for an eighth of its timeout pings those
// that it waits for, and then those that they wait for. The first with a verdict tells all.
#pragma once

#include <c10/util/FunctionRef.h>

#include <array>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "headrace/comm/backend.h"
#include "headrace/comm/errors.h"

namespace headrace::comm {

class RecordReader;
class RecordWriter;

/// Any thread may use it. Ranks are numbered as `channel` numbers them.
class Watchdog {
 public:
  struct Awaited {
    std::span<const int> ranks;
    Seconds timeout;
  };

  /// `names` are the ranks' numbers in errors. With no `channel` it blames a rank that it waits
  /// for. `abort` is called once, soon after a failure.
  Watchdog(int rank, std::vector<int> names, BackendPointer channel, std::function<void()> abort);
  Watchdog(const Watchdog&) = delete;
  Watchdog& operator=(const Watchdog&) = delete;
  ~Watchdog();

  /// Throws the failure, if there has been one.
  void check() const;
  [[nodiscard]] bool has_failed() const { return has_failed_; }

  /// Heeds Ctrl-C. An error of the backend's becomes the failure of the rank that has caused it.
  void wait(const Awaited& awaited, Work& work);
  /// The same for a function that returns within `kInterruptPeriod`, with true in the end.
  void wait(const Awaited& awaited, c10::function_ref<bool()> has_ended);
  /// The same for an error that comes as an operation is issued.
  [[noreturn]] void blame(const Awaited& awaited, const std::exception_ptr& error);

  /// `Communicator` says what these promise.
  void raise_alarm(uint64_t occasion);
  [[nodiscard]] bool is_alarmed(uint64_t occasion) const;
  void count_busy(int change);
  void abandon(const std::exception_ptr& error);

  /// What ranks that still wait for this one should raise, once it has ended with `error`, if any.
  [[nodiscard]] RankError last_words(const std::exception_ptr& error) const;
  /// Tells them, unless they can find out otherwise, and stops.
  void leave(const std::optional<RankError>& last_words);

 private:
  using Lock = std::unique_lock<std::mutex>;
  enum class Kind : std::uint8_t { alarm, ping, status, verdict, farewell };

  struct Wait {
    Awaited awaited;
    Work* work = nullptr;
    Seconds began{};
  };
  struct Status {
    bool is_busy = false;
    Seconds silence{};  // since it last began or ended a wait
    std::vector<int> awaited;
  };
  struct Peer {
    std::optional<Seconds> pinged;  // and has not answered since
    std::optional<Seconds> answered;
    Status status;
    std::optional<RankError> farewell;
    Seconds left{};
    bool is_unreachable = false;
    std::list<WorkPointer> outbox;  // until it is known to have arrived
    uint64_t sent = 0;
    uint64_t received = 0;
  };

  void watch(const Wait& given, c10::function_ref<bool()> has_ended);
  void listen();
  void hear(RecordReader datagram);
  void tick();
  std::optional<RankError> judge(const Wait& wait);
  std::optional<RankError> find_lost(std::span<const int> ranks, Seconds since,
                                     const std::string& reason);
  void ping(int peer);
  void send(int peer, Kind kind, const std::function<void(RecordWriter&)>& write = {});
  void tell_all(Kind kind, const RankError& error);
  void note_alarm(uint64_t occasion);
  void fail_with(const std::exception_ptr& error);
  void see_off_datagrams();

  int rank_;
  std::vector<int> names_;
  BackendPointer channel_;
  std::function<void()> abort_;

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  Seconds now_{};  // it stands still while this process is stopped
  Seconds last_active_{};
  std::vector<Peer> peers_;
  std::vector<const Wait*> waits_;
  WorkPointer listening_;
  int busy_ = 0;
  std::exception_ptr failure_;
  std::optional<Seconds> abort_at_;
  std::atomic<bool> has_failed_ = false;
  bool is_stopping_ = false;

  std::array<std::atomic<uint64_t>, 16> alarms_{};  // the latest occasions
  std::atomic<size_t> alarm_count_ = 0;

  std::thread listener_;
  std::thread ticker_;
};

}  // namespace headrace::comm
