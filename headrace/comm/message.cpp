#include "headrace/comm/message.h"

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "headrace/comm/backend.h"
#include "headrace/comm/errors.h"
#include "headrace/comm/record.h"
#include "headrace/comm/streams.h"
#include "headrace/dispatch/copies.h"
#include "headrace/dispatch/interceptor.h"
#include "headrace/dispatch/tensor_type.h"

namespace headrace::comm {
namespace {

using dispatch::TensorType;

// Where a strided tensor's bytes are.
enum class Carriage : std::uint8_t { nowhere, record, body };

bool compresses_rows(c10::Layout layout) {
  return layout == c10::kSparseCsr || layout == c10::kSparseBsr;
}

bool is_compressed(c10::Layout layout) {
  return compresses_rows(layout) || layout == c10::kSparseCsc || layout == c10::kSparseBsc;
}

// The record is a table of the bodies, and then the message.
class Packer {
 public:
  explicit Packer(Inlining inlining) : inlining_(inlining) {}

  PackedMessage pack(const Message& message, int world_rank) {
    may_compact_ = message.may_compact;
    record_.put(message.error != nullptr);
    if (message.error) {
      const RankError named = error_from(world_rank, message.error);
      record_.put(named.rank()).put_text(named.what());
    }
    record_.put_text(message.text).put(may_compact_).put<uint64_t>(message.tensors.size());
    for (const at::Tensor& tensor : message.tensors) put_tensor(tensor);
    RecordWriter table;
    table.put<uint64_t>(bodies_.size());
    for (const at::Tensor& body : bodies_) table.put(body.numel()).put(body.device().type());
    return {.record = table.take() + record_.take(), .bodies = std::move(bodies_)};
  }

 private:
  void put_tensor(const at::Tensor& tensor) {
    record_.put(tensor.defined());
    if (!tensor.defined()) return;
    const c10::Layout layout = tensor.layout();
    record_.put(layout);
    if (layout == c10::kSparse) {
      record_.put_list(tensor.sizes()).put(tensor.is_coalesced());
      put_strided(tensor._indices());
      put_strided(tensor._values());
    } else if (is_compressed(layout)) {
      record_.put_list(tensor.sizes());
      put_strided(compresses_rows(layout) ? tensor.crow_indices() : tensor.ccol_indices());
      put_strided(compresses_rows(layout) ? tensor.col_indices() : tensor.row_indices());
      put_strided(tensor.values());
    } else {
      put_strided(tensor);
    }
  }

  void put_strided(at::Tensor tensor) {
    if (!dispatch::is_plain(tensor)) {
      fail("A tensor of type ", tensor.toString(), " cannot pass between ranks. Only strided and ",
           "sparse tensors can, and no nested or quantized ones or subclasses with operators of ",
           "their own.");
    }
    if (tensor._is_zerotensor()) tensor = at::zeros(tensor.sizes(), tensor.options());
    if (may_compact_ &&
        TensorType::of(tensor).extent_bytes() > tensor.numel() * tensor.element_size()) {
      tensor = tensor.clone();
    }
    const TensorType type = TensorType::of(tensor);
    record_.put_list(type.sizes).put_list(type.strides).put(type.dtype).put(type.device.type());
    record_.put(type.conjugate).put(type.negative);
    put_bytes(tensor, type.extent_bytes());
  }

  void put_bytes(const at::Tensor& tensor, int64_t count) {
    if (count == 0 || tensor.is_meta()) {
      record_.put(Carriage::nowhere);
    } else if ((tensor.is_cpu() || inlining_.from_any_device) &&
               static_cast<int64_t>(record_.size()) + count <= inlining_.bytes) {
      record_.put(Carriage::record);
      record_.put_text(text_of(dispatch::bring_to(dispatch::bytes_of(tensor), c10::kCPU)));
    } else {
      record_.put(Carriage::body);
      bodies_.push_back(dispatch::bytes_of(tensor));
    }
  }

