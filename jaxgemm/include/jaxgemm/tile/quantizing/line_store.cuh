// Stores a quantized line from the four lanes that hold it, wherever in memory it starts.
#pragma once

#include "jaxgemm/tile/copy/chunk.cuh"
#include "jaxgemm/tile/quantizing/share.cuh"

namespace jaxgemm {

// One lane's chunks of a line, as LineShare deals them.
struct LineBytes {
  Chunk runs[kRunsPerLane];
  int place;  // This says which of its line's lanes this is.

  // The line is whole, and starts on a chunk.
  JAXGEMM_DEVICE void store(uint8_t* line) const {
#pragma unroll
    for (int run = 0; run < kRunsPerLane; ++run) ptx::store_global(line + start(run), runs[run]);
  }

  // The line is whole. Each chunk is joined with the next into one that is aligned, and the last
  // with the first, which makes the line's two ends. The whole warp calls this.
  JAXGEMM_DEVICE void store_shifted(uint8_t* line, int lane, bool wanted) const {
    const int shift = -bytes_past_chunk(line) & (kChunkBytes - 1);
    Chunk joined;
#pragma unroll
    for (int run = 0; run < kRunsPerLane; ++run) {
      joined = straddle(runs[run], next(run, lane), shift);
      const bool is_last = start(run) == kLineLength - kChunkBytes;
      if (wanted && !is_last) ptx::store_global(line + start(run) + shift, joined);
    }
    // The last lane deals out the ends, a word to each lane.
    uint32_t word = 0;
#pragma unroll
    for (int i = 0; i < kLanesPerLine; ++i) {
      const uint32_t dealt = ptx::shuffle(joined.word[i], lane | (kLanesPerLine - 1));
      if (i == place) word = dealt;
    }
    if (wanted) store_wrapped(line, kLineLength - kChunkBytes + shift + place * kWordBytes, word);
  }

  // The line has only `length` bytes.
  JAXGEMM_DEVICE void store_clipped(uint8_t* line, int length) const {
#pragma unroll
    for (int run = 0; run < kRunsPerLane; ++run) {
      store_part(line + start(run), runs[run], length - start(run));
    }
  }

 private:
  JAXGEMM_DEVICE int start(int run) const { return run * kRunPitch + place * kRunLength; }

  // Returns the chunk after this lane's, or the line's first after its last.
  JAXGEMM_DEVICE Chunk next(int run, int lane) const {
    const int neighbour = lane - place + (place + 1) % kLanesPerLine;
    Chunk chunk;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t word = place == 0 ? runs[(run + 1) % kRunsPerLane].word[i] : runs[run].word[i];
      chunk.word[i] = ptx::shuffle(word, neighbour);
    }
    return chunk;
  }

  // Bytes past the line's end go to its start.
  static JAXGEMM_DEVICE void store_wrapped(uint8_t* line, uint32_t at, uint32_t word) {
    if (at % kLineLength + kWordBytes <= kLineLength) {
      return ptx::store_global(line + at % kLineLength, word);
    }
#pragma unroll
    for (int i = 0; i < kWordBytes; ++i) {
      ptx::store_global(line + (at + i) % kLineLength, static_cast<uint8_t>(word >> 8 * i));
    }
  }

  static JAXGEMM_DEVICE void store_part(uint8_t* to, Chunk bytes, int count) {
    if (count >= kChunkBytes && bytes_past_chunk(to) == 0) return ptx::store_global(to, bytes);
#pragma unroll 1
    for (int i = 0; i < min_of(count, kChunkBytes); ++i) {
      ptx::store_global(to + i, static_cast<uint8_t>(bytes.word[0]));
#pragma unroll
      for (int w = 0; w < 4; ++w) {
        bytes.word[w] = ptx::funnel_shift_right(bytes.word[w], bytes.word[min_of(w + 1, 3)], 8);
      }
    }
  }
};

}  // namespace jaxgemm
