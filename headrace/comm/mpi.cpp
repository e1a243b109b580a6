// The only source of libheadrace_mpi, so that libheadrace does not need MPI.
#include "headrace/comm/mpi.h"

#include <unistd.h>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdlib>
#include <thread>
#include <tuple>
#include <utility>

#include "headrace/comm/world.h"

namespace headrace {
namespace comm {
namespace {

using std::chrono::microseconds;

// MPI counts in int.
constexpr int64_t kLongestRequest = 1024 * 1024 * 1024;
// MPI's own waits never sleep. Ours poll for a moment, then nap for a share of the time since
// they began. A long transfer moves only while it is polled.
constexpr microseconds kPollingTime{300};
constexpr microseconds kShortestNap{50};
constexpr microseconds kLongestNap{2000};
constexpr int kIdleTimePerNap = 16;
constexpr size_t kLongTransfer = 64 * 1024;

void check_mpi(int code) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail("MPI: ", text.data());
}

class MpiWork final : public c10d::Work {
 public:
  MpiWork(std::vector<at::Tensor> tensors, bool is_receive)
      : tensors_(std::move(tensors)), is_receive_(is_receive) {}

  // Only a receive may be cancelled, and it may be past that, so the memory is kept for good.
  ~MpiWork() override {
    if (requests_.empty()) return;
    for (at::Tensor& tensor : tensors_) std::ignore = tensor.unsafeReleaseTensorImpl();
  }

  /// Calls `start` for each run of at most `kLongestRequest` bytes of the first tensor.
  template <class Start>
  void post(const Start& start) {
    char* data = const_cast<char*>(static_cast<const char*>(tensors_[0].const_data_ptr()));
    const auto size = static_cast<int64_t>(tensors_[0].nbytes());
    for (int64_t first = 0; first < size; first += kLongestRequest) {
      check_mpi(start(data + first, static_cast<int>(std::min(kLongestRequest, size - first)),
                      &requests_.emplace_back()));
    }
  }

  bool isCompleted() override {
    int has_ended = 0;
    check_mpi(MPI_Testall(static_cast<int>(requests_.size()), requests_.data(), &has_ended,
                          MPI_STATUSES_IGNORE));
    if (has_ended != 0) requests_.clear();
    return has_ended != 0;
  }

  bool wait(std::chrono::milliseconds timeout) override {
    const Clock::time_point began = Clock::now();
    if (!first_wait_) first_wait_ = began;
    const bool is_long = tensors_[0].nbytes() > kLongTransfer;
    while (!isCompleted()) {
      if (is_aborted_) cancel();
      if (is_aborted_ || Clock::now() > began + timeout) return false;
      const auto idle = std::chrono::duration_cast<microseconds>(Clock::now() - *first_wait_);
      idle < kPollingTime
          ? std::this_thread::yield()
          : std::this_thread::sleep_for(
                is_long ? kShortestNap
                        : std::clamp(idle / kIdleTimePerNap, kShortestNap, kLongestNap));
    }
    return true;
  }

  void abort() override { is_aborted_ = true; }

 private:
  using Clock = std::chrono::steady_clock;

  void cancel() {
    for (MPI_Request& request : requests_) {
      if (!is_receive_ || request == MPI_REQUEST_NULL) continue;
      MPI_Cancel(&request);
      MPI_Request_free(&request);
    }
  }

  std::vector<at::Tensor> tensors_;
  bool is_receive_;
  std::vector<MPI_Request> requests_;
  std::optional<Clock::time_point> first_wait_;
  std::atomic<bool> is_aborted_ = false;
};

class MpiBackend final : public c10d::Backend {
 public:
  using Tensors = std::vector<at::Tensor>;
  using WorkPointer = c10::intrusive_ptr<c10d::Work>;

  /// It owns the communicator.
  explicit MpiBackend(MPI_Comm communicator)
      : Backend(number_of(MPI_Comm_rank, communicator), number_of(MPI_Comm_size, communicator)),
        communicator_(communicator) {
    check_mpi(MPI_Comm_set_errhandler(communicator_, MPI_ERRORS_RETURN));
  }

  // NOLINTNEXTLINE(readability-const-return-type): as it is declared
  const std::string getBackendName() const override { return kMpiBackend; }

