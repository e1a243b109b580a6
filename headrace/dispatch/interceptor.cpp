#include "headrace/dispatch/interceptor.h"

#include <algorithm>
#include <atomic>
#include <iterator>
#include <memory>
#include <mutex>
#include <unordered_set>

#include "headrace/dispatch/keys.h"
#include "headrace/dispatch/sharded.h"

namespace headrace::dispatch {
namespace {

using c10::DispatchKey;

constexpr c10::DispatchKeySet kInterceptorKeys{kKernelKey, kEntryKey};

// Autograd copies debug info to its own threads, which it does not do for a thread_local.
struct HandlerInfo : c10::DebugInfoBase {
  HandlerInfo(Observer& observer, Handler* handler) : observer(&observer), handler(handler) {}
  Observer* observer;
  Handler* handler;
};

const HandlerInfo* current_info() {
  return dynamic_cast<const HandlerInfo*>(
      c10::ThreadLocalDebugInfo::get(c10::DebugInfoKind::PRODUCER_INFO));
}

template <class Function>
void with_own_stack(const Operator& op, Stack& stack, const Function& function) {
  const auto first = stack.end() - std::ssize(op.schema().arguments());
  if (first == stack.begin()) {
    function(stack);
    return;
  }
  Stack own(std::make_move_iterator(first), std::make_move_iterator(stack.end()));
  stack.erase(first, stack.end());
  function(own);
  std::ranges::move(own, std::back_inserter(stack));
}

bool holds_tensor(const c10::IValue& value) {
  return value.isList() ? std::ranges::any_of(value.toListRef(), holds_tensor)
                        : value.isTensor() && value.toTensor().defined();
}

void enter(const Operator& op, c10::DispatchKeySet keys, Stack* stack) {
  const HandlerInfo& info = *current_info();
  with_own_stack(op, *stack, [&](Stack& own) {
    info.observer->observe(op, own, [&] {
      if (info.handler != nullptr && std::ranges::none_of(own, holds_tensor) &&
          has_own_kernel(op)) {
        info.handler->call(op, own);
      } else {
        op.redispatchBoxed(keys.remove(kEntryKey), &own);
      }
    });
  });
}

// Sharded tensors go first, so a handler sees only the operators on their shards.
void intercept(const Operator& op, Stack* stack) {
  with_own_stack(op, *stack, [&](Stack& own) {
    const Payload* payload = first_payload(own);
    payload != nullptr ? payload->call(op, own) : current_handler()->call(op, own);
  });
}

class DefinitionListener : public c10::OpRegistrationListener {
 public:
  explicit DefinitionListener(std::atomic<bool>& has_news) : has_news_(has_news) {}
  void onOperatorRegistered(const Operator& /*op*/) override { has_news_ = true; }
  void onOperatorDeregistered(const Operator& /*op*/) override {}

 private:
  std::atomic<bool>& has_news_;
};

// A fallback cannot serve kKernelKey, where composite kernels outrank it, so each operator gets
// a kernel. Libraries define operators at any time, so each interception looks for new ones.
class Registry {
 public:
  Registry() {
    auto& dispatcher = c10::Dispatcher::singleton();
    handles_.push_back(dispatcher.registerFallback(
        kEntryKey, c10::KernelFunction::makeFromBoxedFunction<&enter>(), "headrace"));
    handles_.push_back(dispatcher.registerFallback(
        kKernelKey, c10::KernelFunction::makeFallthrough(), "headrace"));
    handles_.push_back(
        dispatcher.addRegistrationListener(std::make_unique<DefinitionListener>(has_news_)));
  }

  void rescan() {
    const std::scoped_lock lock(mutex_);
    if (!has_news_.exchange(false)) return;
    auto& dispatcher = c10::Dispatcher::singleton();
    for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
      if (registered_.contains(name)) continue;
      const std::optional<Operator> op = dispatcher.findSchema(name);
      if (!op || !has_own_kernel(*op)) continue;
      handles_.push_back(dispatcher.registerImpl(
          name, kKernelKey, c10::KernelFunction::makeFromBoxedFunction<&intercept>(), std::nullopt,
          nullptr, "headrace"));
      registered_.insert(name);
    }
  }

 private:
  std::mutex mutex_;
  std::atomic<bool> has_news_ = true;
  std::unordered_set<c10::OperatorName> registered_;
  std::vector<c10::RegistrationHandleRAII> handles_;
};

Registry& registry() {
  static auto* const registry = new Registry();  // never destroyed: the dispatcher may go first
  return *registry;
}

}  // namespace

Interception::Interception(Handler& handler)
    : handler_(c10::DebugInfoKind::PRODUCER_INFO, std::make_shared<HandlerInfo>(handler, &handler)),
      keys_(kInterceptorKeys) {
  registry().rescan();
}

Interception::Interception(Observer& observer)
    : handler_(c10::DebugInfoKind::PRODUCER_INFO, std::make_shared<HandlerInfo>(observer, nullptr)),
      keys_(kEntryKey) {
  registry();
}

void register_kernels() { registry().rescan(); }

Handler* current_handler() {
  const HandlerInfo* info = current_info();
  return info != nullptr ? info->handler : nullptr;
}

// Composites are left to decompose, unless a backend would run a kernel of its own instead.
bool has_own_kernel(const Operator& op) {
  return !op.hasKernelForDispatchKey(DispatchKey::CompositeImplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CPU) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutograd) ||
         op.hasKernelForDispatchKey(DispatchKey::CompositeExplicitAutogradNonFunctional);
}

Unobserved::Unobserved() : keys_(kEntryKey) {}

Bypass::Bypass()
    : keys_(kInterceptorKeys | c10::autograd_dispatch_keyset_with_ADInplaceOrView |
            c10::autocast_dispatch_keyset) {}

}  // namespace headrace::dispatch