  Inlining inlining_;
  RecordWriter record_;
  std::vector<at::Tensor> bodies_;
  bool may_compact_ = false;
};

class Unpacker {
 public:
  explicit Unpacker(const PackedMessage& packed) : packed_(packed), record_(packed.record) {}

  Message unpack() {
    Message message;
    if (record_.get<bool>()) {
      const int rank = record_.get<int>();
      message.error = std::make_exception_ptr(RankError(rank, std::string(record_.get_text())));
    }
    message.text = record_.get_text();
    message.may_compact = record_.get<bool>();
    for (auto left = record_.get<uint64_t>(); left > 0; --left) {
      message.tensors.push_back(get_tensor());
    }
    return message;
  }

 private:
  at::Tensor get_tensor() {
    if (!record_.get<bool>()) return {};
    const auto layout = record_.get<c10::Layout>();
    if (layout == c10::kStrided) return get_strided();
    const auto sizes = record_.get_list<c10::DimVector>();
    if (layout == c10::kSparse) {
      const bool is_coalesced = record_.get<bool>();
      const at::Tensor indices = get_strided();
      const at::Tensor values = get_strided();
      return at::_sparse_coo_tensor_unsafe(indices, values, sizes, values.options().layout(layout),
                                           is_coalesced);
    }
    const at::Tensor compressed = get_strided();
    const at::Tensor plain = get_strided();
    const at::Tensor values = get_strided();
    return at::_sparse_compressed_tensor_unsafe(compressed, plain, values, sizes,
                                                values.options().layout(layout));
  }

  at::Tensor get_strided() {
    const TensorType type{.sizes = record_.get_list<c10::DimVector>(),
                          .strides = record_.get_list<c10::DimVector>(),
                          .dtype = record_.get<c10::ScalarType>(),
                          .device = resolved(record_.get<c10::DeviceType>()),
                          .conjugate = record_.get<bool>(),
                          .negative = record_.get<bool>()};
    const auto carriage = record_.get<Carriage>();
    if (carriage == Carriage::nowhere) return dispatch::allocate(type);
    if (carriage == Carriage::body)
      return dispatch::tensor_over(packed_.bodies.at(taken_++).storage(), type);
    const std::string_view text = record_.get_text();
    const at::Tensor bytes = allocate_bytes(std::ssize(text));
    text.copy(static_cast<char*>(bytes.mutable_data_ptr()), text.size());
    return dispatch::tensor_over(dispatch::bring_to(bytes, type.device).storage(), type);
  }

  const PackedMessage& packed_;
  RecordReader record_;
  size_t taken_ = 0;
};

}  // namespace

PackedMessage pack(const Message& message, int world_rank, Inlining inlining) {
  const dispatch::Bypass bypass;
  try {
    return Packer(inlining).pack(message, world_rank);
  } catch (...) {
    return Packer(inlining).pack({.text = message.text, .error = std::current_exception()},
                                 world_rank);
  }
}

PackedMessage expect_bodies(std::string_view record) {
  RecordReader reader(record);
  PackedMessage packed;
  for (auto left = reader.get<uint64_t>(); left > 0; --left) {
    const auto size = reader.get<int64_t>();
    packed.bodies.push_back(allocate_bytes(size, resolved(reader.get<c10::DeviceType>())));
  }
  packed.record = reader.rest();
  return packed;
}

Message unpack(const PackedMessage& packed) {
  const dispatch::Bypass bypass;
  return Unpacker(packed).unpack();
}

at::Tensor padded(std::string_view record, int64_t bytes) {
  const at::Tensor tensor = allocate_bytes(bytes);
  char* next = static_cast<char*>(tensor.mutable_data_ptr());
  const char* const end = next + bytes;
  next += RecordWriter().put<uint64_t>(record.size()).take().copy(next, bytes);
  next += record.copy(next, end - next);
  std::memset(next, 0, end - next);
  return tensor;
}

int64_t padded_size(std::string_view bytes) {
  return static_cast<int64_t>(sizeof(uint64_t) + RecordReader(bytes).get<uint64_t>());
}

std::string_view text_of(const at::Tensor& bytes) {
  return {static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()};
}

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
