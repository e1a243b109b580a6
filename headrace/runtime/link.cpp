#include "headrace/runtime/link.h"

#include <algorithm>
#include <utility>

#include "headrace/comm/record.h"
#include "headrace/comm/streams.h"
#include "headrace/dispatch/interceptor.h"

namespace headrace::runtime {
namespace {

using comm::Traffic;
using dispatch::TensorType;

// A longer record follows its header.
constexpr int64_t kHeaderBytes = 4096;
constexpr int64_t kInlineBytes = 3072;

TensorType on_this_device(TensorType type) {
  type.device = comm::resolved(type.device.type());
  return type;
}

}  // namespace

const std::vector<TensorType>* Link::types_of(comm::Tag tag) const {
  const schedule::Route route = route_of(tag);
  return tasks_[route.microbatch][route.from]->types_for(route.to);
}

void Link::expect(int peer, comm::Tag tag) {
  const dispatch::Bypass bypass;
  communicator_.or_abandon([&] {
    Incoming& incoming = incoming_.emplace_back(Incoming{.peer = peer, .tag = tag});
    if (const std::vector<TensorType>* types = types_of(tag)) {
      incoming.confirms = peers_[peer].sent;
      const schedule::Route route = route_of(tag);
      Task& receiver = *tasks_[route.microbatch][route.to];
      for (const TensorType& type : *types) {
        const at::Tensor& tensor =
            incoming.tensors.emplace_back(receiver.allocate(on_this_device(type)));
        incoming.requests.push_back(communicator_.receive(dispatch::bytes_of(tensor), peer));
      }
      return;
    }
    incoming.header = comm::allocate_bytes(kHeaderBytes);
    if (!communicator_.is_ordered())
      incoming.requests = {communicator_.receive(incoming.header, peer, Traffic::headers)};
  });
}

// Reads its header, and issues the receives for what that announces.
void Link::open(Incoming& incoming) {
  at::Tensor header = std::exchange(incoming.header, {});
  const int peer = incoming.peer;
  communicator_.wait(incoming.requests.empty()
                         ? communicator_.receive(header, peer, Traffic::headers)
                         : std::exchange(incoming.requests, {})[0]);
  if (const int64_t size = comm::padded_size(comm::text_of(header)); size > kHeaderBytes) {
    header = comm::allocate_bytes(size);
    communicator_.wait(communicator_.receive(header, peer, Traffic::records));
  }
  comm::RecordReader record(comm::RecordReader(comm::text_of(header)).get_text());
  incoming.confirms = record.get<uint64_t>();
  for (const at::Tensor& body : incoming.packed.emplace(comm::expect_bodies(record.rest())).bodies)
    incoming.requests.push_back(communicator_.receive(body, peer));
  ++peers_[peer].opened;
}

void Link::open_all() {
  for (Incoming& incoming : incoming_) {
    if (incoming.header.defined()) open(incoming);
  }
}

// A rank that has failed sends zeros where no header can say so.
void Link::send(int peer, comm::Tag tag, comm::Message message) {
  const dispatch::Bypass bypass;
  communicator_.or_abandon([&] {
    if (communicator_.is_ordered()) open_all();
    Peer& to = peers_[peer];
    std::vector<comm::Request>& requests = to.sends.emplace_back();
    ++to.sent;
    std::vector<at::Tensor> bodies;
    if (const std::vector<TensorType>* types = types_of(tag)) {
      for (const TensorType& type : *types) {
        bodies.push_back(message.error
                             ? dispatch::bytes_of(dispatch::allocate(on_this_device(type))).zero_()
                             : dispatch::bytes_of(message.tensors.at(bodies.size())));
        if (bodies.back().numel() != type.extent_bytes()) fail("Pipeline: a message is not ", type);
      }
    } else {
      comm::PackedMessage packed =
          comm::pack(message, communicator_.world_rank(rank()), {.bytes = kInlineBytes});
      const std::string record = comm::RecordWriter().put(to.opened).take() + packed.record;
      const at::Tensor header = comm::padded(record, kHeaderBytes);
      requests.push_back(communicator_.send(header, peer, Traffic::headers));
      if (const int64_t size = comm::padded_size(comm::text_of(header)); size > kHeaderBytes)
        requests.push_back(communicator_.send(comm::padded(record, size), peer, Traffic::records));
      bodies = std::move(packed.bodies);
    }
    for (const at::Tensor& body : bodies) requests.push_back(communicator_.send(body, peer));
    release_sends(to, 0);
  });
}

comm::Message Link::receive(int peer, comm::Tag tag) {
  comm::Message message;
  communicator_.or_abandon([&] {
    auto incoming = incoming_.begin();
    for (;; ++incoming) {
      if (incoming->header.defined() && (incoming->peer == peer || communicator_.is_ordered()))
        open(*incoming);
      if (incoming->tag == tag) break;
    }
    for (const comm::Request& request : incoming->requests) communicator_.wait(request);
    message = incoming->packed ? comm::unpack(*incoming->packed)
                               : comm::Message{.tensors = std::move(incoming->tensors)};
    const bool has_come =
        incoming->packed || !std::ranges::all_of(incoming->requests, &comm::Request::is_empty);
    release_sends(peers_[peer], has_come ? incoming->confirms : 0);
    incoming_.erase(incoming);
  });
  return message;
}

// The wait for a send is short only once its receive has been issued.
void Link::release_sends(Peer& peer, uint64_t confirmed) {
  while (!peer.sends.empty() && (peer.sent - peer.sends.size() < confirmed ||
                                 std::ranges::all_of(peer.sends[0], &comm::Request::has_ended))) {
    for (const comm::Request& request : peer.sends[0]) communicator_.wait(request);
    peer.sends.pop_front();
  }
}

void Link::finish() {
  for (auto& [rank, peer] : peers_) release_sends(peer, peer.sent);
  communicator_.synchronize();
}

std::vector<schedule::Interval> run_program(const comm::Communicator& communicator,
                                            const schedule::Program& program, const Tasks& tasks,
                                            const LoopHooks& hooks) {
  Link link(communicator, tasks);
  std::vector<schedule::Interval> intervals;
  try {
    intervals = run_program(link, program, tasks, hooks);
  } catch (...) {
    link.finish();
    throw;
  }
  link.finish();
  return intervals;
}

}  // namespace headrace::runtime
