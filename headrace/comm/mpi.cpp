// The only source of libheadrace_mpi, so that libheadrace does not need MPI.
#include "headrace/comm/mpi.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>
#include <tuple>
#include <utility>

#include "headrace/comm/memberships.h"
#include "headrace/comm/wire.h"

namespace headrace {
namespace comm {
namespace {

using std::chrono::microseconds;

// MPI counts in int.
constexpr int64_t kLongestRequest = 1024 * 1024 * 1024;
// MPI's own waits never sleep. Ours poll for a moment, then nap for a share of the time since
// anything happened. A long transfer moves only while it is polled.
constexpr microseconds kPollingTime{300};
constexpr microseconds kShortestNap{50};
constexpr microseconds kLongestNap{2000};
constexpr int kIdleTimePerNap = 16;

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("MPI: ", text.data());
}

class MpiWire final : public Wire {
 public:
  explicit MpiWire(MPI_Comm communicator) {
    check_mpi(MPI_Comm_dup(communicator, &communicator_));
    check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
    poller_ = std::thread(&MpiWire::poll, this);
  }

  ~MpiWire() override { cut(); }

  std::shared_ptr<Pending> send(int peer, const at::Tensor& bytes) override {
    return post(&MPI_Isend, peer, std::make_shared<Posted>(mutex_, bytes, /*is_sent=*/true));
  }

  std::shared_ptr<Pending> receive(int peer, const at::Tensor& bytes) override {
    return post(&MPI_Irecv, peer, std::make_shared<Posted>(mutex_, bytes, /*is_sent=*/false));
  }

  // Freeing a communicator is collective, so it is left out unless the peers have hung up too.
  void cut() override {
    std::unique_lock lock(mutex_);
    if (std::exchange(is_cut_, true)) return;
    if (pending_.empty()) MPI_Comm_free(&communicator_);
    for (const auto& posted : pending_) posted->give_up(MPI_ERR_PENDING);
    pending_.clear();
    posted_.notify_one();
    lock.unlock();
    poller_.join();
  }

 private:
  using Clock = std::chrono::steady_clock;

  struct Posted final : Pending {
    Posted(std::mutex& wire_mutex, at::Tensor memory, bool is_sent)
        : mutex(wire_mutex), bytes(std::move(memory)), is_sent(is_sent) {}

    void wait() override {
      std::unique_lock lock(mutex);
      ended.wait(lock, [&] { return code.has_value(); });
      check_mpi(*code);
    }

    bool test() {
      for (MPI_Request& request : requests) {
        int is_done = 0;
        if (const int result = MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
            result != MPI_SUCCESS) {
          give_up(result);
          return true;
        }
        if (is_done == 0) return false;
      }
      end(MPI_SUCCESS);
      return true;
    }

    // A send may not be cancelled, and a receive may be past that, so the memory is kept for good.
    void give_up(int result) {
      for (MPI_Request& request : requests) {
        if (request == MPI_REQUEST_NULL) continue;
        if (!is_sent) MPI_Cancel(&request);
        MPI_Request_free(&request);
      }
      std::ignore = bytes.unsafeReleaseTensorImpl();
      end(result);
    }

    void end(int result) {
      code = result;
      ended.notify_all();
    }

    std::mutex& mutex;
    at::Tensor bytes;
    bool is_sent;
    std::vector<MPI_Request> requests;
    std::optional<int> code;
    std::condition_variable ended;
  };

  template <class Call>
  std::shared_ptr<Pending> post(Call call, int peer, const std::shared_ptr<Posted>& posted) {
    const at::Tensor& bytes = posted->bytes;
    char* data = const_cast<char*>(static_cast<const char*>(bytes.const_data_ptr()));
    const std::scoped_lock lock(mutex_);
    if (is_cut_) fail("the wire was cut");
    for (int64_t start = 0; start < bytes.numel(); start += kLongestRequest) {
      const auto count = static_cast<int>(std::min(kLongestRequest, bytes.numel() - start));
      MPI_Request request = MPI_REQUEST_NULL;
      const int result = call(data + start, count, MPI_BYTE, peer, 0, communicator_, &request);
      if (result != MPI_SUCCESS) posted->give_up(result);
      check_mpi(result);
      posted->requests.push_back(request);
    }
    if (!posted->test()) pending_.push_back(posted);
    last_event_ = Clock::now();
    posted_.notify_one();
    return posted;
  }

