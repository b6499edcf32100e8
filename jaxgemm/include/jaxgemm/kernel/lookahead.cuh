// Follows a dealer's cursor through a ragged scheduler's works, and loads each one's entry a tile
// before it is used. A producer that gathers can then start a tile without waiting for memory.
#pragma once

#include "jaxgemm/kernel/group_table.cuh"
#include "jaxgemm/tile/work.cuh"

namespace jaxgemm {

// Lanes hold different words of the entry on its way, so whole warps must use this.
template <class Scheduler, class Cursor>
class Lookahead {
 public:
  JAXGEMM_DEVICE Lookahead(const Scheduler& scheduler, int end, const Cursor& cursor)
      : scheduler_(scheduler), end_(end), next_(cursor) {
    load_next();
    advance();
  }

  JAXGEMM_DEVICE bool is_done() const { return index_ >= end_; }
  // Past the last tile, this is a work of an empty group.
  JAXGEMM_DEVICE Work work() const { return scheduler_.work(index_, entry_); }

  JAXGEMM_DEVICE void advance() {
    const auto word = [&](int lane) { return int(ptx::shuffle(next_word_, lane)); };
    entry_ = {word(0), word(1), word(2), word(3)};
    index_ = next_.index;
    if (has_next()) next_.advance();
    load_next();
  }

 private:
  JAXGEMM_DEVICE bool has_next() const { return next_.index < end_; }

  JAXGEMM_DEVICE void load_next() {
    constexpr int kWords = sizeof(GroupEntry) / sizeof(int);
    const int* const words = reinterpret_cast<const int*>(scheduler_.entry(next_.index));
    next_word_ = ptx::load_global_if<sizeof(int)>(has_next(), words + ptx::thread_index() % kWords);
  }

  const Scheduler& scheduler_;
  const int end_;
  Cursor next_;
  uint32_t next_word_;
  int index_;
  GroupEntry entry_;
};

}  // namespace jaxgemm
