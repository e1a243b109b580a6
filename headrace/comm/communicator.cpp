#include "headrace/comm/communicator.h"

#include <ATen/ops/maximum.h>
#include <ATen/ops/minimum.h>
#include <c10/core/DeviceGuard.h>
#include <pthread.h>

#include <algorithm>
#include <future>
#include <set>
#include <thread>
#include <utility>

#include "headrace/base/interrupt.h"
#include "headrace/comm/shared_memory.h"
#include "headrace/comm/streams.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::comm {
namespace {

using ByRank = std::vector<std::vector<at::Tensor>>;

// Up to here, one round in which everyone gets everything beats an all-reduce's several.
constexpr size_t kGatheredReductionBytes = 64 * 1024;
constexpr int kMostRanksOnAMachine = 64;

at::Tensor empty_on(c10::Device device, const at::Tensor& like, int64_t count) {
  return dispatch::allocate(dispatch::TensorType::contiguous({count}, like.scalar_type(), device));
}

// On a CPU it is the last one's memory again, since blocks of a few MB that come and go leave holes
// in glibc's heap.
at::Tensor scratch_like(const at::Tensor& like, int64_t count) {
  constexpr int64_t kMostKeptBytes = 32U << 20U;
  const auto type = dispatch::TensorType::contiguous({count}, like.scalar_type(), like.device());
  if (!like.is_cpu() || type.extent_bytes() > kMostKeptBytes) return dispatch::allocate(type);
  thread_local at::Tensor kept;
  if (!kept.defined() || !dispatch::is_sole_owner(kept) || kept.numel() < type.extent_bytes())
    kept = allocate_bytes(type.extent_bytes());
  return dispatch::tensor_over(kept.storage(), type);
}

ByRank each_alone(const std::vector<at::Tensor>& tensors) {
  ByRank lists;
  lists.reserve(tensors.size());
  for (const at::Tensor& tensor : tensors) lists.push_back({tensor});
  return lists;
}

// In the order of the ranks, and rounded to a short float only once. It overwrites the first term.
at::Tensor folded(const std::vector<at::Tensor>& terms, Reduction reduction) {
  const bool is_short = terms.size() > 2 && c10::isReducedFloatingType(terms[0].scalar_type());
  at::Tensor total = is_short ? terms[0].to(c10::kFloat) : terms[0];
  for (size_t i = 1; i < terms.size(); ++i) {
    if (reduction == Reduction::sum) total.add_(terms[i]);
    if (reduction == Reduction::product) total.mul_(terms[i]);
    if (reduction == Reduction::minimum) at::minimum_out(total, total, terms[i]);
    if (reduction == Reduction::maximum) at::maximum_out(total, total, terms[i]);
  }
  return total;
}

void append(Request& request, Request more) {
  std::ranges::move(more.parts, std::back_inserter(request.parts));
  if (!more.finish) return;
  request.finish = [first = std::move(request.finish), then = std::move(more.finish)] {
    if (first) first();
    then();
  };
}

}  // namespace

bool Request::has_ended() const {
  return !finish &&
         std::ranges::all_of(parts, [](const Part& part) { return part.work->has_ended(); });
}

Communicator::Communicator(std::shared_ptr<World> world, const std::vector<int>& ranks,
                           Seconds timeout)
    : world_(std::move(world)),
      group_(&world_->subgroup(ranks)),
      rank_(static_cast<int>(std::ranges::find(ranks, world_->setup().rank) - ranks.begin())),
      timeout_(timeout) {}

int Communicator::member(int rank) const {
  if (rank >= 0 && rank < ranks()) return group_->ranks[rank];
  fail<ArgumentError>("There is no rank ", rank, " in a group of ", counted(ranks(), "rank"), ".");
}

std::shared_ptr<Communicator> Communicator::among(const std::vector<int>& ranks) const {
  const std::set<int> distinct(ranks.begin(), ranks.end());
  if (distinct.size() != ranks.size() || !distinct.contains(rank_) || *distinct.begin() < 0 ||
      *distinct.rbegin() >= this->ranks()) {
    fail<ArgumentError>("Group.subgroup: got [", join(ranks), "], but needs distinct ranks from ",
                        "0 to ", this->ranks() - 1, " with this one, ", rank_, ", among them.");
  }
  std::vector<int> chosen = ranks;
  for (int& rank : chosen) rank = member(rank);
  return std::make_shared<Communicator>(world_, chosen, timeout_);
}

std::shared_ptr<Communicator> Communicator::with_timeout(Seconds timeout) const {
  if (timeout.count() > 0) return std::make_shared<Communicator>(world_, group_->ranks, timeout);
  fail<ArgumentError>("`timeout` must be a positive number of seconds, not ", timeout.count(), ".");
}