  void poll() {
    std::unique_lock lock(mutex_);
    while (!is_cut_) {
      if (std::erase_if(pending_, [](const auto& each) { return each->test(); }) > 0) {
        last_event_ = Clock::now();
      }
      const auto idle = std::chrono::duration_cast<microseconds>(Clock::now() - last_event_);
      if (idle < kPollingTime) {
        lock.unlock();
        std::this_thread::yield();
        lock.lock();
      } else {
        posted_.wait_for(lock, nap_after(idle));
      }
    }
  }

  [[nodiscard]] microseconds nap_after(microseconds idle) const {
    const auto is_long = [](const auto& each) { return each->bytes.numel() > 2 * kInlineBytes; };
    if (std::ranges::any_of(pending_, is_long)) return kShortestNap;
    return std::clamp(idle / kIdleTimePerNap, kShortestNap, kLongestNap);
  }

  MPI_Comm communicator_ = MPI_COMM_NULL;
  std::mutex mutex_;
  std::condition_variable posted_;
  std::vector<std::shared_ptr<Posted>> pending_;
  Clock::time_point last_event_;
  bool is_cut_ = false;
  std::thread poller_;
};

std::vector<int> world_ranks_of(MPI_Comm communicator) {
  int size = 0;
  int own = 0;
  check_mpi(MPI_Comm_size(communicator, &size));
  check_mpi(MPI_Comm_rank(MPI_COMM_WORLD, &own));
  std::vector<int> ranks(size);
  check_mpi(MPI_Allgather(&own, 1, MPI_INT, ranks.data(), 1, MPI_INT, communicator));
  return ranks;
}

// An intercommunicator's ranks send to those of its other group, and not to each other.
void check_communicator(MPI_Comm communicator) {
  if (communicator == MPI_COMM_NULL) fail<ArgumentError>("mpi_group: got MPI_COMM_NULL.");
  int joins_two_groups = 0;
  check_mpi(MPI_Comm_test_inter(communicator, &joins_two_groups));
  if (joins_two_groups == 0) return;
  fail<ArgumentError>("mpi_group: got an intercommunicator. Pass MPI_Intercomm_merge's result.");
}

// `MPI_Finalize` begins by deleting the attributes of `MPI_COMM_SELF`.
int leave_before_finalize() {
  const auto leave = [](MPI_Comm, int, void*, void*) {
    leave_worlds();
    return MPI_SUCCESS;
  };
  int key = 0;
  check_mpi(MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, leave, &key, nullptr));
  check_mpi(MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr));
  return key;
}

bool asks_true(int (*question)(int*)) {
  int answer = 0;
  question(&answer);
  return answer != 0;
}

// It waits for every rank. So in a broken world it is left out, and mpirun ends the rest.
void finalize_at_exit() {
  static const pid_t process = getpid();
  std::ignore = std::atexit([] {
    if (getpid() != process || asks_true(MPI_Finalized)) return;
    leave_worlds();
    if (!has_left_a_broken_world()) MPI_Finalize();
  });
}

Group join_mpi_world() {
  if (!asks_true(MPI_Initialized)) {
    int provided = 0;
    check_mpi(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_MULTIPLE, &provided));
    finalize_at_exit();
  }
  return mpi_group(MPI_COMM_WORLD);
}

}  // namespace
}  // namespace comm

Group mpi_group(MPI_Comm communicator) {
  int level = MPI_THREAD_SINGLE;
  if (comm::asks_true(MPI_Initialized) && !comm::asks_true(MPI_Finalized)) MPI_Query_thread(&level);
  if (level != MPI_THREAD_MULTIPLE) {
    fail("mpi_group: MPI must be running with threads. Start it with MPI_Init_thread and ",
         "MPI_THREAD_MULTIPLE.");
  }
  comm::check_communicator(communicator);
  [[maybe_unused]] static const int key = comm::leave_before_finalize();
  comm::World::Setup setup{.names = comm::world_ranks_of(communicator)};
  comm::check_mpi(MPI_Comm_rank(communicator, &setup.rank));
  const auto wire = std::make_shared<comm::MpiWire>(communicator);
  setup.line = comm::duplex_line(wire, setup.rank, static_cast<int>(setup.names.size()));
  return comm::whole_group(
      comm::join_world(wire.get(), [] { return false; }, [&] { return std::move(setup); }));
}

}  // namespace headrace

/// What comm/launcher.cpp looks up.
extern "C" const headrace::Group* headrace_mpi_world() {
  static const headrace::Group world = headrace::comm::join_mpi_world();
  return &world;
}
