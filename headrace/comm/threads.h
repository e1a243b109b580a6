// Ranks as threads of this process. Tensors pass between them without a copy.
#pragma once

#include <unistd.h>

#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

#include "headrace/comm/event_count.h"
#include "headrace/comm/transport.h"

namespace headrace::comm {

class ThreadGroup {
 public:
  using Job = std::function<void(Transport&)>;

  explicit ThreadGroup(int ranks);
  ThreadGroup(const ThreadGroup&) = delete;
  ThreadGroup& operator=(const ThreadGroup&) = delete;
  ~ThreadGroup();

  /// Runs `job` on every rank's thread and waits for all, then throws the first rank's exception.
  /// The caller's intra-op threads are shared out among them. One call at a time. While it waits,
  /// it calls `meanwhile`, which must not throw, every `kInterruptPeriod`.
  void run(const Job& job, const std::function<void()>& meanwhile = {});

  [[nodiscard]] bool has_this_thread() const;

 private:
  class Endpoint;

  void serve(int rank);
  void run_on_all(const Job& job, const std::function<void()>& meanwhile = {});
  void share_intra_op_threads();
  void stop();

  std::vector<std::unique_ptr<Endpoint>> endpoints_;
  std::vector<std::exception_ptr> errors_;
  std::vector<std::thread> threads_;
  const Job* job_ = nullptr;  // null tells the threads to end
  std::atomic<uint64_t> round_ = 0;
  int running_ = 0;
  EventCount started_;
  std::mutex finishing_;
  std::condition_variable finished_;
  int shared_threads_ = 0;
  pid_t process_ = getpid();
};

}  // namespace headrace::comm