std::shared_ptr<void> Communicator::keep_busy() const {
  world_->watchdog().count_busy(1);
  return {world_.get(), [world = world_](World*) { world->watchdog().count_busy(-1); }};
}

void Communicator::or_abandon(c10::function_ref<void()> work) const {
  world_->check();
  try {
    work();
  } catch (...) {
    abandon(std::current_exception());
    throw;
  }
}

const Backend& Communicator::world_backend(const at::Tensor& tensor, Traffic traffic) const {
  const World::Setup& setup = world_->setup();
  const bool is_data =
      traffic == Traffic::tensors && tensor.device().type() == setup.data->device().type();
  return is_data ? *setup.data : *setup.host;
}

const Backend* Communicator::shared_memory_for(const Backend& backend) const {
  const bool is_host = &backend == world_->setup().host.get();
  return is_host && group_->shared_memory ? group_->shared_memory->get() : nullptr;
}

// Before their first collective, the ranks look for each other's memory.
void Communicator::try_shared_memory() const {
  const World::Setup& setup = world_->setup();
  if (group_->shared_memory) return;
  group_->shared_memory.emplace();
  if (!setup.host->is_gloo() || (is_ordered() && setup.host == setup.data) ||
      ranks() > kMostRanksOnAMachine)
    return;
  const bool is_world = group_->ranks == first_ranks(static_cast<int>(setup.names.size()));
  const auto gather = [&](const at::Tensor& own) {
    const at::Tensor all = allocate_bytes(ranks() * own.numel());
    const std::vector<at::Tensor> each = all.chunk(ranks());
    each[rank_].copy_(own);
    wait(is_world ? all_gather(all, own, Traffic::records)
                  : send_and_receive(ByRank(ranks(), {own}), each_alone(each), Traffic::records));
    return each;
  };
  world_->adopt(*group_->shared_memory = join_shared_memory(rank_, ranks(), gather));
}

// It waits for the other ranks, and so runs on a thread that a failure can leave behind.
BackendPointer Communicator::split(const Backend& backend) const {
  const World::Setup& setup = world_->setup();
  if (!setup.make_subgroup) return nullptr;
  // A backend that connects would wait for a dead rank, which these notice at once.
  if (setup.host != setup.data || !is_ordered()) {
    const std::vector<at::Tensor> each = allocate_bytes(ranks()).zero_().chunk(ranks());
    wait(send_and_receive(ByRank(ranks(), {each[rank_]}), each_alone(each), Traffic::records));
  }
  std::packaged_task make([make_subgroup = setup.make_subgroup, backend, ranks = group_->ranks] {
    const c10::DeviceGuard current(backend.device());
    // Gloo's threads inherit this. Otherwise its poller may take the core from a thread that holds
    // a connection's lock, and spin on that lock for a whole time slice.
    const sched_param no_priority{};
    if (backend.is_gloo()) pthread_setschedparam(pthread_self(), SCHED_BATCH, &no_priority);
    return make_subgroup(backend, ranks);
  });
  std::future<BackendPointer> future = make.get_future();
  std::thread(std::move(make)).detach();
  BackendPointer made;
  world_->watchdog().wait({group_->ranks, timeout_}, [&] {
    if (future.wait_for(kInterruptPeriod) != std::future_status::ready) return false;
    made = future.get();
    return true;
  });
  world_->adopt(made);
  return made;
}

const Backend* Communicator::backend_for(Collective collective, const at::Tensor& tensor,
                                         Traffic traffic) const {
  world_->check();
  try_shared_memory();
  const Backend& backend = world_backend(tensor, traffic);
  if (!backend.has(collective) || shared_memory_for(backend) != nullptr) return nullptr;
  const bool is_world =
      std::ssize(world_->setup().names) == ranks() && std::ranges::is_sorted(group_->ranks);
  if (is_world && (!backend.is_gloo() || traffic != Traffic::tensors)) return &backend;
  if (!group_->split.contains(&backend)) group_->split[&backend] = split(backend);
  const Backend* own = group_->split.at(&backend).get();
  return own == nullptr && is_world ? &backend : own;
}

