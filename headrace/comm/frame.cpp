#include "headrace/comm/frame.h"

#include <ATen/ops/_sparse_compressed_tensor_unsafe.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/zeros.h>

#include <cstring>
#include <utility>

#include "headrace/comm/group.h"
#include "headrace/comm/peers.h"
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

void mark_ready(Frame& frame) {
  std::vector<c10::Event> events;
  for (const at::Tensor& body : frame.bodies) {
    if (!body.is_cpu()) events.push_back(record_event(current_stream(body.device())));
  }
  if (!events.empty()) frame.ready = std::make_shared<std::vector<c10::Event>>(std::move(events));
}

class Packer {
 public:
  Frame pack(Tag tag, const Message& message, int world_rank) {
    may_compact_ = message.may_compact;
    put_error(message.error, world_rank);
    record_.put_text(message.text).put(may_compact_).put<uint64_t>(message.tensors.size());
    for (const at::Tensor& tensor : message.tensors) put_tensor(tensor);
    Frame frame{.tag = tag, .record = record_.take(), .bodies = std::move(bodies_)};
    mark_ready(frame);
    return frame;
  }

 private:
  void put_error(const std::exception_ptr& error, int world_rank) {
    record_.put(error != nullptr);
    if (!error) return;
    try {
      std::rethrow_exception(error_from(world_rank, error));
    } catch (const RankError& named) {
      record_.put(named.rank()).put_text(named.what());
    }
  }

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
    } else if (tensor.is_cpu() && static_cast<int64_t>(record_.size()) + count <= kInlineBytes) {
      const std::string_view bytes(static_cast<const char*>(tensor.const_data_ptr()), count);
      record_.put(Carriage::record).put_text(bytes);
    } else {
      record_.put(Carriage::body);
      bodies_.push_back(dispatch::bytes_of(tensor));
    }
  }

  RecordWriter record_;
  std::vector<at::Tensor> bodies_;
  bool may_compact_ = false;
};

class Unpacker {
 public:
  explicit Unpacker(const Frame& frame) : frame_(frame), record_(frame.record) {}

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
    if (carriage == Carriage::body) {
      return dispatch::tensor_over(next_body(type.device).storage(), type);
    }
    at::Tensor tensor = dispatch::allocate(type);
    if (carriage == Carriage::record) {
      const std::string_view bytes = record_.get_text();
      std::memcpy(tensor.mutable_data_ptr(), bytes.data(), bytes.size());
    }
    return tensor;
  }

  at::Tensor next_body(c10::Device device) {
    const at::Tensor& body = frame_.bodies.at(taken_++);
    if (!body.is_cpu()) {
      const c10::Stream stream = current_stream(body.device());
      if (frame_.ready) {
        for (const c10::Event& event : *frame_.ready) event.block(stream);
      }
      record_stream(body, stream);
    }
    return dispatch::bring_to(body, device);
  }

  const Frame& frame_;
  RecordReader record_;
  size_t taken_ = 0;
};

}  // namespace

Frame pack(Tag tag, const Message& message, int world_rank) {
  const dispatch::Bypass bypass;
  try {
    return Packer().pack(tag, message, world_rank);
  } catch (...) {
    return Packer().pack(tag, {.text = message.text, .error = std::current_exception()},
                         world_rank);
  }
}

Message unpack(const Frame& frame) {
  const dispatch::Bypass bypass;
  return Unpacker(frame).unpack();
}

void copy_bodies(Frame& frame) {
  for (at::Tensor& body : frame.bodies) body = dispatch::snapshot(body);
  mark_ready(frame);
}

at::Tensor allocate_bytes(int64_t count, c10::Device device) {
  const dispatch::Bypass bypass;
  return dispatch::allocate(TensorType::contiguous({count}, c10::kByte, device));
}

}  // namespace headrace::comm
