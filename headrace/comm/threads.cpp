#include "headrace/comm/threads.h"

#include <ATen/Parallel.h>
#include <sched.h>

#include <algorithm>
#include <map>
#include <tuple>
#include <utility>

#include "headrace/base/error.h"
#include "headrace/base/interrupt.h"

namespace headrace::comm {
namespace {

// Left alone, Linux often wakes two ranks on one core and keeps them there for a whole short step.
void keep_to_own_cores(int rank, int ranks) {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) != 0 || CPU_COUNT(&cores) < ranks) return;
  const int count = CPU_COUNT(&cores);
  for (int core = 0, seen = 0; core < CPU_SETSIZE; ++core) {
    if (!CPU_ISSET(core, &cores)) continue;
    if (seen++ * ranks / count != rank) CPU_CLR(core, &cores);
  }
  sched_setaffinity(0, sizeof cores, &cores);
}

}  // namespace

class ThreadGroup::Endpoint final : public Transport {
 public:
  Endpoint(ThreadGroup& group, int rank) : group_(group), rank_(rank) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int ranks() const override { return static_cast<int>(group_.endpoints_.size()); }

  void send(int peer, Tag tag, Message message) override {
    Endpoint& receiver = *group_.endpoints_.at(peer);
    {
      const std::scoped_lock lock(receiver.mutex_);
      receiver.inbox_.emplace(std::pair(rank_, tag), std::move(message));
    }
    receiver.arrived_.notify();
  }

  Message receive(int peer, Tag tag) override {
    const std::pair key(peer, tag);
    Message message;
    const auto take = [&] {
      const std::scoped_lock lock(mutex_);
      const auto first = inbox_.lower_bound(key);
      if (first == inbox_.end() || first->first != key) return false;
      message = std::move(inbox_.extract(first).mapped());
      return true;
    };
    arrived_.wait_until(take);
    return message;
  }

 private:
  ThreadGroup& group_;
  int rank_;
  std::mutex mutex_;
  std::multimap<std::pair<int, Tag>, Message> inbox_;
  EventCount arrived_;
};

ThreadGroup::ThreadGroup(int ranks) : errors_(ranks) {
  for (int rank = 0; rank < ranks; ++rank) {
    endpoints_.push_back(std::make_unique<Endpoint>(*this, rank));
  }
  try {
    for (int rank = 0; rank < ranks; ++rank) threads_.emplace_back(&ThreadGroup::serve, this, rank);
  } catch (...) {
    stop();
    throw;
  }
}

ThreadGroup::~ThreadGroup() {
  if (getpid() == process_) {
    stop();
    return;
  }
  // A forked child has the handles and not the threads, so it can neither join nor destroy them.
  std::ignore = std::make_unique<std::vector<std::thread>>(std::move(threads_)).release();
}

bool ThreadGroup::has_this_thread() const {
  return std::ranges::count(threads_, std::this_thread::get_id(), &std::thread::get_id) > 0;
}

void ThreadGroup::stop() {
  job_ = nullptr;
  ++round_;
  started_.notify();
  for (std::thread& thread : threads_) thread.join();
}

void ThreadGroup::serve(int rank) {
  keep_to_own_cores(rank, static_cast<int>(endpoints_.size()));
  for (uint64_t done = 0;; ++done) {
    started_.wait_until([&] { return round_ > done; });
    if (job_ == nullptr) return;
    try {
      (*job_)(*endpoints_[rank]);
    } catch (...) {
      errors_[rank] = std::current_exception();
    }
    std::unique_lock lock(finishing_);
    const bool is_last = --running_ == 0;
    lock.unlock();
    if (is_last) finished_.notify_one();
  }
}

void ThreadGroup::run_on_all(const Job& job, const std::function<void()>& meanwhile) {
  std::ranges::fill(errors_, nullptr);
  job_ = &job;
  running_ = static_cast<int>(threads_.size());
  ++round_;
  started_.notify();
  const auto has_finished = [this] {
    std::unique_lock lock(finishing_);
    return finished_.wait_for(lock, kInterruptPeriod, [this] { return running_ == 0; });
  };
  while (!has_finished()) {
    if (meanwhile) meanwhile();
  }
  for (const std::exception_ptr& error : errors_) {
    if (error) std::rethrow_exception(error);
  }
}

// The count is each thread's own, but setting it also sets the default for new threads.
void ThreadGroup::share_intra_op_threads() {
  const int total = at::get_num_threads();
  if (total == shared_threads_) return;
  std::mutex setting;
  run_on_all([&](Transport& self) {
    const std::scoped_lock lock(setting);
    // LibTorch and this library each apply the default on a thread's first use, so get that over.
    at::get_num_threads();
    at::internal::lazy_init_num_threads();
    at::set_num_threads(std::max(1, (total + self.ranks() - 1 - self.rank()) / self.ranks()));
  });
  at::set_num_threads(total);
  shared_threads_ = total;
}

void ThreadGroup::run(const Job& job, const std::function<void()>& meanwhile) {
  if (getpid() != process_) {
    fail(
        "Pipeline: its ranks are threads of the process that this one was forked from. Make a new ",
        "pipeline here, or start the process with \"spawn\".");
  }
  share_intra_op_threads();
  run_on_all(job, meanwhile);
}

}  // namespace headrace::comm
