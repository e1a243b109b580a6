// A group is a list of a world's ranks, with a timeout.
#include "headrace/comm/group.h"

#include <algorithm>
#include <set>
#include <utility>

#include "headrace/comm/collectives.h"
#include "headrace/comm/launcher.h"
#include "headrace/comm/spawn.h"
#include "headrace/comm/world.h"

namespace headrace {
namespace comm {
namespace {

class Members final : public Peers {
 public:
  Members(std::shared_ptr<World> world, std::vector<int> members, Seconds timeout)
      : world_(std::move(world)),
        members_(std::move(members)),
        rank_(static_cast<int>(std::ranges::find(members_, world_->rank()) - members_.begin())),
        timeout_(timeout) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int ranks() const override { return static_cast<int>(members_.size()); }
  [[nodiscard]] int world_rank(int rank) const override { return world_->name_of(member(rank)); }
  [[nodiscard]] bool share_a_process() const override { return world_->share_a_process(); }
  [[nodiscard]] bool is_ordered() const override { return world_->is_ordered(); }

  [[nodiscard]] std::shared_ptr<Peers> among(const std::vector<int>& ranks) const override {
    const std::set<int> distinct(ranks.begin(), ranks.end());
    if (distinct.size() != ranks.size() || !distinct.contains(rank_) || *distinct.begin() < 0 ||
        *distinct.rbegin() >= this->ranks()) {
      fail<ArgumentError>("Group.subgroup: got [", join(ranks), "], but needs distinct ranks from ",
                          "0 to ", this->ranks() - 1, " with this one, ", rank_, ", among them.");
    }
    std::vector<int> chosen = ranks;
    for (int& rank : chosen) rank = members_[rank];
    return std::make_shared<Members>(world_, std::move(chosen), timeout_);
  }

  [[nodiscard]] std::shared_ptr<Peers> with_timeout(Seconds timeout) const override {
    if (timeout.count() > 0) return std::make_shared<Members>(world_, members_, timeout);
    fail<ArgumentError>("`timeout` must be a positive number of seconds, not ", timeout.count(),
                        ".");
  }

  void send(int peer, Tag tag, Message message) override {
    world_->send(member(peer), tag, message);
  }

  Message receive(int peer, Tag tag) override {
    return world_->receive(member(peer), tag, timeout_);
  }

  void follow(std::vector<Transfer> order) override {
    for (Transfer& transfer : order) transfer.peer = member(transfer.peer);
    world_->follow(std::move(order));
  }

  void flush() override { world_->flush(timeout_); }

  void reclaim() override {
    for (const int peer : members_) world_->reclaim(peer, timeout_);
  }

  void raise_alarm(uint64_t occasion) override { world_->raise_alarm(occasion); }
  [[nodiscard]] bool is_alarmed(uint64_t occasion) const override {
    return world_->is_alarmed(occasion);
  }
  [[nodiscard]] std::shared_ptr<void> keep_busy() override { return world_->keep_busy(); }
  void abandon(std::exception_ptr error) override { world_->abandon(error); }

 private:
  [[nodiscard]] int member(int rank) const {
    if (rank >= 0 && rank < ranks()) return members_[rank];
    fail<ArgumentError>("There is no rank ", rank, " in a group of ", counted(ranks(), "rank"),
                        ".");
  }

  std::shared_ptr<World> world_;
  std::vector<int> members_;
  int rank_;
  Seconds timeout_;
};

}  // namespace

Group whole_group(std::shared_ptr<World> world) {
  std::vector<int> all = first_ranks(world->ranks());
  return Group(std::make_shared<Members>(std::move(world), std::move(all), kDefaultTimeout));
}

Group lone_group() {
  return whole_group(std::make_shared<World>(World::Setup{.names = {0}, .share_a_process = true}));
}

}  // namespace comm

std::optional<Group> Group::world() {
  if (std::optional<Group> spawned = comm::spawned_group()) return spawned;
  return comm::launched_group();
}

int Group::rank() const { return peers_->rank(); }

int Group::size() const { return peers_->ranks(); }

at::Tensor Group::broadcast(const at::Tensor& tensor) const {
  return comm::broadcast(*peers_, 0, {.tensors = {tensor.detach().clone()}}).tensors.at(0);
}

Group Group::subgroup(const std::vector<int>& ranks) const { return Group(peers_->among(ranks)); }

}  // namespace headrace
