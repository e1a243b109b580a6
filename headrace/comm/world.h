// One rank's end of all the ranks that started together: its inbox, its waits and their failures.
#pragma once

#include <c10/util/FunctionRef.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "headrace/comm/line.h"
#include "headrace/comm/roll_call.h"

namespace headrace::comm {

/// `Peers` says what the methods promise. Ranks are numbered as the lines number them.
class World final : public Listener, public std::enable_shared_from_this<World> {
 public:
  struct Setup {
    int rank = 0;
    std::vector<int> names;  // each rank's number in errors
    bool share_a_process = false;
    /// Carries the messages. Null for a rank alone.
    std::unique_ptr<Line> line;
    /// Carries alarms and roll calls beside an ordered line. Without it there are none.
    std::unique_ptr<Line> side_line;
  };

  /// Opens the lines. If they have threads, it must `leave` before it is destroyed.
  explicit World(Setup setup);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int ranks() const { return static_cast<int>(names_.size()); }
  [[nodiscard]] int name_of(int rank) const { return names_.at(rank); }
  [[nodiscard]] bool share_a_process() const { return share_a_process_; }
  [[nodiscard]] bool is_ordered() const { return line_ && line_->is_ordered(); }
  [[nodiscard]] bool is_broken();

  void send(int peer, Tag tag, const Message& message);
  Message receive(int peer, Tag tag, Seconds timeout);
  void follow(std::vector<Transfer> order);
  void flush(Seconds timeout);
  void reclaim(int peer, Seconds timeout);

  void raise_alarm(uint64_t occasion);
  [[nodiscard]] bool is_alarmed(uint64_t occasion) const;
  [[nodiscard]] std::shared_ptr<void> keep_busy();
  void abandon(const std::exception_ptr& error);

  /// Tells the others that this rank has ended, with that error if any, sees its messages off and
  /// closes the lines. They fail only if they wait for more.
  void leave(const std::exception_ptr& error = nullptr);

  void on_frame(int peer, Frame frame) override;
  void on_loss(int peer, const std::string& reason) override;

 private:
  using Clock = std::chrono::steady_clock;
  using Lock = std::unique_lock<std::mutex>;
  class Wait;

  // Counts of messages.
  struct Traffic {
    uint64_t sent = 0;
    uint64_t on_their_way = 0;
    uint64_t lent = 0;  // those on their way that read the sender's tensors
    uint64_t requested = 0;
    uint64_t received = 0;
    uint64_t promised = 0;  // by its farewell
  };

  void check_process() const;
  void wait_until(int peer, Seconds timeout, c10::function_ref<bool()> holds);
  void wait_for_receipts(int peer, uint64_t Traffic::* count, Seconds timeout);
  std::shared_ptr<void> receipt_for(int peer, bool is_lent);
  void await_last_words(int peer);
  void note_alarm(uint64_t occasion);
  [[nodiscard]] Status status();
  void break_with(const std::exception_ptr& error);
  void tell_all(const Frame& frame);
  void say_farewell(const std::exception_ptr& error);
  [[nodiscard]] Line* control_line() const;

  int rank_;
  std::vector<int> names_;
  bool share_a_process_;
  pid_t process_ = getpid();

  std::mutex mutex_;
  std::unique_ptr<Bell> own_bell_ = std::make_unique<Bell>();
  Bell* changed_ = own_bell_.get();  // or the line's
  std::multimap<std::pair<int, Tag>, Frame> inbox_;
  std::vector<Traffic> traffic_;
  std::vector<Standing> standings_;
  std::vector<int> awaited_;
  std::vector<int> last_holdups_;  // of the line, at the last status
  int busy_ = 0;
  Clock::time_point last_active_ = Clock::now();
  Seconds last_timeout_ = kDefaultTimeout;
  std::exception_ptr failure_;
  bool is_broken_ = false;
  bool has_left_ = false;

  std::array<std::atomic<uint64_t>, 16> alarms_{};  // the latest occasions
  std::atomic<size_t> alarm_count_ = 0;

  // Last, since the receipts that they hold use the rest.
  std::unique_ptr<Line> line_;
  std::unique_ptr<Line> side_line_;
};

/// All its ranks, with the default timeout.
Group whole_group(std::shared_ptr<World> world);

/// This rank and no other.
Group lone_group();

/// 0, 1, ...
std::vector<int> first_ranks(int count);

}  // namespace headrace::comm
