#include "headrace/comm/exchange.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "headrace/comm/message.h"
#include "headrace/comm/record.h"

namespace headrace::comm {
namespace {

constexpr int64_t kLeastRecordBytes = 512;
constexpr int64_t kMostRecordBytes = 64 * 1024;
constexpr int64_t kMostGatheredBytes = 1024 * 1024;
// Tensors travel in the record up to about here, rather than each in a broadcast or a send.
constexpr int64_t kInlineBytesForAll = 1024 * 1024;
constexpr int64_t kInlineBytesForEach = 32 * 1024;

// A record is its size and then its bytes. Returns the tensor that the results view.
at::Tensor gather_records(const Communicator& communicator, const std::string& record,
                          std::vector<std::string_view>& records) {
  const int64_t ranks = communicator.ranks();
  int64_t& remembered = communicator.record_bytes();
  for (int64_t size = std::max(remembered, kLeastRecordBytes);;) {
    const at::Tensor all = allocate_bytes(ranks * size);
    communicator.wait(communicator.all_gather(all, padded(record, size), Traffic::records));
    records.clear();
    int64_t longest = 0;
    for (int rank = 0; rank < ranks; ++rank) {
      longest =
          std::max(longest, padded_size(records.emplace_back(text_of(all).substr(rank * size))));
    }
    if (longest <= size) {
      for (std::string_view& each : records) each = RecordReader(each).get_text();
      return all;
    }
    size = longest;
    if (size <= std::min(kMostRecordBytes, kMostGatheredBytes / ranks))
      remembered = static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size)));
  }
}

// Of what a rank has sent, the part for this one.
std::pair<PackedMessage, bool> part_for(int rank, std::string_view record) {
  RecordReader reader(record);
  const bool is_for_all = reader.get<uint64_t>() == 1;
  for (int skipped = 0; !is_for_all && skipped < rank; ++skipped) reader.get_text();
  return {expect_bodies(reader.get_text()), is_for_all};
}

// Sends and receives the tensors that were too large for the records.
std::vector<PackedMessage> move_bodies(const Communicator& communicator,
                                       const std::vector<std::string_view>& records,
                                       std::vector<std::vector<at::Tensor>> outgoing) {
  const int ranks = communicator.ranks();
  const int self = communicator.rank();
  const bool is_for_all = outgoing.size() == 1;
  std::vector<PackedMessage> parts(ranks);
  std::vector<std::vector<at::Tensor>> incoming(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    bool is_broadcast = is_for_all;
    if (rank != self) std::tie(parts[rank], is_broadcast) = part_for(self, records[rank]);
    if (!is_broadcast) incoming[rank] = parts[rank].bodies;
    for (const at::Tensor& body : rank == self ? outgoing[0] : parts[rank].bodies) {
      if (is_broadcast) communicator.wait(communicator.broadcast(body, rank));
    }
  }
  if (is_for_all) outgoing.assign(ranks, {});
  communicator.wait(communicator.send_and_receive(outgoing, incoming));
  communicator.synchronize();
  return parts;
}

}  // namespace

std::vector<Message> exchange(const Communicator& communicator, std::vector<Message> sent) {
  const int ranks = communicator.ranks();
  const int self = communicator.rank();
  if (ranks == 1) return sent;
  std::vector<Message> received(ranks);
  communicator.or_abandon([&] {
    const bool is_for_all = sent.size() == 1;
    received[self] = is_for_all ? sent[0] : std::exchange(sent.at(self), {});
    RecordWriter record;
    record.put<uint64_t>(sent.size());
    std::vector<std::vector<at::Tensor>> outgoing;
    for (const Message& message : sent) {
      PackedMessage packed =
          pack(message, communicator.world_rank(self),
               {.bytes = is_for_all ? kInlineBytesForAll : kInlineBytesForEach / ranks,
                .from_any_device = true});
      record.put_text(packed.record);
      outgoing.push_back(std::move(packed.bodies));
    }
    std::vector<std::string_view> records;
    const at::Tensor memory = gather_records(communicator, record.take(), records);
    const std::vector<PackedMessage> parts =
        move_bodies(communicator, records, std::move(outgoing));
    for (int rank = 0; rank < ranks; ++rank) {
      if (rank != self) received[rank] = unpack(parts[rank]);
    }
  });
  return received;
}

Message broadcast(const Communicator& communicator, const Message& message) {
  Message first = exchange(communicator, {communicator.rank() == 0 ? message : Message()})[0];
  if (first.error) std::rethrow_exception(first.error);
  return first;
}

}  // namespace headrace::comm
