// Commit groups, as cp.async, TMA stores and wgmma all have them.
#include <algorithm>
#include <utility>

#include "machine.h"

namespace jaxgemm::emu {

void Groups::issue(bool late, Completion completion) {
  if (!late) std::exchange(completion, nullptr)();
  open_.push_back(std::move(completion));
}

void Groups::commit() { committed_.push_back(std::exchange(open_, {})); }

void Groups::wait(int pending) {
  for (; std::ssize(committed_) > pending; committed_.pop_front()) {
    for (const Completion& completion : committed_.front()) {
      if (completion) completion();
    }
  }
}

Completion Groups::hand_over() {
  commit();
  return [taken = std::exchange(*this, {})]() mutable { taken.wait(0); };
}

bool Groups::outstanding() const {
  return !open_.empty() ||
         std::ranges::any_of(committed_, [](const auto& group) { return !group.empty(); });
}

}  // namespace jaxgemm::emu
