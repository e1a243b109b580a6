// Tells sharded tensors apart, so that ranks which move different ones find that out.
#pragma once

#include <cstdint>
#include <utility>

namespace headrace::shard {

/// A hash of how a tensor was made, equal on all ranks whatever else each has computed.
using Identity = uint64_t;

/// Of shards that a user or a graph has put together, and of a graph's collectives.
constexpr Identity kAnonymous = 0;
/// Of a tensor that takes the identity of what is first copied to it.
constexpr Identity kBlank = 1;

constexpr Identity mixed(Identity identity, uint64_t word) {
  const uint64_t product = (identity ^ word) * 0x9e3779b97f4a7c15;
  return (product ^ (product >> 29U)) + 2;
}

/// While it lives, this thread's new sharded tensors and its collectives have that identity.
class IdentityScope {
 public:
  explicit IdentityScope(Identity identity) : outer_(std::exchange(innermost(), identity)) {}
  IdentityScope(const IdentityScope&) = delete;
  IdentityScope& operator=(const IdentityScope&) = delete;
  ~IdentityScope() { innermost() = outer_; }

  static Identity current() { return innermost(); }

 private:
  static Identity& innermost() {
    thread_local Identity identity = kAnonymous;
    return identity;
  }

  Identity outer_;
};

}  // namespace headrace::shard