  WorkPointer send(Tensors& tensors, int peer, int tag) override {
    return post(tensors, /*is_receive=*/false, [&](char* data, int count, MPI_Request* request) {
      return MPI_Isend(data, count, MPI_BYTE, peer, tag % kTags, communicator_, request);
    });
  }
  WorkPointer recv(Tensors& tensors, int peer, int tag) override {
    return post(tensors, /*is_receive=*/true, [&](char* data, int count, MPI_Request* request) {
      return MPI_Irecv(data, count, MPI_BYTE, peer, tag % kTags, communicator_, request);
    });
  }
  WorkPointer recvAnysource(Tensors& tensors, int tag) override {
    return recv(tensors, MPI_ANY_SOURCE, tag);
  }

  /// A sum of floats or doubles.
  WorkPointer allreduce(Tensors& tensors, const c10d::AllreduceOptions& /*options*/) override {
    const auto size = static_cast<int>(tensors.at(0).element_size());
    return post(tensors, /*is_receive=*/false, [&](char* data, int count, MPI_Request* request) {
      return MPI_Iallreduce(MPI_IN_PLACE, data, count / size,
                            size == sizeof(float) ? MPI_FLOAT : MPI_DOUBLE, MPI_SUM, communicator_,
                            request);
    });
  }

  WorkPointer _allgather_base(at::Tensor& all, at::Tensor& own,
                              const c10d::AllgatherOptions& /*options*/) override {
    MPI_Aint start = 0;
    return post({own, all}, /*is_receive=*/false, [&](char* data, int count, MPI_Request* request) {
      MPI_Datatype run = MPI_DATATYPE_NULL;
      MPI_Datatype spaced = MPI_DATATYPE_NULL;
      MPI_Type_contiguous(count, MPI_BYTE, &run);
      MPI_Type_create_resized(run, 0, static_cast<MPI_Aint>(own.nbytes()), &spaced);
      MPI_Type_commit(&spaced);
      char* target =
          static_cast<char*>(all.mutable_data_ptr()) + std::exchange(start, start + count);
      const int code =
          MPI_Iallgather(data, count, MPI_BYTE, target, 1, spaced, communicator_, request);
      MPI_Type_free(&spaced);
      MPI_Type_free(&run);
      return code;
    });
  }

  /// Only those ranks call it.
  [[nodiscard]] BackendPointer among(const std::vector<int>& ranks) const {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    MPI_Comm made = MPI_COMM_NULL;
    check_mpi(MPI_Comm_group(communicator_, &all));
    check_mpi(MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some));
    check_mpi(MPI_Comm_create_group(communicator_, some, kTags - 1, &made));
    MPI_Group_free(&some);
    MPI_Group_free(&all);
    return std::make_shared<comm::Backend>(c10::make_intrusive<MpiBackend>(made));
  }

  // Freeing a communicator is collective, so a broken world leaves it out.
  void abort() override { is_aborted_ = true; }
  void shutdown() override {
    if (!is_aborted_) MPI_Comm_free(&communicator_);
  }

 private:
  static int number_of(int (*question)(MPI_Comm, int*), MPI_Comm communicator) {
    int number = 0;
    check_mpi(question(communicator, &number));
    return number;
  }

  template <class Start>
  static WorkPointer post(Tensors tensors, bool is_receive, const Start& start) {
    const auto work = c10::make_intrusive<MpiWork>(std::move(tensors), is_receive);
    work->post(start);
    return work;
  }

  MPI_Comm communicator_;
  std::atomic<bool> is_aborted_ = false;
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
  MPI_Comm duplicate = MPI_COMM_NULL;
  comm::check_mpi(MPI_Comm_dup(communicator, &duplicate));
  setup.data = std::make_shared<comm::Backend>(c10::make_intrusive<comm::MpiBackend>(duplicate));
  setup.rank = setup.data->c10d().getRank();
  setup.make_subgroup = [](const comm::Backend& whole, const std::vector<int>& ranks) {
    return dynamic_cast<const comm::MpiBackend&>(whole.c10d()).among(ranks);
  };
  return comm::whole_group(
      comm::join_world(setup.data.get(), [] { return false; }, [&] { return setup; }));
}

}  // namespace headrace

/// What comm/launcher.cpp looks up.
extern "C" const headrace::Group* headrace_mpi_world() {
  static const headrace::Group world = headrace::comm::join_mpi_world();
  return &world;
}
