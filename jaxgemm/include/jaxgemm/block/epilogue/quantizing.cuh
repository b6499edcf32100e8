// The sink that quantizes a result, and the epilogue that has such sinks. A scale depends on 128
// neighbours, so the subtiles first gather in a tile in shared memory, which a team of warps then
// quantizes once for each copy.
#pragma once

#include "jaxgemm/block/epilogue/epilogue.cuh"
#include "jaxgemm/block/tile_quantizer.cuh"

namespace jaxgemm {

// kWarps neighbouring warps, whose accumulators are kRows whole rows of a tile. A block has kCount
// such teams, and each has a named barrier.
template <int kRows_, int kColumns_, int kWarps_, int kCount_, int kFirstBarrier>
struct Team {
  static constexpr int kRows = kRows_;
  static constexpr int kColumns = kColumns_;
  static constexpr int kWarps = kWarps_;
  static constexpr int kCount = kCount_;
  static constexpr int kThreads = kWarps * kWarpSize;

  static JAXGEMM_DEVICE int number() { return ptx::thread_index() / kThreads % kCount; }
  static JAXGEMM_DEVICE int rank() { return ptx::thread_index() % kThreads; }
  static JAXGEMM_DEVICE void sync() { ptx::barrier_sync(kFirstBarrier + number(), kThreads); }
};

// A result's values in Q, and their scales. A stored row of either is a row of the result or a
// column, as kWay says. There are no gaps, so strides count stored rows.
template <class Q, Lines kWay>
struct QuantizedCopy {
  Q* values;
  float* scales;
  int outer;
  int inner;
  int64_t stride;
  int64_t batch_stride[2];

  // Quantizes a team's tile, which starts at this row of the result. A ragged axis is the outer
  // one.
  template <class Team, class Tile>
  JAXGEMM_DEVICE void write(SharedAddress tile, const Work& work, int row) const {
    constexpr bool kIsDown = kWay == Lines::kColumns;
    constexpr int kLength = kIsDown ? Tile::kOuter : Tile::kInner;
    constexpr int kPitch = kIsDown ? Tile::offset(kLineLength, 0) : Tile::offset(0, kLineLength);
    static_assert(kLength % kLineLength == 0);

    const Position at = work.in_result<kIsDown>(row, work.column);
    const int64_t first =
        at.outer * stride + work.batch[0] * batch_stride[0] + work.batch[1] * batch_stride[1];
    const int blocks = ceil_div(inner, kLineLength);
    const int outer_left = min_of(outer, at.outer_limit) - at.outer;
#pragma unroll 1
    for (int block = 0; block < kLength / kLineLength; ++block) {
      const int start = at.inner + block * kLineLength;
      // This is start / kLineLength, for which ptxas would keep the tile's number in a register.
      const int earlier = blocks - ceil_div(inner - start, kLineLength);
      TileQuantizer<Tile, kWay, Team::kWarps, 2>::run(
          tile + block * kPitch, ptx::opaque(Team::rank()),
          Window<Q>{values + first * inner + start, stride * inner, outer_left, inner - start},
          OwnScales{scales + first * blocks + earlier, stride * blocks});
    }
  }
};

// Its tile of T starts kOffset bytes into those of the team.
template <class Subtile_, class T_, bool kHasStmatrix, class Team, int kOffset, class... Copies>
struct Quantizing {
  using Subtile = Subtile_;
  using T = T_;
  using Writers = typename Subtile::Writers;
  using Tile = SharedTile<T, Team::kRows, Team::kColumns>;
  struct Carry {};
  static constexpr int kBuffers = 0;
  static constexpr int kEnd = kOffset + Tile::kBytes;

  Tuple<Copies...> copies;

  static JAXGEMM_DEVICE void start() {}
  static JAXGEMM_DEVICE void finish() {}

  template <class Cut, class Values>
  JAXGEMM_DEVICE void put(Carry&, Writers& writers, const Cut& cut, int subtile,
                          const Place<Writers>& place, Values neighbours) const {
    static_assert(Subtile::kWidth <= Tile::kPanelWidth);
    const uint32_t row = uint32_t(cut.origin.row) % Team::kRows + cut.row(subtile);
    const uint32_t column = cut.origin.column + cut.column(subtile);
    const uint32_t within = column % Tile::kPanelWidth;
    Strip::write(writers.tiles + kOffset + Tile::moved(0, row, column - within), place.width,
                 neighbours, within);
  }

  // Writes the copies, once the whole team has put its subtiles.
  JAXGEMM_DEVICE void send(const Writers& writers, const Work& work, int row) const {
    copies.unpack([&](const Copies&... copy) {
      (copy.template write<Team, Tile>(writers.tiles + kOffset, work, row), ...);
    });
  }

 private:
  // A strip of one of the tile's panels is laid out as a lone warp's subtile is.
  using Strip = jaxgemm::Subtile<T, Tile::kPanelWidth, kHasStmatrix>;
};

// An Epilogue some of whose sinks are Quantizing. The teams' tiles lie before its buffers.
template <class Team, class Fusion, class... Sinks>
struct QuantizingEpilogue : Epilogue<Fusion, Sinks...> {
  using Base = Epilogue<Fusion, Sinks...>;
  using Writers = typename Base::Writers;
  template <class Sink>
  static constexpr bool kQuantizes = requires { Sink::kEnd; };
  template <class Sink>
  static JAXGEMM_CONSTEXPR int end_of() {
    if constexpr (kQuantizes<Sink>) return Sink::kEnd;
    return 0;
  }
  static constexpr int kTeamBytes = max_of(0, end_of<Sinks>()...);
  static constexpr int kBytesPerWarp = Base::kBytesPerWarp + kTeamBytes / Team::kWarps;

  JAXGEMM_DEVICE Writers start(SharedAddress memory, int warp, int barrier = 0) const {
    Writers writers = Base::start(memory + Team::kCount * kTeamBytes, warp, barrier);
    writers.tiles = memory + warp / Team::kWarps % Team::kCount * kTeamBytes;
    return writers;
  }

  template <class Acc>
  JAXGEMM_DEVICE void run(Acc& acc, Work work, WarpOrigin origin, Writers& writers) const {
    // Terms that are shared with `prepare` or with the operands would outlast the mainloop, and
    // spill.
    work.row = ptx::opaque(work.row);
    work.column = ptx::opaque(work.column);
    for (int& index : work.batch) index = ptx::opaque(index);
    Team::sync();  // Others may still be reading the last tile, or the stages in its place.
    Base::run(acc, work, origin, writers);
    Team::sync();
    const int row = work.row + origin.row / Team::kRows * Team::kRows;
    this->sinks.unpack([&](const Sinks&... sink) { (send(sink, writers, work, row), ...); });
  }

 private:
  template <class Sink>
  static JAXGEMM_DEVICE void send(const Sink& sink, const Writers& writers, const Work& work,
                                  int row) {
    if constexpr (kQuantizes<Sink>) sink.send(writers, work, row);
  }
};

}  // namespace jaxgemm