// A tensor that is not on the backend's device goes through a copy there.
Request Communicator::issue(const Backend& backend, int peer, const at::Tensor& output,
                            const at::Tensor& input, Issue operation) const {
  const dispatch::Bypass bypass;
  const c10::Device device = backend.device();
  const at::Tensor staged_input = dispatch::bring_to(input, device);
  at::Tensor staged = output;
  if (output.defined() && output.device() != device)
    staged = output.is_same(input) ? staged_input : empty_on(device, output, output.numel());
  Request request;
  try {
    request.parts.push_back({.work = operation(backend, staged, staged_input),
                             .peer = peer,
                             .is_on_accelerator = !device.is_cpu()});
  } catch (...) {
    world_->watchdog().blame({peer < 0 ? std::span(group_->ranks) : std::span(&peer, 1), timeout_},
                             std::current_exception());
  }
  if (staged.is_same(output)) return request;
  request.finish = [self = *this, output, staged] {
    if (output.is_cpu()) self.synchronize();
    output.copy_(staged);
  };
  return request;
}

Request Communicator::transfer(const at::Tensor& tensor, int peer, Traffic traffic,
                               bool is_sent) const {
  world_->check();
  const int other = member(peer);
  if (tensor.numel() == 0) return {};
  const Backend& backend = world_backend(tensor, traffic);
  const Backend* local = shared_memory_for(backend);
  const bool has_tags = !is_ordered() || &backend != world_->setup().data.get();
  const int tag = has_tags ? group_->first_tag + static_cast<int>(traffic) : kFirstTag + 1;
  const int to = local != nullptr ? peer : other;
  return issue(local != nullptr ? *local : backend, other, is_sent ? at::Tensor() : tensor,
               is_sent ? tensor : at::Tensor(),
               [&](const Backend& on, const at::Tensor& output, const at::Tensor& input) {
                 return is_sent ? on.send(input, to, tag) : on.receive(output, to, tag);
               });
}

Request Communicator::send(const at::Tensor& tensor, int peer, Traffic traffic) const {
  return transfer(tensor, peer, traffic, /*is_sent=*/true);
}

Request Communicator::receive(const at::Tensor& tensor, int peer, Traffic traffic) const {
  return transfer(tensor, peer, traffic, /*is_sent=*/false);
}

Request Communicator::send_and_receive(const ByRank& sent, const ByRank& received,
                                       Traffic traffic) const {
  Request request;
  for (int peer = 0; peer < ranks(); ++peer) {
    for (const bool is_sent : {rank_<peer, rank_> peer}) {
      for (size_t i = 0; peer != rank_ && i < (is_sent ? sent : received)[peer].size(); ++i)
        append(request, transfer((is_sent ? sent : received)[peer][i], peer, traffic, is_sent));
    }
  }
  return request;
}

Request Communicator::all_gather(const at::Tensor& all, const at::Tensor& own,
                                 Traffic traffic) const {
  const dispatch::Bypass bypass;
  if (own.numel() == 0) return {};
  if (const Backend* backend =
          ranks() > 1 ? backend_for(Collective::all_gather, own, traffic) : nullptr) {
    return issue(*backend, -1, all, own,
                 [](const Backend& on, const auto& output, const auto& input) {
                   return on.all_gather(output, input);
                 });
  }
  const std::vector<at::Tensor> each = all.chunk(ranks());
  each[rank_].copy_(own);
  return send_and_receive(ByRank(ranks(), {own}), each_alone(each), traffic);
}

Request Communicator::all_to_all(const at::Tensor& received, const at::Tensor& sent,
                                 std::vector<int64_t> received_sizes,
                                 std::vector<int64_t> sent_sizes) const {
  const dispatch::Bypass bypass;
  if (const Backend* backend =
          ranks() > 1 ? backend_for(Collective::all_to_all, sent, Traffic::tensors) : nullptr) {
    return issue(*backend, -1, received, sent,
                 [&](const Backend& on, const auto& output, const auto& input) {
                   return on.all_to_all(output, input, received_sizes, sent_sizes);
                 });
  }
  const std::vector<at::Tensor> outputs = received.split_with_sizes(received_sizes);
  const std::vector<at::Tensor> inputs = sent.split_with_sizes(sent_sizes);
  outputs[rank_].copy_(inputs[rank_]);
  return send_and_receive(each_alone(inputs), each_alone(outputs));
}

Request Communicator::broadcast(const at::Tensor& tensor, int root) const {
  if (ranks() == 1 || tensor.numel() == 0) return {};
  if (const Backend* backend = backend_for(Collective::broadcast, tensor, Traffic::tensors)) {
    return issue(*backend, -1, rank_ == root ? at::Tensor() : tensor,
                 rank_ == root ? tensor : at::Tensor(),
                 [&](const Backend& on, const auto& output, const auto& input) {
                   return on.broadcast(rank_ == root ? input : output, root);
                 });
  }
  if (rank_ != root) return receive(tensor, root);
  return send_and_receive(ByRank(ranks(), {tensor}), ByRank(ranks()));
}

