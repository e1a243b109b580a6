#include "tests/simulator/backend.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/CachingDeviceAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <cstring>
#include <memory>
#include <mutex>

#include "tests/simulator/graphs.h"
#include "tests/simulator/simulator.h"

namespace headrace::simulator {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

thread_local DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kDevices> current_streams{};

Device indexed(Device which) { return which.has_index() ? which : device(current_device); }

Stream stream_on(Device which, c10::StreamId id) {
  return Stream(Stream::UNSAFE, indexed(which), id);
}

Stream stream_now(Device which) {
  return stream_on(which, current_streams.at(indexed(which).index()));
}

// An event is a clock.
class Guard final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return c10::DeviceType::PrivateUse1; }
  DeviceIndex deviceCount() const noexcept override { return kDevices; }
  Device getDevice() const override { return device(current_device); }
  void setDevice(Device which) const override { uncheckedSetDevice(which); }
  void uncheckedSetDevice(Device which) const noexcept override {
    if (which.has_index()) current_device = which.index();
  }
  Device exchangeDevice(Device which) const override {
    const Device previous = getDevice();
    setDevice(which);
    return previous;
  }

  Stream getStream(Device which) const override { return stream_now(which); }
  Stream getDefaultStream(Device which) const override { return stream_on(which, 0); }
  Stream getNewStream(Device which, int /*priority*/) const override {
    static std::atomic<c10::StreamId> last = 0;
    return stream_on(which, ++last);
  }
  Stream exchangeStream(Stream stream) const override {
    const Stream previous = stream_now(stream.device());
    current_streams.at(stream.device_index()) = stream.id();
    return previous;
  }
  void synchronizeStream(const Stream& stream) const override {
    TORCH_CHECK(!is_capturing(), "the host waits during a capture");
    finish(clock_of(stream));
  }

  void record(void** event, const Stream& stream, DeviceIndex /*index*/,
              c10::EventFlag /*flag*/) const override {
    if (*event == nullptr) *event = new Clock();
    clock(*event) = clock_of(stream);
  }
  void block(void* event, const Stream& stream) const override { wait(stream, clock(event)); }
  // The device is as slow as it may be, but a host that polls for an event does get it.
  bool queryEvent(void* event) const override {
    constexpr int kPolls = 1000;
    thread_local int refusals = 0;
    if (!is_finished(clock(event)) && ++refusals < kPolls) return false;
    refusals = 0;
    finish(clock(event));
    return true;
  }
  void synchronizeEvent(void* event) const override { finish(clock(event)); }
  void destroyEvent(void* event, DeviceIndex /*index*/) const noexcept override {
    delete &clock(event);
  }

  void recordDataPtrOnStream(const c10::DataPtr& pointer, const Stream& stream) const override {
    if (Block* own = block_of(pointer)) note_record(*own, stream);
  }

 private:
  static Clock& clock(void* event) { return *static_cast<Clock*>(event); }
};

void free_block(void* context) {
  const std::unique_ptr<Block> block(static_cast<Block*>(context));
  note_free(*block);
}

class Allocator final : public c10::DeviceAllocator {
 public:
  bool initialized() override { return true; }
  void emptyCache(c10::MempoolId_t /*pool*/) override {}
  void recordStream(const c10::DataPtr& pointer, Stream stream) override {
    Guard().recordDataPtrOnStream(pointer, stream);
  }
  c10::CachingDeviceAllocator::DeviceStats getDeviceStats(DeviceIndex /*index*/) override {
    return {};
  }
  void resetAccumulatedStats(DeviceIndex /*index*/) override {}
  void resetPeakStats(DeviceIndex /*index*/) override {}
  std::pair<size_t, size_t> getMemoryInfo(DeviceIndex /*index*/) override {
    return {kMemory, kMemory};
  }

  c10::DataPtr allocate(size_t bytes) override {
    if (is_capturing()) return allocate_in_pool(bytes, device(current_device));
    constexpr std::byte kNotANumber{0xFF};
    auto block = std::make_unique<Block>(Block{.home = stream_now(device(current_device)),
                                               .bytes = std::vector(bytes, kNotANumber)});
    note_allocation(*block);
    void* data = block->bytes.data();
    return {data, block.release(), &free_block, device(current_device)};
  }

  void copy_data(void* to, const void* from, size_t count) const override {
    std::memcpy(to, from, count);
  }
};

// Its numbers are not those that the CPU draws from the same seed.
class Generator final : public c10::GeneratorImpl {
 public:
  explicit Generator(Device which, at::Generator inner = at::detail::createCPUGenerator())
      : GeneratorImpl(which, c10::DispatchKeySet(c10::DispatchKey::PrivateUse1)),
        host(std::move(inner)) {}

  void set_current_seed(uint64_t seed) override { host.set_current_seed(~seed); }
  uint64_t current_seed() const override { return ~host.current_seed(); }
  uint64_t seed() override { return ~host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override {
    host.unsafeGetGeneratorImpl()->set_state(state);
  }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }

  at::Generator host;

 protected:
  Generator* clone_impl() const override { return new Generator(device(), host.clone()); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  Hooks() {
    for (int index = 0; index < kDevices; ++index) {
      generators_.push_back(at::make_generator<Generator>(device(index)));
    }
  }

  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex /*index*/) const override { return true; }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return generators_.at(indexed(device(index)).index());
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(indexed(device(index)));
  }

 private:
  std::vector<at::Generator> generators_;
};

}  // namespace

c10::Allocator* allocator() {
  static auto* const instance = new Allocator();
  return instance;
}

Block* block_of(const c10::DataPtr& pointer) { return pointer.cast_context<Block>(&free_block); }

at::Generator host_generator(const at::Generator& generator) {
  return dynamic_cast<Generator&>(*generator.unsafeGetGeneratorImpl()).host;
}

void install() {
  static std::once_flag once;
  std::call_once(once, [] {
    c10::register_privateuse1_backend("sim");
    c10::impl::registerDeviceGuard(c10::DeviceType::PrivateUse1, new Guard());
    c10::SetAllocator(c10::DeviceType::PrivateUse1, allocator());
    at::RegisterPrivateUse1HooksInterface(new Hooks());
    register_operators();
    register_graphs();
  });
}

}  // namespace headrace::simulator
