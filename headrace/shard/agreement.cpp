#include "headrace/shard/agreement.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "headrace/comm/message.h"
#include "headrace/dispatch/random.h"

namespace headrace::shard {
namespace {

std::atomic<void (*)(c10::function_ref<void()>)> communication_wrapper{
    [](c10::function_ref<void()> wait) { wait(); }};

bool is_printable(char each) { return each >= ' ' && each <= '~'; }

// Each rank comes to the same verdict.
void check_alike(const comm::Communicator& peers, const std::vector<std::string>& samples,
                 const PlainOperands::Batch& own, PlainOperands* plain) {
  for (int rank = 1; rank < peers.ranks(); ++rank) {
    const std::optional<size_t> age = PlainOperands::find_difference(samples[0], samples[rank]);
    if (!age) continue;
    if (plain != nullptr) plain->forget();
    fail<ArgumentError>(
        "A plain tensor that ",
        *age < own.readers.size() ? own.readers.rbegin()[static_cast<ptrdiff_t>(*age)]
                                  : "an operator",
        " has met beside a sharded one counts as replicated, but differs between rank ",
        peers.world_rank(0), " and rank ", peers.world_rank(rank), ". Pass it through ",
        "distribute_tensor. If it is random, draw it on a replicated tensor. To run a pipeline's ",
        "model on each replica's own rows, call the pipeline, or use gathered().");
  }
}

}  // namespace

std::vector<TensorList> checked_exchange(comm::Communicator& peers, const std::string& purpose,
                                         std::vector<TensorList> lists, PlainOperands* plain) {
  const PlainOperands::Batch own =
      plain != nullptr ? plain->take_for(&peers) : PlainOperands::Batch();
  std::vector<comm::Message> messages;
  messages.reserve(lists.size());
  for (TensorList& list : lists) {
    messages.push_back(
        {.tensors = std::move(list), .text = purpose + '\0' + own.bytes, .may_compact = true});
  }
  communicate([&] { messages = comm::exchange(peers, std::move(messages)); });
  lists.resize(peers.ranks());
  std::vector<std::string> samples;
  for (comm::Message& message : messages) {
    const size_t end = std::min(message.text.find('\0'), message.text.size());
    samples.push_back(message.text.substr(end));
    message.text.resize(end);
    if (samples.back().empty() || !std::ranges::all_of(message.text, is_printable))
      message.text = "a call of another kind, such as a pipeline's step";
  }
  for (int rank = 0; rank < peers.ranks(); ++rank) {
    if (messages[rank].error) std::rethrow_exception(messages[rank].error);
    if (messages[rank].text != messages[0].text) {
      fail<ArgumentError>("The ranks disagree. Rank ", peers.world_rank(0), " is at ",
                          messages[0].text, ", but rank ", peers.world_rank(rank), " is at ",
                          messages[rank].text, ". All ranks of a mesh must make the same calls, ",
                          "with the same shapes, dtypes and placements, on the same tensors. That ",
                          "includes item(), full_tensor and to_local.");
    }
    lists[rank] = std::move(messages[rank].tensors);
  }
  check_alike(peers, samples, own, plain);
  return lists;
}

std::vector<TensorList> checked_all_gather(const Grid& grid, const std::string& purpose,
                                           const TensorList& list) {
  if (dispatch::current_handler() != nullptr) {
    fail<CaptureError>("it calls ", purpose, ", for which the ranks must meet. Call that outside, ",
                       "or use from_local with the whole shape.");
  }
  comm::Communicator& peers = *grid.mesh().group().communicator();
  const dispatch::Bypass bypass;
  if (peers.ranks() > 1) grid.rank()->count(Traffic::handshake);
  return checked_exchange(peers, concat(purpose, " on a mesh of [", join(grid.shape()), ']'),
                          {list});
}

void communicate(c10::function_ref<void()> work) { communication_wrapper.load()(work); }

void set_communication_wrapper(void (*around)(c10::function_ref<void()>)) {
  communication_wrapper = around;
}

// Ranks that are threads share the generator. So all have stopped seeding it before it is read, and
// none goes on before it has moved.
void draw_together(const Grid& grid, const std::string& purpose, at::Generator generator,
                   c10::function_ref<void(const at::Generator&)> draw) {
  const comm::Communicator& peers = *grid.mesh().group().communicator();
  const bool is_first = peers.rank() == 0;
  const bool is_shared = peers.share_a_process();
  const dispatch::Bypass bypass;
  if (is_shared) checked_all_gather(grid, purpose);
  at::Generator copy = dispatch::copy_of(generator);
  const at::Tensor own = copy.get_state();
  const at::Tensor first =
      checked_all_gather(grid, purpose, is_first ? TensorList{own} : TensorList())[0].at(0).cpu();
  copy.set_state(first);
  draw(copy);
  if (is_shared ? is_first : own.equal(first)) {
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(copy.get_state());
  }
  if (is_shared) checked_all_gather(grid, purpose);
}

}  // namespace headrace::shard