void Communicator::reduce_by_gathering(const at::Tensor& tensor, Reduction reduction) const {
  const at::Tensor all = empty_on(tensor.device(), tensor, ranks() * tensor.numel());
  wait(all_gather(dispatch::bytes_of(all), dispatch::bytes_of(tensor)));
  tensor.copy_(folded(all.chunk(ranks()), reduction));
}

Request Communicator::reduce_own_slice(const at::Tensor& tensor, Reduction reduction) const {
  const std::vector<at::Tensor> slices = tensor.tensor_split(ranks());
  const at::Tensor& own = slices[rank_];
  const at::Tensor received = scratch_like(own, (ranks() - 1) * own.numel());
  std::vector<at::Tensor> terms = received.tensor_split(ranks() - 1);
  terms.insert(terms.begin() + rank_, own);
  Request request = send_and_receive(each_alone(slices), each_alone(terms));
  std::swap(terms[0], terms[rank_]);
  append(request, {.finish = [terms, reduction] { terms[0].copy_(folded(terms, reduction)); }});
  return request;
}

// A reduce-scatter and an all-gather.
void Communicator::reduce_by_slices(const at::Tensor& tensor, Reduction reduction) const {
  wait(reduce_own_slice(tensor, reduction));
  const std::vector<at::Tensor> slices = tensor.tensor_split(ranks());
  wait(send_and_receive(ByRank(ranks(), {slices[rank_]}), each_alone(slices)));
}

Request Communicator::reduce_scatter(const at::Tensor& tensor) const {
  const dispatch::Bypass bypass;
  if (ranks() == 1 || tensor.numel() == 0) return {};
  const Backend* backend = backend_for(Collective::reduce_scatter, tensor, Traffic::tensors);
  if (backend == nullptr || !tensor.is_floating_point())
    return reduce_own_slice(tensor, Reduction::sum);
  return issue(*backend, -1, tensor.chunk(ranks())[rank_], tensor,
               [](const Backend& on, const auto& output, const auto& input) {
                 return on.reduce_scatter(output, input);
               });
}

// What the backend cannot reduce is left until the wait.
Request Communicator::all_reduce(const at::Tensor& tensor, Reduction reduction) const {
  const dispatch::Bypass bypass;
  if (ranks() == 1 || tensor.numel() == 0) return {};
  const Backend* backend = backend_for(Collective::all_reduce, tensor, Traffic::tensors);
  const bool is_small = tensor.nbytes() * (ranks() - 1) <= kGatheredReductionBytes &&
                        (backend == nullptr || backend->device().is_cpu());
  if (backend == nullptr || is_small || reduction != Reduction::sum ||
      !tensor.is_floating_point()) {
    const bool gathers = is_small || backend != nullptr;
    return {.finish = [self = *this, tensor, reduction, gathers] {
      gathers ? self.reduce_by_gathering(tensor, reduction)
              : self.reduce_by_slices(tensor, reduction);
    }};
  }
  const bool widens = c10::isReducedFloatingType(tensor.scalar_type()) &&
                      (ranks() > 2 || backend->device().is_cpu());
  const at::Tensor terms = widens ? tensor.to(c10::kFloat) : tensor;
  Request request =
      issue(*backend, -1, terms, terms,
            [](const Backend& on, const auto& output, auto&) { return on.all_reduce(output); });
  if (widens) append(request, {.finish = [tensor, terms] { tensor.copy_(terms); }});
  return request;
}

void Communicator::wait(const Request& request) const {
  for (const Request::Part& part : request.parts) {
    const auto peers =
        part.peer < 0 ? std::span<const int>(group_->ranks) : std::span(&part.peer, 1);
    world_->watchdog().wait({peers, timeout_}, *part.work);
    if (part.is_on_accelerator) world_->note_unsynchronized(peers);
  }
  if (!request.finish) return;
  const dispatch::Bypass bypass;
  or_abandon(request.finish);
}

void Communicator::synchronize() const {
  const std::vector<int> peers = world_->take_unsynchronized();
  if (peers.empty()) return;
  const c10::Event event = record_event(current_stream(world_->setup().data->device()));
  world_->watchdog().wait({peers, timeout_}, [&] {
    const auto deadline = std::chrono::steady_clock::now() + kInterruptPeriod;
    while (!event.query()) {
      if (std::chrono::steady_clock::now() > deadline) return false;
      std::this_thread::yield();
    }
    world_->check_streams();
    return true;
  });
  world_->check();
}

}  // namespace headrace::comm
