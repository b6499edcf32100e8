// The tensor cores' epilogue. It cuts a warp's accumulators into subtiles (subtile.cuh), applies
// the fused function to each, and puts each of the function's results into a sink.
#pragma once

#include "jaxgemm/block/epilogue/reduction.cuh"
#include "jaxgemm/block/epilogue/staged_input.cuh"
#include "jaxgemm/block/epilogue/storing.cuh"
#include "jaxgemm/tile/fusion.cuh"

namespace jaxgemm {

// A part of a result says whether it has the subtile with this corner. An epilogue skips the
// others.
struct Everywhere {
  static JAXGEMM_CONSTEXPR bool has(int, int) { return true; }
};

// A sink is `Storing`, a `RunStore`, a `Reduction` or `Quantizing`. All have these members:
//
//   T, Subtile      the type of its values, and their subtiles, whose shape all sinks share
//   kBuffers        how many buffers it needs in shared memory, which all sinks share too
//   Carry           what it keeps in registers from one subtile to the next
//   start, finish   run before a block's first tile, and after its last
//   put             takes this lane's values of one subtile, in pairs of neighbours
template <class Fusion, class... Sinks>
struct Epilogue {
  using Subtile = typename decltype(Tuple<Sinks...>::first)::Subtile;
  using Writers = typename Subtile::Writers;
  // Whether values wait in registers on their way to a sink.
  static constexpr bool kHoldsValues = sizeof...(Sinks) > 1 || (... || (Sinks::kBuffers == 0));
  static constexpr int kBytesPerWarp =
      (Fusion::kBuffers + max_of(0, Sinks::kBuffers...)) * kBufferBytesPerWarp;

  Fusion fusion;
  Tuple<Sinks...> sinks;

  // `barrier` is a named barrier of this warp's warpgroup, for subtiles that it shares.
  JAXGEMM_DEVICE Writers start(SharedAddress memory, int warp, int barrier = 0) const {
    sinks.unpack([](const Sinks&... sink) { (sink.start(), ...); });
    const SharedAddress own = memory + (warp & -Subtile::kWarps) * kBytesPerWarp;
    return {own + Fusion::kBuffers * Subtile::kWarps * kBufferBytesPerWarp, barrier};
  }

  // Requests the first inputs. Call it before the mainloop, so that they travel meanwhile.
  template <class Acc, class Part = Everywhere>
  JAXGEMM_DEVICE void prepare(const Work& work, WarpOrigin origin, const Writers& writers) const {
    request(Cut<Acc, Part>{work, origin, writers}, 0);
  }

  template <class Part = Everywhere, class Acc>
  JAXGEMM_DEVICE void run(Acc& acc, const Work& work, WarpOrigin origin, Writers& writers) const {
    sinks.unpack([&](const Sinks&... sink) {
      run_subtiles(acc, Cut<Acc, Part>{work, origin, writers}, writers, Feed<Sinks>{sink}...);
    });
  }

  // Waits for the stores. Call it before the block exits.
  JAXGEMM_DEVICE void finish() const { (Sinks::finish(), ...); }

 private:
  // A warp's share of a tile, cut into subtiles strip by strip.
  template <class Acc, class Part>
  struct Cut {
    static constexpr int kColumns = Acc::kColumns;
    static constexpr int kPerStrip = ceil_div(Acc::kColumns, Subtile::kWidth);
    static constexpr int kSubtiles = Acc::kStrips * kPerStrip;

    const Work& work;
    WarpOrigin origin;
    const Writers& writers;

    static JAXGEMM_CONSTEXPR int strip(int subtile) { return subtile / kPerStrip; }
    static JAXGEMM_CONSTEXPR int row(int subtile) { return strip(subtile) * Acc::kStripPitch; }
    static JAXGEMM_CONSTEXPR int column(int subtile) {
      return subtile % kPerStrip * Subtile::kWidth;
    }

    static JAXGEMM_CONSTEXPR bool ends_strip(int subtile) { return column(subtile + 1) == 0; }

    JAXGEMM_DEVICE bool has(int subtile) const {
      return Part::has(work.row + origin.row + row(subtile),
                       work.column + origin.column + column(subtile));
    }

    JAXGEMM_DEVICE Place<Writers> place(int subtile) const {
      // `opaque` has each subtile compute this anew. Shared terms would hold registers throughout.
      const int lane = ptx::opaque(ptx::thread_index()) % kWarpSize;
      const int down = row(subtile);
      const int across = origin.column + column(subtile);
      const int top = work.row + (origin.row & -Subtile::kRows) + down;  // Warps may share one.
      return {writers, work.in_result<Subtile::kColumnMajor>(top, work.column + across),
              work.element(origin.row + down + lane_row(lane), across + lane_column(lane)),
              min_of(Subtile::kWidth, Acc::kColumns - column(subtile))};
    }
  };

  // A sink, with what a lane holds for it. A later result's subtile waits here for its turn.
  // Rounded, it takes fewer registers than the work that it shares with the first result would.
  template <class Sink>
  struct Feed {
    using T = Choose<kIsFloat8<typename Sink::T>, float, typename Sink::T>;  // Slow to unpack.

    const Sink& sink;
    typename Sink::Carry carry;
    Pair<T> waiting[Subtile::kPairs];

    template <class Neighbours>
    JAXGEMM_DEVICE void hold(int index, const Neighbours& neighbours) {
      waiting[index / 2] = to_pair<T>(neighbours);
    }
    JAXGEMM_DEVICE auto held() const {
      return [&](int index) { return waiting[index / 2]; };
    }
  };

  template <class Cut>
  JAXGEMM_DEVICE void request(const Cut& cut, int subtile) const {
    if (subtile < cut.kSubtiles && cut.has(subtile)) fusion.request(cut.place(subtile));
  }

  // Registers cannot be indexed, so every subtile has its own copy of the code.
  template <class Acc, class Cut, class First, class... Later>
  JAXGEMM_DEVICE void run_subtiles(Acc& acc, const Cut& cut, Writers& writers, First first,
                                   Later... later) const {
#pragma unroll
    for (int subtile = 0; subtile < cut.kSubtiles; ++subtile) {
      if (!cut.has(subtile)) {
        request(cut, subtile + 1);
        continue;
      }
      const auto place = cut.place(subtile);
      const auto inputs = fusion.template load<Subtile::kWidth>(place);
      request(cut, subtile + 1);
      acc.put_in_order(cut.strip(subtile), cut.column(subtile), place.width);
      first.sink.put(first.carry, writers, cut, subtile, place, [&](int index) {
        const auto all = fusion.apply(acc, cut.strip(subtile), cut.column(subtile), inputs, index);
        hold_each(all.rest, index, later...);
        return all.first;
      });
      (later.sink.put(later.carry, writers, cut, subtile, place, later.held()), ...);
    }
  }

  template <class... Neighbours, class... Feeds>
  static JAXGEMM_DEVICE void hold_each(const Tuple<Neighbours...>& results, int index,
                                       Feeds&... feeds) {
    results.unpack([&](const Neighbours&... each) { (feeds.hold(index, each), ...); });
  }
};

}  // namespace jaxgemm
