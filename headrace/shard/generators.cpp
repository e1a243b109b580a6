#include "headrace/shard/generators.h"

#include <mutex>

#include "headrace/dispatch/random.h"
#include "headrace/shard/agreement.h"

namespace headrace::shard {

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
